"""Start-up trials. A way of running a model is used only after it has given what the stock model gives."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from omni_core import RunnerSpec, Settings
from omni_core.sdk import describe
from omni_transformers.attention.packing import PACKED_ATTENTION
from omni_transformers.loading import context_length

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_TF32_EPSILON = 2**-10


class TrialError(Exception):
    """A way of running a model does not suit it."""


def trial_tokens(config: Any, count: int, salt: int) -> list[int]:
    """Arbitrary token ids, which differ with `salt`."""
    return [(7 + salt * 31 * index) % config.vocab_size for index in range(count)]


def require_agreement(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype, settings: Settings) -> None:
    """Raises unless the two differ by no more than another order of summing explains."""
    epsilon = torch.finfo(dtype).eps
    if settings.allow_tf32:
        epsilon = max(epsilon, _TF32_EPSILON)
    is_banned = ours.isneginf() & stock.isneginf()  # some models rule out tokens themselves
    ours, stock = ours.float().masked_fill(is_banned, 0), stock.float().masked_fill(is_banned, 0)
    gap, size = float((ours - stock).norm()), float(stock.norm())
    if not gap <= max(1e-4, 16 * epsilon) * size:
        raise TrialError(f"its results are off by {gap:.1e} in {size:.1e}")


def trial_failure(spec: RunnerSpec, trial: Callable[[], None]) -> str | None:
    """Why the trial failed, or None if it passed. An error of the device, not of the model, is raised."""
    try:
        trial()
    except TrialError as error:
        return str(error)
    except Exception as error:
        if spec.platform.translate_error(error):
            raise
        return describe(error)
    return None


def passes_trial(spec: RunnerSpec, trial: Callable[[], None]) -> bool:
    return trial_failure(spec, trial) is None


def try_to_pack(model: Any, spec: RunnerSpec, trial: Callable[[], None]) -> bool:
    """Switches the model to packed attention. If the trial fails, switches it back and logs why."""
    stock_attention = model.config._attn_implementation

    def packed_trial() -> None:
        _require_packable(model, spec.settings)
        model.set_attn_implementation(PACKED_ATTENTION)
        trial()

    failure = trial_failure(spec, packed_trial)
    if failure is None:
        return True
    model.set_attn_implementation(stock_attention)
    logging.getLogger("omni_transformers").warning("%s takes the plain, slower path: %s", type(model).__name__, failure)
    return False


def _require_packable(model: Any, settings: Settings) -> None:
    """Rules out what a short trial could miss."""
    config = model.config.get_text_config()
    if not model._supports_attention_backend:
        raise TrialError("its attention cannot be replaced")
    if set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise TrialError("it has layers other than attention that mix tokens")
    switch = rope_switch(config)
    if switch and switch < (context_length(model.config, settings) or switch + 1):
        raise TrialError(f"its positions depend on the longest sequence; max_model_len={switch} avoids it")


def rope_switch(config: Any) -> int:
    """The length past which the rotary embedding changes its frequencies, or 0."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return parameters.get("original_max_position_embeddings") or config.max_position_embeddings
    return 0
