"""Jitter moves every op's result by one rounding error, on purpose.

A correct device may round each op differently. So the distance by which jitter moves a model's values, on its real
input, shows how far apart two correct devices can be. Parity takes its tolerances from that.
"""

import re
from functools import lru_cache
from typing import TypeVar, cast

import torch

from omni_parity.ops.backend import Instrument, apply, to_device, unwatched
from omni_parity.ops.op_call import OpCall
from omni_parity.ops.signs import fixed_signs

T = TypeVar("T")
FLOAT32_EPSILON = torch.finfo(torch.float32).eps
HALF_DTYPES = (torch.bfloat16, torch.float16)

_OPS_THAT_ROUND = re.compile(
    r"(__[ri]?)?(add|sub|mul|div|truediv|pow|matmul)(_|__)?|linear|conv\w+|\w*mm|einsum|\w+_norm|normalize|\w*softmax|"
    r"\w+_attention|exp|sin|cos|r?sqrt|silu|gelu|tanh|sigmoid|mean|sum|var|interpolate|to|type_as"
)
_MAX_PATTERN_LENGTH = 2**20
_SHORT_PATTERN_LENGTH = 2**15
_NUM_OFFSETS = 1024
_PIECE_ELEMENTS = 2**24  # a larger tensor is perturbed in pieces, so that its float32 copies take little memory


def coarsest_epsilon(*dtypes: str) -> float:
    """The machine epsilon of the least precise of the named dtypes."""
    return max(torch.finfo(getattr(torch, name)).eps for name in dtypes)


def is_half_precision(epsilon: float) -> bool:
    """Whether a machine epsilon is that of bfloat16 or float16."""
    return epsilon > 1e-6


def rounding_error(epsilon: float) -> float:
    """The relative error that one correct op may make, in a dtype with this machine epsilon."""
    if is_half_precision(epsilon):
        return epsilon / 2  # it sums in float32, and rounds only its result
    return 16 * FLOAT32_EPSILON  # the order of a sum shows as well


class Jitter:
    """Perturbs tensors by the rounding error of the less precise of two dtypes."""

    def __init__(self, reference_dtype: str, candidate_dtype: str, least_error: float = 0) -> None:
        self._error = max(rounding_error(coarsest_epsilon(reference_dtype, candidate_dtype)), least_error)
        self._error_in_float32 = self._error
        if is_half_precision(coarsest_epsilon(candidate_dtype)):
            # What a half-precision model chooses to compute in float32, it computes so on both sides.
            self._error_in_float32 = rounding_error(FLOAT32_EPSILON)
        self._offset = 0

    def perturb_result(self, call: OpCall, result: object) -> object:
        """The result of an op, perturbed if the op is one that rounds."""
        if not isinstance(result, torch.Tensor) or not _OPS_THAT_ROUND.fullmatch(call.name):
            return result
        is_exact_cast = call.name in ("to", "type_as") and result.dtype not in HALF_DTYPES
        did_nothing = any(result is argument for argument in call.args) and not call.is_in_place
        if is_exact_cast or did_nothing:
            return result
        perturbed = self.perturb(result)
        if call.is_in_place and perturbed is not result:
            with unwatched():
                return result.copy_(perturbed)
        return perturbed

    def perturb(self, value: T) -> T:
        """A copy of a float tensor with each element moved up or down. Any other value is returned as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        with unwatched():
            if not value.is_floating_point() or not value.numel():
                return value
            return cast(T, self._perturb_tensor(value))

    def _perturb_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > _PIECE_ELEMENTS:
            longest = max(range(tensor.dim()), key=tensor.size)
            pieces = tensor.chunk(tensor.numel() // _PIECE_ELEMENTS + 1, longest)
            return torch.cat([self._perturb_tensor(piece) for piece in pieces], longest)

        # Each call starts one further into the pattern of signs, so that moves do not line up.
        self._offset = (self._offset + 1) % _NUM_OFFSETS
        error = self._error if tensor.dtype in HALF_DTYPES else self._error_in_float32
        moved = apply(_JITTER, lambda values: _move(values, error, self._offset), tensor)
        return moved if moved.device == tensor.device else to_device(moved, tensor.device)


def _move(tensor: torch.Tensor, error: float, offset: int) -> torch.Tensor:
    """Move each element up or down by `error` of itself."""
    if tensor.dtype in HALF_DTYPES:
        # With exactly half a unit, the cast back could undo the move.
        moved = (tensor * _factors(tensor, error * 1.01, offset)).to(tensor.dtype)
        return torch.where(moved.isinf(), tensor, moved)  # jitter must not make an overflow of its own
    moved = (tensor * _factors(tensor, error, offset)).to(tensor.dtype)
    is_round_number = tensor.bfloat16() == tensor  # such as a position, which every device gets exactly
    return torch.where(is_round_number, tensor, moved)


def _factors(tensor: torch.Tensor, error: float, offset: int) -> torch.Tensor:
    count = tensor.numel()
    if count <= _SHORT_PATTERN_LENGTH:
        return _short_pattern(error, tensor.device)[offset : offset + count].view(tensor.shape)
    length = min(count, _MAX_PATTERN_LENGTH)
    factors = fixed_signs(length, tensor.device, offset) * error + 1
    if count > length:
        factors = factors.repeat(count // length + 1)[:count]
    return factors.view(tensor.shape)


@lru_cache(maxsize=16)
def _short_pattern(error: float, device: torch.device) -> torch.Tensor:
    """Factors that all small tensors share. For them, launching the ops that make factors costs more than the work."""
    with torch.inference_mode(False):  # or it could not be used outside that mode
        return fixed_signs(_SHORT_PATTERN_LENGTH + _NUM_OFFSETS, device) * error + 1


def _jitter_trial(matrix: torch.Tensor) -> torch.Tensor:
    error = rounding_error(max(torch.finfo(matrix.dtype).eps, FLOAT32_EPSILON))
    return _move(matrix, error, offset=1) - matrix


_JITTER = Instrument("perturbations", _jitter_trial, tolerance=0.2)
