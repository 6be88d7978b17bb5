"""Replaces the few functions through which transformers' recurrent layers mix tokens.

Such a layer gets a subclass whose `forward` is its own code, with these functions in place of the stock ones. That runs
only while the model's attention is set to the packed one. Nothing in transformers itself is changed.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from omni_core.sdk import TrialError, switched
from omni_transformers.attention.packed_model import add_packed_forward, with_globals

# Takes the name of an op of `RecurrentKernels`, the shape of one state, and the op's inputs. Returns its output.
MixTokens = Callable[[str, tuple[int, ...], list[Any]], Tensor]

_CONVOLUTION = "causal_conv1d_forward"
_NORM_EPSILON = 1e-6
_current_mixing: ContextVar[MixTokens] = ContextVar("current_mixing")


@contextmanager
def mixing(mix: MixTokens) -> Iterator[None]:
    """Send the recurrent ops of a pass to this function."""
    token = _current_mixing.set(mix)
    try:
        yield
    finally:
        _current_mixing.reset(token)


def without_fallback_warnings() -> AbstractContextManager[None]:
    """The trials run transformers' own recurrent code, which would advise installing packages that no step uses."""
    return switched(logging.getLogger("transformers.integrations.hub_kernels"), disabled=True)


def replace_recurrent_layers(model: PreTrainedModel) -> None:
    """Give the model's recurrent layers their packed form. Raise `TrialError` if it has some that have none."""
    if not any(hasattr(inspect.getmodule(kind), _CONVOLUTION) for kind in {type(each) for each in model.modules()}):
        raise TrialError("its recurrent layers are of its own kind")
    for module in model.modules():
        if tuple(getattr(module, "time_step_limit", (0, math.inf))) != (0, math.inf):
            raise TrialError("it limits its time steps in a prompt, and not in a reply")
        kind: Any = type(module)
        forward = _with_replacements(kind)
        if forward:
            add_packed_forward(module, forward, model)


@cache
def _with_replacements(kind: type[nn.Module]) -> Callable[..., Any] | None:
    stock = inspect.unwrap(kind.forward)
    names = set(stock.__code__.co_names) if isinstance(stock, FunctionType) else set()
    if _CONVOLUTION not in names:
        return None
    if "update_recurrent_state" in names and names.isdisjoint(_RECURRENCES):
        raise TrialError("its recurrent layers are of its own kind")
    return with_globals(stock, _RECURRENCES | {_CONVOLUTION: _causal_conv, "apply_mask_to_padding_states": _unmasked})


# The two ops. The compiler sees them without their states, so one compiled block serves all.


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    return _current_mixing.get()("convolve", (weight.shape[1] - 1, len(weight)), [x, weight]).contiguous()


def _recur(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    shape = (value.shape[1], key.shape[2], value.shape[2])
    return _current_mixing.get()("recur", shape, [query, key, value, decay, beta]).contiguous()


_convolve_op = torch.library.custom_op("omni_transformers::convolve", _convolve, mutates_args=())
_convolve_op.register_fake(lambda x, weight: x.new_empty(x.shape, dtype=torch.float32))
_recur_op = torch.library.custom_op("omni_transformers::recur", _recur, mutates_args=())
_recur_op.register_fake(lambda query, key, value, decay, beta: value.new_empty(value.shape))


def _linear_attention(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None) -> Tensor:
    op = _recur_op if torch.compiler.is_compiling() else _recur
    return op(query.float(), key.float(), value.float(), decay.float(), None if beta is None else beta.float())


# The replacements. They have the arguments of transformers' functions, for a batch of one and with no cache.


def _unmasked(hidden_states: Tensor, attention_mask: object) -> Tensor:
    return hidden_states  # a packed row has no padding


def _causal_conv(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **unused: Any
) -> Tensor:
    """From [1, channels, tokens] to the same."""
    op = _convolve_op if torch.compiler.is_compiling() else _convolve
    output = op(hidden_states[0].T, conv1d.weight[:, 0])
    if conv1d.bias is not None:
        output = output + conv1d.bias
    if activation:
        output = (F.silu if activation == "silu" else ACT2FN[activation])(output)
    return output.to(hidden_states.dtype).T[None]


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool, **unused: Any
) -> tuple[Tensor, None]:
    """The gated delta rule. `g` is the logarithm of the decay: of each head or, in Kimi's form, of each key."""
    query, key = query[0].float(), key[0].float()
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt((each * each).sum(-1, keepdim=True) + _NORM_EPSILON) for each in (query, key))
    decay = g[0] if g.dim() == 4 else g[0, ..., None]
    output = _linear_attention(query * query.shape[-1] ** -0.5, key, value[0], decay, beta[0])
    return output.to(value.dtype)[None], None


def _mamba2_scan(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: None, **unused: Any
) -> Tensor:
    """Mamba-2 is linear attention whose keys are `B`, and whose queries are `C`."""
    x = hidden_states[0].unflatten(-1, (module.num_heads, -1)).float()
    query, key = (each[0].unflatten(-1, (module.n_groups, -1)) for each in (C, B))
    time_step = F.softplus(dt[0] + module.dt_bias.to(dt.dtype)).float()[..., None]
    output = _linear_attention(query, key, x * time_step, time_step * -module.A_log.float().exp()[:, None])
    return (output + x * module.D[:, None]).flatten(1)[None]


def _selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, **options: Any
) -> Tensor:
    """Mamba, in which each channel is a head with one value. The tensors have their tokens last."""
    x, time_step = hidden_states[0].T.float(), dt[0].T
    if options["delta_bias"] is not None:
        time_step = time_step + options["delta_bias"].to(dt.dtype)
    time_step = F.softplus(time_step).float()
    output = _linear_attention(C[0].T[:, None], B[0].T[:, None], (x * time_step)[..., None], time_step[..., None] * A)
    return (output[..., 0] + x * D).T[None] * F.silu(z)


def _mamba_scan(
    module: Any, hidden_states: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: None, **unused: Any
) -> Tensor:
    A = -module.A_log.float().exp()
    return _selective_scan(hidden_states, dt, A, B.mT, C.mT, module.D, gate, delta_bias=module.dt_proj.bias)


_RECURRENCES: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba_scan_forward": _mamba_scan,
    "mamba_selective_scan": _selective_scan,
}
