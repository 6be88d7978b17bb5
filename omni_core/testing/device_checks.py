"""Checks that tensors land on the right device and come back unchanged, and what the platform says of its devices."""

import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from omni_core.errors import describe
from omni_core.testing.subject import CheckFailure, Subject

_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.transpose(0, 2),
    "sliced": lambda tensor: tensor[1:, ::2, 3],
    "expanded": lambda tensor: tensor[:1].expand(4, -1, -1),
    "scalar": lambda tensor: tensor[2, 3, 4],
    "empty": lambda tensor: tensor[:0],
}
_WAYS_TO_READ: dict[str, Callable[[Tensor], object]] = {
    "`x.tolist()`": lambda matrix: matrix.tolist(),
    "`x[i, j].item()`": lambda matrix: [[matrix[i, j].item() for j in range(5)] for i in range(3)],
    "`x.cpu().numpy()`": lambda matrix: matrix.cpu().numpy().tolist(),
    "`row.cpu().numpy()`, for each row of x,": lambda matrix: [row.cpu().numpy().tolist() for row in matrix],
    "`torch.stack(list(x)).cpu().numpy()`": lambda matrix: torch.stack(list(matrix)).cpu().numpy().tolist(),
    "`x.clone().cpu().numpy()`": lambda matrix: matrix.clone().cpu().numpy().tolist(),
}


def check_devices(subject: Subject) -> str:
    """Each index is a device of its own, and a new thread can compute on the chosen one, as a worker does."""
    platform = subject.platform
    names = platform.discover()
    if not all(isinstance(name, str) for name in names):
        raise CheckFailure(f"discover gave {names!r}", fix="return a list of names")
    devices = [platform.device(index) for index in range(len(names))]
    if len(set(devices)) != len(names):
        raise CheckFailure(f"{len(names)} devices map to {devices}", fix="use the index in `device`")

    with ThreadPoolExecutor(1) as thread:
        doubled = thread.submit(_double_ones, subject).result()
    if doubled.device != subject.device:
        raise CheckFailure(f"a tensor for {subject.device} is on {doubled.device}", fix="`device`")
    if doubled.tolist() != [2, 2, 2]:
        raise CheckFailure(f"1 * 2 gave {doubled.tolist()} on a new thread", fix="`set_device`")
    return ", ".join(names)


def _double_ones(subject: Subject) -> Tensor:
    subject.platform.set_device(subject.index)
    with subject.platform.context():
        doubled = torch.ones(3, device=subject.device) * 2
        subject.platform.synchronize(subject.index)
    return doubled


def check_pickling(subject: Subject) -> None:
    """The platform and the settings can be sent to a worker in another process."""
    try:
        pickle.loads(pickle.dumps((subject.platform, subject.settings)))
    except Exception as error:
        fix = "a platform is sent to its workers, so keep handles and locks out of it"
        raise CheckFailure(describe(error), fix) from error


def check_memory(subject: Subject) -> str:
    """The memory figures are in the right order, and large enough to be in bytes."""
    free, total = subject.platform.memory(subject.index)
    if not 0 <= free <= total or total < 2**20:
        seen = f"{free} of {total} bytes are said to be free"
        raise CheckFailure(seen, fix="return Memory(free, total) in bytes from `memory`")
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def check_transfers(subject: Subject) -> None:
    """Tensors of each dtype and layout go to the device and back, and between two devices, bit for bit."""
    values = subject.sample(7, 33, 5) * 50
    for dtype in (*subject.dtypes, torch.int32, torch.uint8, torch.bool):
        _check_round_trips(values.abs().to(dtype), subject.device)
    _check_round_trips(values.long() * (2**40 + 1), subject.device)  # integers that do not fit in 32 bits

    count = len(subject.platform.discover())
    if count > 1:
        other_device = subject.platform.device((subject.index + 1) % count)
        moved = values.to(subject.device).to(other_device)
        if not torch.equal(moved.cpu(), values):
            raise CheckFailure("a tensor changed between two devices", fix="the copy kernels")


def _check_round_trips(original: Tensor, device: torch.device) -> None:
    for layout, view in _VIEWS.items():
        expected = view(original)
        viewed_on_host = expected.to(device).cpu()
        viewed_on_device = view(original.to(device)).cpu()
        for returned in (viewed_on_host, viewed_on_device):
            if returned.dtype != original.dtype or not torch.equal(returned, expected):
                seen = f"a {layout} {original.dtype} tensor changed on its way there and back"
                raise CheckFailure(seen, fix="the copy kernels")


def check_reading_values(subject: Subject) -> None:
    """Each way in which a runner reads a result gives its values, also for the rows of a tensor that was computed."""
    values = subject.sample(3, 5)
    expected = (values * 2).tolist()
    for way, read in _WAYS_TO_READ.items():
        if read(values.to(subject.device) * 2) != expected:
            raise CheckFailure(f"{way} gives other values than the tensor holds", fix="the copies to the host")


def check_dtypes(subject: Subject) -> str:
    """Each dtype that the platform lists is kept through arithmetic, and a cast to it rounds as on the host."""
    names = subject.platform.dtypes(subject.index)
    if "float32" not in names:
        raise CheckFailure(f"dtypes gave {names}", fix="include float32, in which noise is drawn")
    values = subject.sample(4099)
    fix = "round to the nearest, or leave the dtype out of `dtypes`"
    for dtype in subject.dtypes:
        cast = values.to(subject.device).to(dtype)
        if cast.dtype != dtype or (cast + cast).dtype != dtype:
            raise CheckFailure(f"a cast to {dtype} gives {cast.dtype}", fix)
        if not torch.equal(cast.cpu(), values.to(dtype)):
            raise CheckFailure(f"a cast to {dtype} does not round as it does on the host", fix)
    return ", ".join(names)
