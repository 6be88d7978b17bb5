"""Registers `torch.device("sim")` with torch, when it is imported. A vendor has this already, as Ascend has torch_npu.

Each kernel checks its arguments as an accelerator would, and then runs the CPU's kernel on the tensors' memory.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from omni_core.sdk import COLLECTIVES
from omni_sim import ascend, counting, driver, graphs, transfers
from omni_sim.faults import FAULTS, Kernels, sound_convolution
from omni_sim.paged_kernel import paged_attention, row_attention
from omni_sim.tensors import CPU_KEYS, to_device, to_host

aten = torch.ops.aten
# Replacements for the CPU's kernels, by op. Each runs on host tensors. Faults are planted here.
kernels: Kernels = {}
_SOUND_KERNELS: Kernels = {aten.convolution.default: sound_convolution}  # for the ops that have none there

_INDEXING_OPS = {aten.index.Tensor, aten._index_put_impl_.default}  # their indices may stay on the host
# For a device that it does not know, torch would break these up into smaller ops. Real accelerators run them whole.
_WHOLE_OPS = {
    "aten::_to_copy",
    "aten::convolution",
    "aten::copy_",
    "aten::linear",
    "aten::native_group_norm",
    "aten::native_layer_norm",
    "aten::scaled_dot_product_attention",
}
_CHOOSES_CPU_ATTENTION = "aten::_fused_sdp_choice"  # it is left out, so that torch picks no kernel of the CPU's


def plant(names: str | None) -> None:
    """Switch on the faults in a comma-separated list, and switch off all others. NAME@INDEX is on one device only."""
    wanted = [entry.partition("@") for entry in names.split(",")] if names else []
    for name, _, _ in wanted:
        if name not in FAULTS:
            raise ValueError(f"sim_faults has no {name!r}; it has: {', '.join(FAULTS)}")
    faulty = [kernel for of_fault in FAULTS.values() for kernel in of_fault.values()]
    for op, kernel in list(kernels.items()):
        if kernel in faulty or getattr(kernel, "func", None) is _on_one_device:
            del kernels[op]
    for name, _, index in wanted:
        for op, kernel in FAULTS[name].items():
            kernels[op] = partial(_on_one_device, int(index), op, kernel) if index else kernel


def _on_one_device(index: int, op: OpOverload, faulty: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    kernel = faulty if driver.current_device() == index else _SOUND_KERNELS.get(op, op)
    return kernel(*args, **kwargs)


# Running an op


def _run(op: OpOverload, *args: Any, **kwargs: Any) -> object:
    """The kernel of nearly every op: move the arguments to the host, compute there, and move the results back."""
    devices: set[torch.device] = set()
    originals: dict[int, Tensor] = {}  # each argument, by the id of its host tensor

    def unwrap(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            host = tensor.clone() if graphs.being_captured() else tensor  # a graph keeps a scalar's value
            is_index = op in _INDEXING_OPS and tensor is not args[0] and not tensor.is_floating_point()
            if tensor.dim() > 0 and not is_index:  # as on a GPU, scalars and indices may come from the host
                devices.add(tensor.device)
        else:
            host = to_host(tensor)
            devices.add(tensor.device)
        originals[id(host)] = tensor
        return host

    def wrap(host: Tensor) -> Tensor:
        original = originals.get(id(host))  # an op in place returns one of its arguments
        if original is host:
            return host
        if ascend.is_enabled:
            ascend.finish_result(op, host)
        return to_device(host, index, into=original)

    host_args = _map_tensors(unwrap, args)
    for position in _strict_tensor_positions(op):
        if position < len(args) and isinstance(args[position], int | float):
            host_args[position] = _as_tensor(args[position], beside=host_args)
    host_kwargs = {name: _map_tensors(unwrap, value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        devices.add(torch.device("sim", _index_of(kwargs["device"])))
        host_kwargs["device"] = torch.device("cpu")
    index = _check_devices(op, devices)
    if _takes_generator(op):
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise RuntimeError(f"SIM-E201 {op} got a host generator")
        host_kwargs["generator"] = driver.generator(index)

    _count_waits(op, args, kwargs)
    kernel = kernels.get(op) or _SOUND_KERNELS.get(op, op)
    graph = graphs.being_captured()
    if graph:
        result = _capture(graph, op, kernel, host_args, host_kwargs, originals)
    else:
        counting.count_kernel_launch()
        _finish_queued_work(index)
        result = kernel(*host_args, **host_kwargs)
    if isinstance(result, tuple):
        return tuple(_map_tensors(wrap, result))
    return _map_tensors(wrap, result)


@cache
def _strict_tensor_positions(op: OpOverload) -> list[int]:
    """Where an op takes only a tensor. If torch has wrapped a number for it, a Python kernel gets the bare number."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    return [index for index, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


def _as_tensor(number: float, beside: list[Any]) -> Tensor:
    other = next((value for value in beside if isinstance(value, Tensor)), number)
    return torch.tensor(number, dtype=torch.result_type(other, number))


def _finish_queued_work(index: int) -> None:
    queue = driver.queue_of(index)
    if queue.pending:
        queue.compute(queue.end)


def _capture(
    graph: graphs.SimGraph,
    op: OpOverload,
    kernel: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    originals: dict[int, Tensor],
) -> Any:
    """Add an op to a graph, and return its results on the host. `originals` has each argument, by its host tensor."""
    run = partial(kernel, *args, **kwargs)
    tensors = list(originals.values())
    has_new_result = any(each.alias_info is None for each in op._schema.returns)
    if op._schema.is_mutable and not has_new_result and not any(each.is_out for each in op._schema.arguments):
        graph.add_kernel(run, tensors)
        if graphs.is_in_pool(args[0]):
            return run()  # later kernels of this capture may index with the result
        return args[0] if op._schema.returns else None
    result = run()  # this gives the shapes
    targets = _map_tensors(lambda host: host if id(host) in originals else graph.place(host), result)
    graph.add_kernel(partial(_run_again, run, targets), tensors)
    return tuple(targets) if isinstance(result, tuple) else targets


def _run_again(kernel: Callable[[], Any], targets: Any) -> None:
    """Run a graph's kernel, and put its results where they were when it was captured."""
    result = kernel()
    pairs = zip(targets, result, strict=True) if isinstance(result, tuple | list) else [(targets, result)]
    for target, values in pairs:
        if isinstance(target, Tensor) and target is not values:
            target.copy_(values)


def _map_tensors(convert: Callable[[Tensor], Tensor], value: object) -> Any:
    """Convert a tensor, or each tensor in a nested sequence. This is much quicker than torch's `tree_map`."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return [_map_tensors(convert, item) for item in value]
    return value


def _check_devices(op: OpOverload, devices: set[torch.device]) -> int:
    """Raise if an op mixes devices, or if one is lost. Return the index of the op's sim device."""
    if len(devices) > 1:
        names = sorted(str(device) for device in devices)
        raise RuntimeError(f"SIM-E200 {op} has tensors on {' and '.join(names)}")
    index = 0
    for device in devices:
        if device.type == "sim":
            index = device.index
            driver.check_not_lost(index)
    return index


def _count_waits(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Count the times that this op makes the host wait for a real device."""
    if op in _INDEXING_OPS:
        for indices in args[1]:
            if indices is None:
                continue
            if indices.is_cpu:
                counting.count_copy_to_device(indices, pinned=False, blocking=True)
            elif indices.dtype == torch.bool:
                counting.count_sync("nonzero")  # torch turns a mask into indices
    elif _host_needs_values(op) and kwargs.get("output_size") is None:
        counting.count_sync(op.overloadpacket.__name__)


@cache
def _host_needs_values(op: OpOverload) -> bool:
    """Whether the op gives a Python number, as `item` does, or a shape that depends on values, as `nonzero` does."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@cache
def _takes_generator(op: OpOverload) -> bool:
    return any(argument.name == "generator" for argument in op._schema.arguments)


def _index_of(device: torch.device) -> int:
    if device.index is None:
        return driver.current_device()
    return device.index


# Ops that need a kernel of their own


def _allocate(op: OpOverload, *args: Any, **kwargs: Any) -> object:
    """Check for room before allocating. Otherwise a huge request would get the host's error, and not the device's."""
    on_meta = op(*args, **{**kwargs, "device": "meta"})
    index = _index_of(kwargs["device"])
    driver.check_not_lost(index)
    driver.check_room(index, on_meta.untyped_storage().nbytes())
    return _run(op, *args, **kwargs)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Every copy ends here, whether it is between two devices or within one. It needs no memory in between."""
    host_views = []
    for tensor in (target, source):
        if tensor.is_cpu or tensor.is_meta:
            host_views.append(tensor)
        else:
            driver.check_not_lost(tensor.device.index)
            host_views.append(to_host(tensor))
    _count_copy(target, source, non_blocking)
    kernel = kernels.get(aten.copy_.default, aten.copy_.default)
    queues = [driver.queue_of(tensor.device.index) for tensor in (target, source) if tensor.device.type == "sim"]
    # The host's side of a copy from pageable memory is over when the call returns.
    is_queued = non_blocking and (target.is_cpu or transfers.is_pinned(source))
    graph = graphs.being_captured()
    if graph:
        graph.add_kernel(partial(kernel, *host_views), [target, source])
        if graphs.is_in_pool(host_views[0]):
            kernel(*host_views)
    elif is_queued and queues[0].pending:
        queues[0].add(partial(kernel, *host_views))
    else:
        for queue in queues:
            if target.is_cpu and not non_blocking:
                queue.wait(queue.end)
            queue.compute(queue.end)
        kernel(*host_views)
    return target


def _count_copy(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    if target.numel() == 0 or target.device == source.device:
        return
    if source.is_cpu:
        counting.count_copy_to_device(target, pinned=transfers.is_pinned(source), blocking=not non_blocking)
    elif target.is_cpu:
        counting.count_copy_to_host(target, blocking=not non_blocking)
    else:
        counting.count_copy_between_devices(target)


def _to_copy(source: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    """The kernel of `Tensor.to`. For a non-blocking copy to the host, torch's own would ask for a pinned allocator."""
    target = torch.empty_like(source, **options)
    if target.is_meta:
        return target
    return target.copy_(source, non_blocking)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> object:
    workspace: AbstractContextManager[None] = nullcontext()
    if ascend.is_enabled:
        workspace = ascend.attention_workspace(query.get_device(), query, key, mask)
    with workspace:
        return _run(aten.scaled_dot_product_attention.default, query, key, value, mask, *args, **kwargs)


def _dropout(x: Tensor, rate: float, train: bool) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator, so it would draw from the host's."""
    if not train:
        rate = 0
    kept = torch.rand_like(x) >= rate
    return x * kept / (1 - rate), kept


def _histogram(x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Accelerators count integers too, which the CPU's kernel refuses."""
    return aten.histc.default(x.double(), *args, **kwargs).to(x.dtype)


def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    """torch expects every accelerator to have this op. The codecs of speech models use it."""
    gates = sum((bias for bias in biases if bias is not None), of_input + of_state)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


_OWN_KERNELS: Kernels = {
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.native_dropout.default: _dropout,
    aten.scaled_dot_product_attention.default: _attention,
}


# Registering


def _ops_to_register() -> list[OpOverload]:
    """Every op that has a CPU kernel, and those that are to run whole. torch builds the others out of these."""
    ops = []
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name == _CHOOSES_CPU_ATTENTION:
            continue
        if name in _WHOLE_OPS or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            ops.append(getattr(getattr(aten, packet), overload or "default"))
    return ops


def _kernel_for(op: OpOverload) -> Callable[..., object]:
    if op.is_view or op.overloadpacket is aten.set_:  # these touch no data, so the CPU's kernel serves as it is
        return partial(op.redispatch, CPU_KEYS)
    if op in (aten.empty.memory_format, aten.empty_strided.default):
        return partial(_allocate, op)
    return _OWN_KERNELS.get(op) or partial(_run, op)


def _register() -> torch.library.Library:
    _setup_privateuseone_for_python_backend(rename="sim", backend_module=driver)
    for name in ("SimGraph", "graph", "graph_pool_handle"):  # `graphs` imports the driver, so they are added here
        setattr(driver, name, getattr(graphs, name))
    kernels[aten.histc.default] = _histogram
    library = torch.library.Library("aten", "IMPL")
    for op in _ops_to_register():
        library.impl(op, _kernel_for(op), "PrivateUse1")
    library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, "PrivateUse1")
    # This lets `parameter.data = ...` move a weight between the host and the device, as offloading does.
    library.impl("_has_compatible_shallow_copy_type", lambda first, second: True, "PrivateUse1")
    return library


def define_ops(host_kernels: dict[str, Callable[..., Any]]) -> torch.library.Library:
    """Define ops that only this device has, by their schemas. They last for as long as the result does."""
    library = torch.library.Library("sim", "FRAGMENT")
    for schema, kernel in host_kernels.items():
        name = library.define(schema)
        library.impl(name, kernel, "CPU")
        library.impl(name, partial(_run, getattr(torch.ops.sim, name).default), "PrivateUse1")
    return library


def experts_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its weight, in one launch. A quantised weight is expanded for it."""
    return torch.ops.sim.experts_linear(x, weight, ends)


def _experts_linear_on_host(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    linear: Callable[..., Any] = kernels.get(aten.linear.default, aten.linear.default)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(rows, matrix, None) for rows, matrix in zip(parts, weight, strict=True) if len(rows)])


def _register_collectives() -> torch.library.Library:
    """Make omni-core's collectives kernels of this device, so that a graph can hold them, as it can NCCL's."""
    library = torch.library.Library("omni", "IMPL")
    for op in COLLECTIVES:
        library.impl(op, partial(_run, op), "PrivateUse1")
    return library


_OWN_OPS: dict[str, Callable[..., Any]] = {
    "experts_linear(Tensor x, Tensor weight, Tensor ends) -> Tensor": _experts_linear_on_host,
    "paged_attention(Tensor query, Tensor keys, Tensor values, Tensor key_lengths, Tensor page_starts, Tensor pages, "
    "float scale, int? before, float? softcap, Tensor? sinks) -> Tensor": partial(paged_attention, kernels),
    "row_attention(Tensor query, Tensor keys, Tensor values, Tensor starts, int max_length, float scale, "
    "int? before, int? after) -> Tensor": partial(row_attention, kernels),
}
# The kernels stay registered for as long as these live.
_libraries = (_register(), define_ops(_OWN_OPS), _register_collectives())
torch.library.register_fake("sim::experts_linear", lambda x, weight, ends: x.new_empty((x.shape[0], weight.shape[1])))
# These are for a script that uses the device with torch alone.
plant(os.environ.get("OMNI_SIM_FAULTS"))
ascend.enable(os.environ.get("OMNI_SIM_PROFILE") == "ascend")
