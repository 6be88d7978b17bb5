"""Brings weights to a device, and takes them off it without copying them back.

A weight is a parameter or a buffer. It stays the same object, so tied weights stay tied, and only its `data` is pointed
at the host copy or at the device copy.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


class _CountsWritesThroughData:
    """torch counts the writes to a tensor, but not those through its `.data`. It does count those through `detach`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # ops run at full speed, and return plain tensors
    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class _WatchedParameter(_CountsWritesThroughData, nn.Parameter):  # type: ignore[misc]
    pass


class _WatchedBuffer(_CountsWritesThroughData, Tensor):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()  # torch's own method wants ops to return this class


_WATCHED_CLASSES: dict[type, type[Tensor]] = {nn.Parameter: _WatchedParameter, Tensor: _WatchedBuffer}


class Snapshot:
    """A weight's values at one moment, and a way to tell later whether the weight still has them."""

    def __init__(self, weight: Tensor) -> None:
        weight.__class__ = _WATCHED_CLASSES.get(type(weight), type(weight))
        self.weight = weight
        self.values = weight.data  # while this is held, no other tensor can have its address
        self._fingerprint = _fingerprint(weight)

    def is_current(self) -> bool:
        """Whether the weight has been neither written to nor given other data, as a cast gives it."""
        return self._fingerprint is not None and self._fingerprint == _fingerprint(self.weight)


class _Copies(NamedTuple):
    """The two copies of a weight that is on the device."""

    on_host: Tensor
    on_device: Snapshot


class WeightGroup:
    """Modules whose weights go to the device together."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self.modules = list(modules)
        self.device = device
        self._copies: dict[int, _Copies] = {}  # of the weights that `load` has moved, by id

    def weights_on_host(self) -> list[Tensor]:
        return [weight for weight in weights_of(self.modules) if weight.is_cpu]

    @torch.inference_mode(False)  # under it, torch does not count the writes to a new tensor
    def load(self, prefetched: Iterable[tuple[Snapshot, Tensor]] = ()) -> None:
        """Bring the weights to the device. `prefetched` has the copies that were made ahead, each with its source."""
        for source, copy in prefetched:
            if source.is_current():
                self._use_copy(source.weight, copy)
        for weight in self.weights_on_host():
            self._use_copy(weight, weight.data.to(self.device, non_blocking=True))

    @torch.inference_mode(False)
    def unload(self, staying: Sequence["WeightGroup"] = ()) -> None:
        """Take the weights off the device, except those that a `staying` group has loaded.

        Only a weight that has no host copy is copied back. It was loaded straight onto the device, or has changed.
        """
        self.forget_changed()
        for weight in weights_of(self.modules):
            copies = self._copies.pop(id(weight), None)
            if copies:
                set_data(weight, copies.on_host)
            elif not weight.is_cpu and not any(id(weight) in group._copies for group in staying):
                set_data(weight, weight.data.cpu())

    def forget_changed(self) -> None:
        """Drop both copies of each weight that has been changed or replaced since it was loaded."""
        may_be_kept = {id(weight) for weight in weights_of(self.modules)}
        for module in self.modules:
            if module.training and getattr(module, "track_running_stats", False):  # its op's writes are not counted
                may_be_kept -= {id(buffer) for buffer in module.buffers()}
        for key, copies in list(self._copies.items()):
            if key not in may_be_kept or not copies.on_device.is_current():
                del self._copies[key]

    def _use_copy(self, weight: Tensor, copy: Tensor) -> None:
        on_host = weight.data
        set_data(weight, copy)
        self._copies[id(weight)] = _Copies(on_host, Snapshot(weight))


def weights_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The modules' own parameters and buffers, without those of their children. A tied one is listed once."""
    weights: dict[int, Tensor] = {}
    for module in modules:
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                weights[id(weight)] = weight
    return list(weights.values())


def is_wrapper(weight: Tensor) -> bool:
    """Whether a weight keeps its values in other tensors, as the quantised weights of some libraries do."""
    return is_traceable_wrapper_subclass(weight)


def set_data(weight: Tensor, values: Tensor) -> None:
    """Give a weight other data, which may be on another device."""
    if not is_wrapper(weight):
        weight.data = values
        return
    if isinstance(weight, nn.Parameter):
        values = nn.Parameter(values, requires_grad=False)
    torch.utils.swap_tensors(weight, values)  # setting `data` would leave the inner tensors as they are


def split_into_blocks(component: nn.Module) -> tuple[list[nn.Module], list[list[nn.Module]]]:
    """The component's modules that are outside its repeated blocks, and the modules of each block.

    A module that a block shares with another part of the component counts as outside.
    """
    uses = Counter(module for _, module in component.named_modules(remove_duplicate=False))
    blocks = []
    for block in _repeated_blocks(component):
        uses_in_block = Counter(module for _, module in block.named_modules(remove_duplicate=False))
        own_modules = [module for module, count in uses_in_block.items() if count == uses[module]]
        if weights_of(own_modules):
            blocks.append(own_modules)
    in_blocks = {module for block in blocks for module in block}
    return [module for module in uses if module not in in_blocks], blocks


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the module's outermost `ModuleList`s, such as the layers of a transformer."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _repeated_blocks(child)


def _fingerprint(weight: Tensor) -> tuple[object, ...] | None:
    """Something that changes when a weight does, and needs no read of its values, or None if there is no telling."""
    if weight.is_inference():
        return None
    address = None if is_wrapper(weight) else weight.data_ptr()
    return address, weight.shape, weight.dtype, weight._version
