"""Puts tuned weights into a model, and takes them out again. Its modules keep their classes and names."""

from torch import Tensor, nn

from omni_core.sdk import QuantizedWeight, WeightOwner, compiled_modules, owned_parameters, replace_parameter
from omni_cpu import system
from omni_cpu.kernels import quantized
from omni_cpu.kernels.choice import choose_linear
from omni_cpu.kernels.native import NativeLinear
from omni_cpu.tuned_weight import TunedWeight


def tune(root: nn.Module) -> None:
    """Pack each weight that has a kernel, in a module and its children. The compiler has kernels of its own."""
    _add_layout_hooks(root)
    checkpoint_mappings = system.checkpoint_mappings()
    compiled = {layer for region in compiled_modules(root) for layer in region.modules()}
    for weight, owners in owned_parameters(root):
        is_compiled = any(owner.module in compiled for owner in owners)
        if type(weight) is QuantizedWeight and not is_compiled:
            replace_parameter(owners, quantized.pack(weight))
        if type(weight) is not nn.Parameter or not weight.is_cpu:
            continue
        is_mapped = any(weight.data_ptr() in mapping for mapping in checkpoint_mappings)
        if is_mapped and weight.is_contiguous():
            _copy_out_of_checkpoint(weight)
        if _is_tunable(weight, owners) and not is_compiled:
            replace_parameter(owners, TunedWeight(weight.data))
    system.return_freed_memory()  # such as that of the float weights of a model that has been quantised


def untune(root: nn.Module) -> None:
    """Undo `tune` for a module and its children."""
    _remove_layout_hooks(root)
    for weight, owners in owned_parameters(root):
        if isinstance(weight, TunedWeight):
            replace_parameter(owners, weight.dense())
        elif isinstance(weight, quantized.PackedQuantizedWeight):
            replace_parameter(owners, weight.untuned())


def _copy_out_of_checkpoint(weight: nn.Parameter) -> None:
    """Give a weight memory of its own. Otherwise the mapped file would stay resident beside the packed weights."""
    mapped = weight.data
    weight.data = mapped.clone()
    system.drop_pages(mapped.data_ptr(), mapped.nbytes)


def _is_tunable(weight: Tensor, owners: list[WeightOwner]) -> bool:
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
