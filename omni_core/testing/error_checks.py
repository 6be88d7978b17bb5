"""Checks that a platform recognises a full device and a dead one, and leaves other errors alone."""

import gc
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core.errors import DeviceLostError, DeviceOutOfMemoryError, describe
from omni_core.testing.subject import CheckFailure, Subject

# No machine has this much, and it is beyond the address space of a process. So it is refused at once, and takes
# nothing from the device's other users. It is never written to.
_IMPOSSIBLE_BYTES = 2**48


def check_out_of_memory(subject: Subject) -> None:
    """An allocation that is too large becomes a `DeviceOutOfMemoryError`, and the device works afterwards."""
    error = _run_out_of_memory(subject)
    asked = error.requested_bytes
    if asked is not None and abs(asked / _IMPOSSIBLE_BYTES - 1) >= 0.01:  # vendors print rounded sizes
        seen = f"requested_bytes is {asked}, and {_IMPOSSIBLE_BYTES} were asked for"
        raise CheckFailure(seen, fix="give sizes in bytes, or leave them None")
    _check_recovery(subject)


def _run_out_of_memory(subject: Subject) -> DeviceOutOfMemoryError:
    """Provoke the device's error, and return the platform's translation of it."""
    try:
        torch.empty(_IMPOSSIBLE_BYTES, dtype=torch.uint8, device=subject.device)
    except Exception as error:
        translated = subject.platform.translate_error(error)
        if isinstance(translated, DeviceOutOfMemoryError):
            return translated
        seen = f"translate_error gave {type(translated).__name__} for {describe(error)[:200]!r}"
        raise CheckFailure(seen, fix="return DeviceOutOfMemoryError for that text") from error
    raise CheckFailure("an allocation of 256 TiB was granted", fix="make the allocator refuse what it lacks")


def _check_recovery(subject: Subject) -> None:
    """Do what a worker does after running out of memory, and then compute."""
    fix = "recover in `empty_cache`, or translate the error to DeviceLostError"
    gc.collect()
    try:
        subject.platform.empty_cache()
        subject.platform.check_health(subject.index)
        total = torch.ones(1024, device=subject.device).sum().item()
    except Exception as error:
        raise CheckFailure(f"after running out of memory, the device raises {describe(error)}", fix) from error
    if total != 1024:
        raise CheckFailure(f"after running out of memory, a sum of 1024 ones gives {total}", fix)


def check_other_errors(subject: Subject) -> None:
    """Ordinary errors are not translated, even if they mention memory or the device. A lack of host memory is."""
    ordinary_errors: list[Exception] = [ValueError("a bad memory_format"), RuntimeError("the device is fine")]
    try:
        ones = torch.ones(2, 3, device=subject.device)
        (ones @ ones).cpu()  # the shapes do not match
    except Exception as shape_error:
        ordinary_errors.append(shape_error)

    for error in ordinary_errors:
        translated = subject.platform.translate_error(error)
        if translated is not None:
            seen = f"{describe(error)!r} became {type(translated).__name__}"
            raise CheckFailure(seen, fix="match only the vendor's own texts in `translate_error`")
    if not isinstance(subject.platform.translate_error(MemoryError()), DeviceOutOfMemoryError):
        seen = "the host's MemoryError is not translated"
        raise CheckFailure(seen, fix="end `translate_error` with a call of super()")


def check_health_probe(subject: Subject) -> None:
    """`check_health` passes on a sound device, and notices one that drops its work without an error."""
    subject.platform.check_health(subject.index)
    try:
        with _DroppedWork():
            subject.platform.check_health(subject.index)
    except DeviceLostError:
        return
    seen = "check_health passes while every op gives zeros"
    raise CheckFailure(seen, fix="compute a value, and compare it on the host")


class _DroppedWork(TorchDispatchMode):
    """Imitates a device whose queue has stopped: every op returns, and its result is never written."""

    def __torch_dispatch__(
        self,
        op: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            return torch.zeros_like(result)
        return result
