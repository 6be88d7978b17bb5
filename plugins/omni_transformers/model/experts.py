"""Gives a mixture of experts the platform's kernel, and keeps quantised experts from being expanded for each pass.

transformers' own grouped code sorts the tokens by expert and applies the gate. Only its two products are replaced.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core import RunnerSpec
from omni_core.sdk import LiveOp, QuantizedWeight, Transfers, as_one_op, try_fast_path
from omni_transformers.attention.packed_model import with_globals
from omni_transformers.trials import require_agreement

ExpertsKernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `Kernels.experts_kernel` returns
_TRIAL_ROWS = (1, 19)  # of the first expert and of the last


def expert_weights(module: nn.Module) -> list[Tensor]:
    """The two stacked weights of a module that transformers' interface for experts covers. Others have none."""
    if "is_transposed" not in vars(module) or "has_gate" not in vars(module):
        return []
    weights = [getattr(module, name, None) for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")]
    return [weight for weight in weights if isinstance(weight, Tensor)]


def use_experts_kernels(model: nn.Module, spec: RunnerSpec) -> None:
    """Choose the products of each module of experts. Float experts that have no kernel keep their own code."""
    may_use_kernels = spec.settings.tuned and not spec.is_bit_exact
    chosen: dict[object, ExpertsKernel | None] = {}  # layers of one form share a trial

    def kernel_for(weight: Tensor) -> ExpertsKernel | None:
        scales = getattr(weight, "scales", weight)
        form = (type(weight), weight.shape, getattr(weight, "format", None), scales.shape, scales.dtype)
        if form not in chosen:
            kernel = spec.platform.kernels().experts_kernel(weight) if may_use_kernels else None
            is_right = kernel and try_fast_path("the experts' kernel", partial(_try_kernel, kernel, weight, spec))
            chosen[form] = kernel if is_right else None
        return chosen[form]

    for module in model.modules():
        weights = expert_weights(module)
        if len(weights) != 2:
            continue
        kernel, other = (kernel_for(weight.mT if module.is_transposed else weight) for weight in weights)
        if kernel and kernel == other:
            module.forward = partial(_forward_with(kernel), module)
        elif any(isinstance(weight, QuantizedWeight) for weight in weights):
            module.forward = partial(_forward_with(_without_kernel), module)


@cache
def _forward_with(kernel: ExpertsKernel) -> Callable[..., Tensor]:
    from transformers.integrations.moe import grouped_mm_experts_forward

    if kernel is not _without_kernel:
        kernel = as_one_op("experts_linear", kernel, _one_by_one)

    def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        output = kernel(x.to(weight.dtype), weight.mT if is_transposed else weight, ends)
        return output if bias is None else output + bias

    return with_globals(grouped_mm_experts_forward, {"_grouped_linear": grouped_linear})


def _one_by_one(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its own weight. The host must wait to learn which rows those are."""
    counts = np.diff(ends.tolist(), prepend=0)
    used = np.flatnonzero(counts).tolist()
    # Any rows after the last expert's are those of other ranks' experts.
    *inputs, others = x.split([*counts[used].tolist(), len(x) - int(counts.sum())])
    pairs = zip(used, inputs, strict=True)
    if isinstance(weight, QuantizedWeight):
        outputs = [weight.experts[expert].linear(rows, None) for expert, rows in pairs]
    else:
        outputs = [F.linear(rows, weight[expert]) for expert, rows in pairs]
    return torch.cat([*outputs, others.new_zeros((len(others), weight.shape[1]))])


def _without_kernel(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_one_by_one)(x, weight, ends)
    return LiveOp(_one_by_one)(x, weight, ends)


def _try_kernel(kernel: ExpertsKernel, weight: Tensor, spec: RunnerSpec) -> None:
    upload = Transfers(spec).upload
    values = np.random.default_rng(0).standard_normal((sum(_TRIAL_ROWS), weight.shape[2]), np.float32)
    ends = np.array([_TRIAL_ROWS[0]] * (len(weight) - 1) + [sum(_TRIAL_ROWS)], np.int32)
    arguments = (upload(values).to(weight.dtype), weight, upload(ends))
    require_agreement(kernel(*arguments), _one_by_one(*arguments), weight.dtype, spec.settings)
