"""A torch function mode under which a pipeline without weights runs to its end, computing shapes only.

Whatever depends on weights or noise, or is large, is a meta tensor. The rest, such as timesteps, token ids and masks,
is computed as usual, since pipelines branch on its values. Every tensor claims to be on the CPU.
"""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_CPU, _META = torch.device("cpu"), torch.device("meta")
_LARGE = 2**16  # elements
_MAX_OPS = 100_000
_MAX_ARRAY = 2**24  # elements
_REMEMBERED_OPS = 50_000
_DRAWS = re.compile(r"(rand\w*|normal|uniform|exponential|bernoulli|multinomial)_?")
_QUERIES = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "is_contiguous", "stride"}
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_ABOUT_SHAPES = re.compile(r"shape|size|dimension|broadcast|channels|out of bounds", re.IGNORECASE)
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format, type(...))

# The shape, strides and dtype of results. Meta kernels are slow, and a model's blocks repeat.
_results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


class Finished(BaseException):
    """The pipeline has decoded its output, and was about to turn it into pictures."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape


class Undecidable(BaseException):
    """The pipeline needs values that only a real run has, or it takes too long."""


class ShapesOnly(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._ops_left = _MAX_OPS
        self.has_denoised = False  # until the caller sets this, no tensor is taken for the output

    @torch.compiler.disable  # some models compile their attention, and tracing this method would never end
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(op, "__name__", "")
        if name in _QUERIES:
            answer = op(*args, **kwargs)
            return _CPU if isinstance(answer, torch.device) else answer
        self._ops_left -= 1
        if self._ops_left < 0:
            raise Undecidable
        if op is torch.Tensor.cpu:
            return args[0]
        if op is torch.Tensor.numpy and args[0].is_meta:
            return self._to_numpy(args[0])

        inputs = _tensors_in([*args, *kwargs.values()])
        if _DRAWS.fullmatch(name) or any(tensor.is_meta for tensor in inputs):
            try:
                return _on_meta(op, args, kwargs)
            except Exception as error:
                if _would_happen_in_a_real_run(error):
                    raise
                raise Undecidable from error
        if inputs or "device" in kwargs or name in ("zeros", "ones", "full", "empty"):
            large = _if_large(op, args, kwargs)
            if large is not None:
                return large
        return op(*args, **kwargs)

    def _to_numpy(self, tensor: torch.Tensor) -> np.ndarray:
        if self.has_denoised and tensor.dim() == 4:
            raise Finished(tensor.shape)
        if self.has_denoised or tensor.numel() > _MAX_ARRAY:
            raise Undecidable
        return np.zeros(tensor.shape, np.float32)  # an input picture, on its way to an image processor


def _would_happen_in_a_real_run(error: Exception) -> bool:
    """Only a complaint about shapes is sure to. The others may be about meta tensors."""
    if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
        return False
    return bool(_ABOUT_SHAPES.search(str(error)))


def _if_large(op: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The result as a meta tensor, if it is too large to be worth computing."""
    try:
        result = _on_meta(op, args, kwargs)
    except Exception:  # it needs the values
        return None
    if isinstance(result, torch.Tensor) and result.numel() > _LARGE:
        return result
    return None


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    signature = _signature((args, tuple(kwargs.items())))
    if op in _INDEXING and _tensors_in([args[1]]):  # an index's values may decide the shape
        signature = None
    remembered = _results.get((op, signature))
    if remembered:
        shape, stride, dtype = remembered
        return torch.empty_strided(shape, stride, dtype=dtype, device=_META)

    meta_args, meta_kwargs = _to_meta(list(args)), _to_meta(kwargs)
    if op in _INDEXING:
        meta_args[1] = args[1]
    if "device" in kwargs or not _tensors_in([*args, *kwargs.values()]):
        meta_kwargs["device"] = _META
    result = op(*meta_args, **meta_kwargs)
    if signature is not None and type(result) is torch.Tensor and result.is_meta:
        if len(_results) >= _REMEMBERED_OPS:
            _results.clear()
        _results[op, signature] = (result.shape, result.stride(), result.dtype)
    return result


def _tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _to_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_META)
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return _META
    if type(value) in (list, tuple):
        return type(value)(_to_meta(item) for item in value)
    if type(value) is dict:
        return {name: _to_meta(item) for name, item in value.items()}
    return value


def _signature(value: Any) -> Hashable | None:
    """What decides the shape of an op's result, or None if the arguments hold something unknown."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _PLAIN):
        return type(value).__name__, value
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if not isinstance(value, list | tuple):
        return None
    parts = tuple(_signature(item) for item in value)
    return None if None in parts else parts
