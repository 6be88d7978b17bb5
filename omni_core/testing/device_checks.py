"""Checks of devices, transfers, memory and errors."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core.errors import DeviceLostError, DeviceOutOfMemoryError
from omni_core.sdk.error_text import describe
from omni_core.testing.subject import Subject, require, sample

# No machine has this much, and it is beyond the address space of a process, so it is refused at once and
# takes nothing from the device's other users. It is never written to.
_IMPOSSIBLE_BYTES = 2**48


def devices(subject: Subject) -> str:
    platform, names = subject.platform, subject.platform.discover()
    require(all(isinstance(name, str) for name in names), f"discover gave {names!r}", "return a list of names")
    placed = [platform.device(index) for index in range(len(names))]
    require(len(set(placed)) == len(names), f"{len(names)} devices map to {placed}", "use the index in `device`")

    def compute_on(index: int) -> torch.Tensor:
        platform.set_device(index)
        doubled = torch.ones(3, device=placed[index]) * 2
        platform.synchronize(index)
        return doubled

    with ThreadPoolExecutor(1) as thread:  # as a worker does
        doubled = thread.submit(compute_on, subject.index).result()
    require(doubled.device == subject.device, f"a tensor for {subject.device} is on {doubled.device}", "`device`")
    require(doubled.tolist() == [2, 2, 2], f"1 * 2 gave {doubled.tolist()} on a new thread", "`set_device`")
    return ", ".join(names)


def pickling(subject: Subject) -> None:
    try:
        pickle.loads(pickle.dumps((subject.platform, subject.settings)))
    except Exception as error:
        require(False, describe(error), "a platform is sent to its workers, so keep handles and locks out of it")


def memory(subject: Subject) -> str:
    free, total = subject.platform.memory(subject.index)
    seen = f"{free} of {total} bytes are said to be free"
    require(0 <= free <= total and total >= 2**20, seen, "return Memory(free, total) in bytes from `memory`")
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def transfers(subject: Subject) -> None:
    values = sample(7, 33, 5) * 50
    views = {
        "contiguous": lambda tensor: tensor,
        "transposed": lambda tensor: tensor.transpose(0, 2),
        "sliced": lambda tensor: tensor[1:, ::2, 3],
        "expanded": lambda tensor: tensor[:1].expand(4, -1, -1),
        "scalar": lambda tensor: tensor[2, 3, 4],
        "empty": lambda tensor: tensor[:0],
    }
    for dtype in (*subject.dtypes, torch.int64, torch.int32, torch.uint8, torch.bool):
        host = values.abs().to(dtype) if dtype != torch.int64 else values.long() * (2**40 + 1)
        for kind, view in views.items():
            for back in (view(host).to(subject.device).cpu(), view(host.to(subject.device)).cpu()):
                intact = back.dtype == dtype and torch.equal(back, view(host))
                require(intact, f"a {kind} {dtype} tensor changed on its way there and back", "the copy kernels")
    if (count := len(subject.platform.discover())) > 1:
        across = values.to(subject.device).to(subject.platform.device((subject.index + 1) % count))
        require(torch.equal(across.cpu(), values), "a tensor changed between two devices", "the copy kernels")


def dtypes(subject: Subject) -> str:
    names = subject.platform.dtypes(subject.index)
    require("float32" in names, f"dtypes gave {names}", "include float32, in which noise is drawn")
    values, fix = sample(4099), "round to the nearest, or leave the dtype out of `dtypes`"
    for dtype in subject.dtypes:
        cast = values.to(subject.device).to(dtype)
        require(cast.dtype == (cast + cast).dtype == dtype, f"a cast to {dtype} gives {cast.dtype}", fix)
        require(torch.equal(cast.cpu(), values.to(dtype)), f"a cast to {dtype} rounds otherwise than the host", fix)
    return ", ".join(names)


def out_of_memory(subject: Subject) -> None:
    platform = subject.platform
    try:
        torch.empty(_IMPOSSIBLE_BYTES, dtype=torch.uint8, device=subject.device)
    except Exception as error:
        translated, text = platform.translate_error(error), describe(error)
    else:
        return require(False, "an allocation of 256 TiB was granted", "make the allocator refuse what it lacks")
    seen = f"translate_error gave {type(translated).__name__} for {text[:200]!r}"
    require(isinstance(translated, DeviceOutOfMemoryError), seen, "return DeviceOutOfMemoryError for that text")
    assert isinstance(translated, DeviceOutOfMemoryError)
    asked = translated.requested_bytes
    seen = f"requested_bytes is {asked}, and {_IMPOSSIBLE_BYTES} were asked for"
    require(asked is None or abs(asked / _IMPOSSIBLE_BYTES - 1) < 0.01, seen, "give sizes in bytes, or leave them None")
    gc.collect()
    try:
        platform.empty_cache()
        platform.check_health(subject.index)
        total = torch.ones(1024, device=subject.device).sum().item()
    except Exception as error:
        total = describe(error)  # type: ignore[assignment]
    fix = "recover in `empty_cache`, or translate the error to DeviceLostError"
    require(total == 1024, f"after running out of memory, a sum of 1024 ones gives {total}", fix)


def other_errors(subject: Subject) -> None:
    translate = subject.platform.translate_error
    harmless: list[BaseException] = [ValueError("a bad memory_format"), RuntimeError("the device is fine")]
    try:
        ones = torch.ones(2, 3, device=subject.device)
        (ones @ ones).cpu()
    except Exception as error:
        harmless.append(error)
    for each in harmless:
        seen = f"{describe(each)!r} became {type(translate(each)).__name__}"
        require(translate(each) is None, seen, "match only the vendor's own texts in `translate_error`")
    known = isinstance(translate(MemoryError()), DeviceOutOfMemoryError)
    require(known, "the host's MemoryError is not translated", "end `translate_error` with a call of super()")


class _DroppedWork(TorchDispatchMode):
    """A dead queue: ops return at once, and their results are never written."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        return torch.zeros_like(result) if isinstance(result, torch.Tensor) else result


def health_probe(subject: Subject) -> None:
    subject.platform.check_health(subject.index)
    try:
        with _DroppedWork():
            subject.platform.check_health(subject.index)
    except DeviceLostError:
        return
    require(False, "check_health passes while every op gives zeros", "compute a value, and compare it on the host")
