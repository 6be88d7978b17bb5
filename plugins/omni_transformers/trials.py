"""Start-up trials. A way of running a model is used only after it has given what the stock model gives."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from omni_core import RunnerSpec, Settings
from omni_core.sdk import ExactKernels, describe
from omni_transformers.attention.packed_model import PACKED_ATTENTION
from omni_transformers.limits import context_length

_log = logging.getLogger("omni_transformers")
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_DEFAULT_ATTENTIONS = ("sdpa", "eager")
_TF32_EPSILON = 2**-10


class TrialError(Exception):
    """A way of running a model does not suit it. The message is a clause that says why."""


def trial_tokens(config: PreTrainedConfig, count: int, salt: int) -> list[int]:
    """Return arbitrary token ids, which differ with `salt`."""
    return [(7 + salt * 31 * index) % config.vocab_size for index in range(count)]


def require_agreement(ours: Tensor, stock: Tensor, dtype: torch.dtype, settings: Settings) -> None:
    """Raise `TrialError` if the two differ by more than another order of summing explains."""
    epsilon = torch.finfo(dtype).eps
    if settings.allow_tf32:
        epsilon = max(epsilon, _TF32_EPSILON)
    tolerance = max(1e-4, 16 * epsilon)

    is_banned = ours.isneginf() & stock.isneginf()  # some models rule out tokens themselves
    ours = ours.float().masked_fill(is_banned, 0)
    stock = stock.float().masked_fill(is_banned, 0)
    difference = float((ours - stock).norm())
    size = float(stock.norm())
    if not difference <= tolerance * size:  # written this way, a NaN fails too
        raise TrialError(f"its results are off by {difference:.1e} in {size:.1e}")


def require_same_work(ours: Tensor, plain: Tensor, dtype: torch.dtype, spec: RunnerSpec) -> None:
    """Hold a faster way to the plain one, as `require_agreement` does. Under `bit_exact`, no bit may differ."""
    require_agreement(ours, plain, dtype, spec.settings)
    if spec.is_bit_exact and not torch.equal(ours, plain):
        raise TrialError("its last bits are not the definition's")


def exact_kernels_of(spec: RunnerSpec) -> ExactKernels | None:
    """The platform's kernels for `bit_exact`, if they are in use."""
    return next((transform.exact_kernels for transform in spec.transforms if transform.exact_kernels), None)


def trial_failure(spec: RunnerSpec, trial: Callable[[], None]) -> str | None:
    """Run a trial, and return why it failed, or None if it passed. An error of the device is raised."""
    try:
        trial()
    except TrialError as error:
        return str(error)
    except Exception as error:
        if spec.platform.translate_error(error):
            raise
        return describe(error)
    return None


def switch_to_packed_attention(model: PreTrainedModel, spec: RunnerSpec, trial: Callable[[], None]) -> str | None:
    """Give the model packed attention, and run the trial. If that fails, switch it back and return the reason."""
    stock_attention = model.config._attn_implementation

    def switch_and_try() -> None:
        require_packable(model, spec)
        model.set_attn_implementation(PACKED_ATTENTION)
        trial()

    failure = trial_failure(spec, switch_and_try)
    if failure:
        model.set_attn_implementation(stock_attention)
    return failure


def warn_of_plain_path(model: PreTrainedModel, reason: str) -> None:
    """Log that the model's sequences will not be packed, and why."""
    _log.warning("%s takes the plain, slower path: %s", type(model).__name__, reason)


def require_packable(model: PreTrainedModel, spec: RunnerSpec) -> None:
    """Raise `TrialError` for a trait that rules out packing, and that a short trial could miss."""
    config = model.config.get_text_config()
    if not model._supports_attention_backend:
        raise TrialError("its attention cannot be replaced")
    attention = model.config._attn_implementation
    if spec.transforms and attention not in _DEFAULT_ATTENTIONS:  # packing would silently undo a transform's choice
        raise TrialError(f"it is set to use the attention {attention!r}")
    quantization = getattr(model.config, "quantization_config", None)
    if getattr(quantization, "load_in_8bit", False) and getattr(quantization, "llm_int8_threshold", 0):
        raise TrialError("bitsandbytes' int8 finds its outliers in a whole batch, so replies would affect each other")
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types - _ATTENTION_LAYER_TYPES:
        raise TrialError("it has layers other than attention that mix tokens")
    threshold = _rope_threshold(config)
    if threshold:
        context = context_length(model.config, spec.settings)
        if context is None or threshold < context:
            raise TrialError(f"its positions depend on the longest sequence; max_model_len={threshold} avoids it")


def _rope_threshold(config: PreTrainedConfig) -> int | None:
    """Return the length past which the rotary embedding changes its frequencies, if it does."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return parameters.get("original_max_position_embeddings") or config.max_position_embeddings
    return None
