"""Start-up trials. A way of running a model is used only after it has given what the stock model gives.

A trial allows a relative error of 1e-4 in float32, 0.2% in float16, and 1.6% in bfloat16 or with TF32.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from omni_core import RunnerSpec, Settings
from omni_core.sdk import TrialError, record_fast_path, switched, trial_failure
from omni_transformers.attention.long_rope import rope_threshold, tabulate_rope
from omni_transformers.attention.packed_model import PACKED_ATTENTION, STATE_LAYER_TYPES, layer_types_of
from omni_transformers.recurrent.layers import replace_recurrent_layers

PACKED_BATCHES = "packed batches"  # the name of the fast path on which sequences share a pass with no padding
_STATELESS_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe", "dummy"}
_DEFAULT_ATTENTIONS = ("sdpa", "eager")
_FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 2**-6
_NUM_PERTURBATIONS = 3  # a near-tie, such as a router's, does not turn in every run

StockAttention = Callable[[], AbstractContextManager[object]]


def trial_tokens(config: PreTrainedConfig, count: int, salt: int) -> list[int]:
    """Return arbitrary token ids, which differ with `salt`."""
    return [(7 + salt * 31 * index) % config.vocab_size for index in range(count)]


def require_agreement(
    ours: Tensor, plain: Tensor, dtype: torch.dtype, settings: Settings, perturbed: Iterable[Tensor] = ()
) -> None:
    """Raise `TrialError` if the two differ by more than rounding explains.

    That is two epsilons of a 16-bit dtype. A deep model adds up many roundings, so its trial also gives `perturbed`
    results, and may be off by three times as much as one of those. They are computed only if they are needed.
    """
    share = max(_TF32_TOLERANCE if settings.allow_tf32 else _FLOAT32_TOLERANCE, 2 * torch.finfo(dtype).eps)
    size = float(plain.float().nan_to_num(neginf=0).norm())
    difference = _distance(ours, plain)
    allowances = chain([share * size], (3 * _distance(result, plain) for result in perturbed))
    if not any(difference <= allowance < math.inf for allowance in allowances):  # written this way, a NaN fails too
        raise TrialError(f"its results are off by {difference:.1e} in {size:.1e}")


def require_same_work(
    ours: Tensor, plain: Tensor, dtype: torch.dtype, spec: RunnerSpec, perturbed: Iterable[Tensor] = ()
) -> None:
    """Check a fast path's result as `require_agreement` does. Under `bit_exact`, no bit may differ."""
    require_agreement(ours, plain, dtype, spec.settings, perturbed)
    if spec.is_bit_exact and not torch.equal(ours, plain):
        raise TrialError("its last bits are not the definition's")


def perturbed_results(model: nn.Module, run_plain: Callable[[], Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """Show what 16-bit rounding does to this model: run it a few times with each block's input rounded otherwise."""
    if dtype.itemsize != 2:
        return
    blocks = [block for members in model.modules() if isinstance(members, nn.ModuleList) for block in members]
    for salt in range(1, _NUM_PERTURBATIONS + 1):
        with ExitStack() as hooks:
            for number, block in enumerate(blocks):
                perturb = partial(_perturb_input, torch.finfo(dtype).eps / 2, salt, number)
                hooks.enter_context(block.register_forward_pre_hook(perturb, with_kwargs=True))
            result = run_plain()
        yield result


def _perturb_input(
    share: float, frequency: int, phase: int, block: nn.Module, args: tuple, kwargs: dict
) -> tuple[tuple, dict] | None:
    """Move each of the hidden states by at most this share of itself."""
    states = args[0] if args else kwargs.get("hidden_states")
    if not (isinstance(states, Tensor) and states.is_floating_point()):
        return None
    places = torch.arange(states.numel(), dtype=torch.float32, device=states.device).view(states.shape)
    # Trained models have a few huge values, which rounding leaves as they are from block to block.
    squares = states.float().square()
    wave = (places * frequency + phase).sin() * (squares < squares.mean(-1, keepdim=True))
    states = (states * (1 + share * wave)).to(states.dtype)
    return ((states, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": states})


def _distance(first: Tensor, second: Tensor) -> float:
    is_banned = first.isneginf() & second.isneginf()  # some models rule out tokens themselves
    return float((first.float() - second.float()).masked_fill(is_banned, 0).norm())


def stock_attention_of(model: PreTrainedModel) -> StockAttention:
    """Note the attention of each part of a model, and return a context that switches back to it for a while."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    noted = {id(each): (each, each._attn_implementation) for each in configs if isinstance(each, PreTrainedConfig)}

    @contextmanager
    def context() -> Iterator[None]:
        with ExitStack() as stack:
            for config, implementation in noted.values():
                stack.enter_context(switched(config, _attn_implementation_internal=implementation))
            yield

    return context


def switch_to_packed_attention(
    model: PreTrainedModel, spec: RunnerSpec, trial: Callable[[], None], is_decoder: bool = False
) -> str | None:
    """Give the model packed attention, and run the trial. If that fails, switch it back and return the reason."""
    stock_attention = model.config._attn_implementation

    def switch_and_try() -> None:
        make_packable(model, spec, is_decoder)
        model.set_attn_implementation(PACKED_ATTENTION)
        trial()

    failure = trial_failure(switch_and_try, together=True)
    if failure:
        model.set_attn_implementation(stock_attention)
    record_fast_path(PACKED_BATCHES, failure)
    return failure


def make_packable(model: PreTrainedModel, spec: RunnerSpec, is_decoder: bool) -> None:
    """Give a decoder's recurrent layers and long rotary positions their packed forms.

    Raise `TrialError` for a trait that rules out packing, and that a short trial could miss.
    """
    layer_types = layer_types_of(model.config)
    has_states = is_decoder and bool(layer_types & STATE_LAYER_TYPES)
    if not (model._supports_attention_backend or has_states):  # hybrids do not declare it, and the trial will tell
        raise TrialError("its attention cannot be replaced")
    attention = model.config._attn_implementation
    if spec.transforms and attention not in _DEFAULT_ATTENTIONS:  # packing would silently undo a transform's choice
        raise TrialError(f"it is set to use the attention {attention!r}")
    quantization = getattr(model.config, "quantization_config", None)
    if getattr(quantization, "load_in_8bit", False) and getattr(quantization, "llm_int8_threshold", 0):
        raise TrialError("bitsandbytes' int8 finds its outliers in a whole batch, so replies would affect each other")
    if layer_types - _STATELESS_LAYER_TYPES - (STATE_LAYER_TYPES if has_states else set()):
        raise TrialError("it has layers other than attention that mix tokens")
    if has_states:
        if spec.settings.affecting_numbers().get("digest_version") in ("v1", "v2"):
            raise TrialError("digests before v3 are of transformers' own recurrent code")
        replace_recurrent_layers(model)
    threshold = rope_threshold(model.config, spec.settings)
    if threshold and not is_decoder:
        raise TrialError(f"its positions depend on the longest text; max_model_len={threshold} avoids it")
    if threshold:
        tabulate_rope(model, threshold, spec.settings)
