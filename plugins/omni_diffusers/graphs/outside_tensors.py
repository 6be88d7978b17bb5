"""Finds the tensors that a forward pass reads and has not made itself: its arguments, weights and caches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core.sdk import DISPATCH_MODES, TrialError
from omni_diffusers.batching.arguments import tensors_in


def tensors_read_by(forward: Callable[[], object]) -> list[Tensor]:
    """Run a pass, and return those tensors. If it is about to write to one, raise `TrialError` instead."""
    watcher = _Watcher()
    other_modes = DISPATCH_MODES.lift(DISPATCH_MODES.count())  # beneath them, it sees the ops that reach the device
    try:
        with watcher:
            DISPATCH_MODES.restore(other_modes)
            try:
                forward()
            finally:
                DISPATCH_MODES.lift(len(other_modes))
    finally:
        DISPATCH_MODES.restore(other_modes)
    return list(watcher.outside.values())


class _Watcher(TorchDispatchMode):
    """Tells tensors apart by their storage, which views share."""

    def __init__(self) -> None:
        super().__init__()
        self.outside: dict[int, Tensor] = {}
        self._made: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled blocks run as they will in the graph

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((args, kwargs)):
            if _storage_of(tensor) not in self._made:
                self.outside.setdefault(_storage_of(tensor), tensor)
        if op._schema.is_mutable and any(map(self._is_lasting, _written_by(op, args, kwargs))):
            raise TrialError("the denoiser changes its arguments, or a tensor that it keeps")
        result = op(*args, **kwargs)
        self._made.update(key for key in map(_storage_of, tensors_in(result)) if key not in self.outside)
        return result

    def _is_lasting(self, tensor: Tensor) -> bool:
        return _storage_of(tensor) in self.outside


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])
