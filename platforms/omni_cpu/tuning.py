"""Puts tuned weights into a model, and takes them out again. Its modules keep their classes and names."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from omni_cpu import system
from omni_cpu.kernels.choice import choose_linear
from omni_cpu.kernels.native import NativeLinear
from omni_cpu.tuned_weight import TunedWeight


class _Owner(NamedTuple):
    """A module that holds a parameter, and its name for it. A tied weight has several owners."""

    module: nn.Module
    name: str


def tune(root: nn.Module) -> None:
    """Make a `TunedWeight` of each weight that has a kernel, in a module and its children."""
    _add_layout_hooks(root)
    checkpoint_mappings = system.checkpoint_mappings()
    for weight, owners in _parameters(root):
        if type(weight) is not nn.Parameter or not weight.is_cpu:
            continue
        is_mapped = any(weight.data_ptr() in mapping for mapping in checkpoint_mappings)
        if is_mapped and weight.is_contiguous():
            _copy_out_of_checkpoint(weight)
        if _is_tunable(weight, owners):
            _replace(owners, TunedWeight(weight.data))


def untune(root: nn.Module) -> None:
    """Undo `tune` for a module and its children."""
    _remove_layout_hooks(root)
    for weight, owners in _parameters(root):
        if isinstance(weight, TunedWeight):
            _replace(owners, nn.Parameter(weight.dense(), requires_grad=False))


def _parameters(root: nn.Module) -> Iterator[tuple[Tensor, list[_Owner]]]:
    """Each parameter once, with its owners. None is kept alive here, so one that is replaced is freed at once."""
    owners_by_id: dict[int, list[_Owner]] = {}
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                owners_by_id.setdefault(id(weight), []).append(_Owner(module, name))
    for owners in owners_by_id.values():
        module, name = owners[0]
        yield getattr(module, name), owners


def _replace(owners: list[_Owner], weight: Tensor) -> None:
    for module, name in owners:
        module._parameters[name] = weight  # type: ignore[assignment]


def _copy_out_of_checkpoint(weight: nn.Parameter) -> None:
    """Give a weight memory of its own. Otherwise the mapped file would stay resident beside the packed weights."""
    mapped = weight.data
    weight.data = mapped.clone()
    system.drop_pages(mapped.data_ptr(), mapped.nbytes)


def _is_tunable(weight: Tensor, owners: list[_Owner]) -> bool:
    if any(owner.name != "weight" for owner in owners):
        return False
    layers = [owner.module for owner in owners if not isinstance(owner.module, nn.Embedding)]
    if len(layers) != 1:
        return False
    [layer] = layers
    if len(owners) > 1:
        # It is tied to an embedding, which can read its rows only from the layout of the C kernel.
        return isinstance(layer, nn.Linear) and isinstance(choose_linear(weight.shape, weight.dtype), NativeLinear)
    is_gpt2_linear = type(layer).__name__ == "Conv1D"
    return is_gpt2_linear or isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm)


def _add_layout_hooks(root: nn.Module) -> None:
    """Make each group norm that has no weight get its input in the plain layout.

    The tuned convolutions return channels-last tensors, on which torch's group norm loses digits. A norm that has a
    weight reaches the exact kernel through its `TunedWeight`, and needs no hook.
    """
    for module in root.modules():
        is_group_norm = isinstance(module, nn.GroupNorm) or "GroupNorm" in type(module).__name__
        has_hook = _to_plain_layout in module._forward_pre_hooks.values()
        if is_group_norm and getattr(module, "weight", None) is None and not has_hook:
            module.register_forward_pre_hook(_to_plain_layout)


def _remove_layout_hooks(root: nn.Module) -> None:
    for module in root.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is _to_plain_layout:
                del module._forward_pre_hooks[key]


def _to_plain_layout(module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(value.contiguous() if isinstance(value, Tensor) else value for value in args)
