"""A torch function mode under which a pipeline without weights runs to its end, and computes only shapes.

Whatever depends on weights or noise, or is large, is a meta tensor. The rest, such as timesteps, token ids and masks,
is computed as usual, since pipelines branch on its values. Every tensor claims to be on the CPU.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_META = torch.device("meta")
_MAX_COMPUTED_ELEMENTS = 2**16  # a larger result becomes a meta tensor
_MAX_ARRAY_ELEMENTS = 2**24  # of a NumPy array that stands in for a meta tensor
_MAX_OPS = 100_000  # in one meta run
_MAX_CACHED_LAYOUTS = 50_000

_RANDOM_OPS = re.compile(r"(rand\w*|normal|uniform|exponential|bernoulli|multinomial)_?")
_QUERIES = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "is_contiguous", "stride"}
_FACTORIES = ("zeros", "ones", "full", "empty")
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_ABOUT_SHAPES = re.compile(r"shape|size|dimension|broadcast|channels|out of bounds", re.IGNORECASE)
_PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format, type(...))


class _Layout(NamedTuple):
    """What it takes to make a meta tensor again."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


# The results of ops, by the op and the signature of its arguments. Meta kernels are slow, and a model's blocks repeat.
_layouts: dict[Hashable, _Layout] = {}


@dataclass
class _OpCall:
    """A call of a torch function."""

    op: Callable[..., object]
    args: Sequence[object]
    kwargs: dict[str, object]

    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in(self.args) + _tensors_in(self.kwargs.values())


class Finished(BaseException):
    """The pipeline has decoded its output, which has this shape, and was about to turn it into pictures."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape


class Undecidable(BaseException):
    """The pipeline needs values that only a real run has, or it takes too long."""


class ShapesOnly(TorchFunctionMode):
    """The mode for one meta run. It ends the pipeline's call by raising `Finished` or `Undecidable`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_denoised = False  # until the caller sets this, no tensor is taken for the output
        self._ops_left = _MAX_OPS

    @torch.compiler.disable  # some models compile their attention, and tracing this method would never end
    def __torch_function__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        name = getattr(op, "__name__", "")
        if name in _QUERIES:
            answer = op(*args, **kwargs)
            if isinstance(answer, torch.device):
                return _CPU
            return answer

        self._ops_left -= 1
        if self._ops_left < 0:
            raise Undecidable
        if op is torch.Tensor.cpu:
            return args[0]
        if op is torch.Tensor.numpy and args[0].is_meta:
            return self._to_numpy(args[0])

        call = _OpCall(op, args, kwargs)
        inputs = call.tensors()
        if _RANDOM_OPS.fullmatch(name) or any(tensor.is_meta for tensor in inputs):
            return _run_without_values(call)
        if inputs or "device" in kwargs or name in _FACTORIES:
            large_result = _result_if_large(call)
            if large_result is not None:
                return large_result
        return op(*args, **kwargs)

    def _to_numpy(self, tensor: torch.Tensor) -> np.ndarray:
        if self.has_denoised and tensor.dim() == 4:
            raise Finished(tensor.shape)
        if self.has_denoised or tensor.numel() > _MAX_ARRAY_ELEMENTS:
            raise Undecidable
        return np.zeros(tensor.shape, np.float32)  # it is an input picture, on its way to an image processor


def _run_without_values(call: _OpCall) -> object:
    """Run an op whose inputs have no values. It raises only what a real run would, and otherwise `Undecidable`."""
    try:
        return _run_on_meta(call)
    except Exception as error:
        if _would_happen_in_a_real_run(error):
            raise
        raise Undecidable from error


def _would_happen_in_a_real_run(error: Exception) -> bool:
    """Whether an error is about shapes. Any other may come only from the use of meta tensors."""
    if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
        return False
    return bool(_ABOUT_SHAPES.search(str(error)))


def _result_if_large(call: _OpCall) -> torch.Tensor | None:
    """The op's result as a meta tensor, if it is too large to be worth computing."""
    try:
        result = _run_on_meta(call)
    except Exception:  # the op needs the values
        return None
    if isinstance(result, torch.Tensor) and result.numel() > _MAX_COMPUTED_ELEMENTS:
        return result
    return None


def _run_on_meta(call: _OpCall) -> object:
    """Run an op with meta tensors in place of all its tensors, or take its result's layout from an earlier call."""
    is_indexing = call.op in _INDEXING
    signature = _signature((call.args, tuple(call.kwargs.items())))
    if is_indexing and _tensors_in([call.args[1]]):  # the values of an index may decide the result's shape
        signature = None
    layout = _layouts.get((call.op, signature))
    if layout:
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=_META)

    args = [_to_meta(value) for value in call.args]
    kwargs = {name: _to_meta(value) for name, value in call.kwargs.items()}
    if is_indexing:
        args[1] = call.args[1]
    if "device" in kwargs or not call.tensors():
        kwargs["device"] = _META
    result = call.op(*args, **kwargs)

    if signature is not None and type(result) is torch.Tensor and result.is_meta:
        if len(_layouts) >= _MAX_CACHED_LAYOUTS:
            _layouts.clear()
        _layouts[call.op, signature] = _Layout(result.shape, result.stride(), result.dtype)
    return result


# These run for every op of a meta run, so they are written out: `torch.utils._pytree` is several times slower.


def _tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _to_meta(value: object) -> object:
    """The value with its tensors on the meta device, and with that device in place of any other."""
    if isinstance(value, torch.Tensor):
        return value.to(_META)
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return _META
    if type(value) is list:
        return [_to_meta(item) for item in value]
    if type(value) is tuple:
        return tuple(_to_meta(item) for item in value)
    if type(value) is dict:
        return {name: _to_meta(item) for name, item in value.items()}
    return value


def _signature(value: object) -> Hashable | None:
    """What in an op's arguments decides the layout of its result, or None if they hold something unknown."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _PLAIN_TYPES):
        return type(value).__name__, value
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if not isinstance(value, list | tuple):
        return None
    parts = tuple(_signature(item) for item in value)
    if None in parts:
        return None
    return parts
