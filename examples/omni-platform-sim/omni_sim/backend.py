"""Makes `torch.device("sim")` real. A vendor has this already: it is what torch_npu is to Ascend.

A sim tensor is a plain `torch.Tensor` whose storage is labelled with the device and lies in host memory. Each
kernel checks its arguments as an accelerator would, and then runs the CPU's kernel on that memory.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from omni_sim import driver
from omni_sim.faults import FAULTS

aten = torch.ops.aten
kernels: dict[Any, Callable[..., Any]] = {}  # by op: runs on the host tensors, in place of the CPU's kernel

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = aten.set_.source_Storage_storage_offset
_INDEXING = {aten.index.Tensor, aten._index_put_impl_.default}  # their indices may stay on the host
# torch would break these up for a device that it does not know.
_WHOLE = ["aten::convolution", "aten::copy_", "aten::native_group_norm", "aten::native_layer_norm"]
_WHOLE += ["aten::linear", "aten::scaled_dot_product_attention"]


@cache
def _blank(index: int, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor on a device. Only a subclass can be made there from Python, but its alias is plain."""
    seed: Any = type("Seed", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *args: NotImplemented)})
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        tensor = torch.Tensor._make_wrapper_subclass(seed, (0,), dtype=dtype, device=torch.device("sim", index))
        return aten.view.default.redispatch(_CPU_KEYS, tensor, (0,))


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = getattr(tensor.untyped_storage(), "memory", None)
    return host if memory is None else host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _label(memory: torch.UntypedStorage, index: int) -> torch.UntypedStorage:
    device = torch.device("sim", index)
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    driver.charge(index, storage)
    storage.memory = memory
    storage.clone = lambda: _label(memory.clone(), index)  # for deepcopy: torch has no allocator for this device
    return storage


def _to_device(host: torch.Tensor, index: int, into: torch.Tensor | None = None) -> torch.Tensor:
    memory = host.untyped_storage()
    storage: Any = None if into is None else into.untyped_storage()
    if getattr(storage, "memory", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = _label(memory, index)
    if into is None:
        with torch.inference_mode(False):
            into = aten.view.default.redispatch(_CPU_KEYS, _blank(index, host.dtype), (0,))
    return _SET_STORAGE.redispatch(_CPU_KEYS, into, storage, host.storage_offset(), host.shape, host.stride())


def _each(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_each(item, convert) for item in value]
    return convert(value) if isinstance(value, torch.Tensor) else value


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    devices, originals = set(), {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        is_index = op in _INDEXING and tensor is not args[0] and not tensor.is_floating_point()
        if not (tensor.is_cpu and (tensor.dim() == 0 or is_index)):
            devices.add(tensor.device)
        host = tensor if tensor.is_cpu else _to_host(tensor)
        originals[id(host)] = tensor
        return host

    def wrap(host: torch.Tensor) -> torch.Tensor:
        original = originals.get(id(host))
        return host if original is host else _to_device(host, index, original)

    host_args, host_kwargs = _each(args, unwrap), {name: _each(value, unwrap) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        devices.add(torch.device("sim", _index(kwargs["device"])))
        host_kwargs["device"] = torch.device("cpu")
    if len(devices) > 1 and op is not aten.copy_.default:
        raise RuntimeError(f"SIM-E200 {op} has tensors on {' and '.join(sorted(map(str, devices)))}")
    for index in (device.index for device in devices if device.type == "sim"):
        driver.check(index)
    if _takes_generator(op):
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise RuntimeError(f"SIM-E201 {op} got a host generator")
        host_kwargs["generator"] = driver.generator(index)
    result = kernels.get(op, op)(*host_args, **host_kwargs)
    if op is aten.copy_.default:
        return args[0]
    return tuple(_each(result, wrap)) if isinstance(result, tuple) else _each(result, wrap)


@cache
def _takes_generator(op: Any) -> bool:
    return any(argument.name == "generator" for argument in op._schema.arguments)


def _index(device: torch.device) -> int:
    return driver.current_device() if device.index is None else device.index


def _allocate(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Refuses before the host is asked, whose own error would come first."""
    outline = op(*args, **{**kwargs, "device": "meta"})
    driver.check(index := _index(kwargs["device"]))
    driver.check_room(index, outline.untyped_storage().nbytes())
    return _run(op, *args, **kwargs)


def _dropout(x: torch.Tensor, rate: float, train: bool) -> tuple[torch.Tensor, torch.Tensor]:
    kept = torch.rand_like(x) >= (rate if train else 0)
    return x * kept / (1 - rate if train else 1), kept


def _histogram(x: torch.Tensor, *options: Any, **named: Any) -> torch.Tensor:
    return aten.histc.default(x.double(), *options, **named).to(x.dtype)  # accelerators count integers too


def plant(names: str | None) -> None:
    """Switch on these faults, and no others."""
    wanted = names.split(",") if names else []
    if unknown := [name for name in wanted if name not in FAULTS]:
        raise ValueError(f"sim_faults has no {unknown[0]!r}; it has: {', '.join(FAULTS)}")
    for name, faulty in FAULTS.items():
        for op, kernel in faulty.items():
            if name in wanted:
                kernels[op] = kernel
            elif kernels.get(op) is kernel:
                del kernels[op]


def _register() -> torch.library.Library:
    _setup_privateuseone_for_python_backend(rename="sim", backend_module=driver)
    kernels[aten.histc.default] = _histogram
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    for name in {*_WHOLE, *(name for name in names if has_kernel(name, "CPU"))}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        kernel: Callable[..., Any] = partial(_run, op)
        if op.is_view or packet == "set_":  # these touch no data, so the CPU's kernel serves as it is
            kernel = partial(op.redispatch, _CPU_KEYS)
        elif op in (aten.empty.memory_format, aten.empty_strided.default):
            kernel = partial(_allocate, op)
        elif op is aten.native_dropout.default:  # it takes no generator
            kernel = _dropout
        elif op is aten._fused_sdp_choice.default:
            continue
        library.impl(op, kernel, "PrivateUse1")
    # Lets `parameter.data = ...` move a weight between the host and the device, as offloading does.
    library.impl("_has_compatible_shallow_copy_type", lambda first, second: True, "PrivateUse1")
    return library


_library = _register()  # the kernels stay registered while this lives
plant(os.environ.get("OMNI_SIM_FAULTS"))  # for a script that uses the device with torch alone
