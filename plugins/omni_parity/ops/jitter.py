"""Harmless rounding, on purpose. How far it moves a model's values on its real input is their tolerance."""

import re
from typing import Any

import torch

from omni_parity.capture.sketch import signs
from omni_parity.ops.op_call import Call, plain_torch

_ROUNDS = re.compile(
    r"(__[ri]?)?(add|sub|mul|div|truediv|pow|matmul)(_|__)?|linear|conv\w+|\w*mm|einsum|\w+_norm|normalize|\w*softmax|"
    r"\w+_attention|exp|sin|cos|r?sqrt|silu|gelu|tanh|sigmoid|mean|sum|var|interpolate|to|type_as"
)
_HALVES = (torch.bfloat16, torch.float16)
_BLOCK = 2**20


def epsilon(*dtypes: str) -> float:
    """Of the coarsest."""
    return max(torch.finfo(getattr(torch, name)).eps for name in dtypes)


def rounding_step(eps: float) -> float:
    """Half precision sums in float32, so it rounds once an op. In float32, the order of a sum shows as well."""
    return eps / 2 if eps > 1e-6 else 16 * torch.finfo(torch.float32).eps


class Jitter:
    def __init__(self, reference_dtype: str, candidate_dtype: str) -> None:
        self._coarse = rounding_step(epsilon(reference_dtype, candidate_dtype))
        # What a half-precision model does in float32, it does so on both sides.
        self._in_float32 = rounding_step(0) if epsilon(candidate_dtype) > 1e-6 else self._coarse
        self._offset = 0

    def after(self, call: Call, result: Any) -> Any:
        is_exact_cast = call.name in ("to", "type_as") and getattr(result, "dtype", None) not in _HALVES
        if (
            not _ROUNDS.fullmatch(call.name)
            or is_exact_cast
            or (any(result is x for x in call.args) and not call.writes)
        ):
            return result
        shaken = self.shake(result)
        return result.copy_(shaken) if call.writes and shaken is not result else shaken

    def shake(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
            return value
        with plain_torch():
            count, self._offset = value.numel(), (self._offset + 1) % 1024
            pattern = signs(min(count, _BLOCK) + 1024, value.device)[self._offset :][: min(count, _BLOCK)]
            pattern = (pattern.repeat(count // _BLOCK + 1)[:count] if count > _BLOCK else pattern).view(value.shape)
            if value.dtype in _HALVES:
                wide = value.float()
                return torch.addcmul(wide, wide, pattern, value=self._coarse * 1.01).to(value.dtype)
            shaken = torch.addcmul(value, value, pattern, value=self._in_float32)
            return torch.where(value.bfloat16() == value, value, shaken)  # a round number was most likely exact
