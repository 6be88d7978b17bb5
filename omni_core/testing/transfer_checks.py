"""Checks pinned memory and the side stream, on which the offloading of a large model depends."""

import torch
from torch import Tensor

from omni_core.platform import SideStream
from omni_core.testing.subject import CheckFailure, Subject

# A layer is 16 MiB, so that copying one takes a real device longer than it takes the host to queue the next op.
_LAYER_WIDTH = 2048
_NUM_LAYERS = 6


def check_pinned_memory(subject: Subject) -> str:
    """What `pin` gives is on the host, equals what it was given, and reaches the device unchanged."""
    pins = False
    for original in _assorted_tensors(subject):
        pinned = subject.platform.pin(original)
        if not pinned.is_cpu or not _is_same(pinned, original):
            raise CheckFailure(f"pinning changed a tensor of {original.dtype}", fix="`pin`")
        if not _is_same(pinned.to(subject.device, non_blocking=True).cpu(), original):
            raise CheckFailure(f"a pinned tensor of {original.dtype} changed on its way there and back", fix="`pin`")
        if pinned is not original:
            pins = True
    if not pins:
        return "`pin` gives the tensor itself, so copies come from pageable memory"
    return ""


def check_side_stream(subject: Subject) -> str:
    """Copies on the side stream are whole once they have been waited for, also while the device computes."""
    stream = subject.platform.side_stream(subject.index)
    if stream is None:
        return "the platform has none, so copies do not overlap computation"

    pageable = _assorted_tensors(subject)
    originals = pageable + [subject.platform.pin(tensor) for tensor in pageable]
    copies = stream.start_copy(originals)()
    if [copy.device for copy in copies] != [subject.device] * len(originals):
        raise CheckFailure(f"the copies are not all on {subject.device}", fix="`start_copy`")
    for copy, original in zip(copies, originals, strict=True):
        if not _is_same(copy.cpu(), original):
            raise CheckFailure(f"a copy of {original.dtype} differs from its source", fix="`start_copy`")

    _check_prefetching(subject, stream)
    return ""


def _check_prefetching(subject: Subject, stream: SideStream) -> None:
    """Copy each layer while the one before it computes, and drop it after use, so that its memory is used again."""
    values = range(1, _NUM_LAYERS + 1)
    layers = [subject.platform.pin(torch.full((_LAYER_WIDTH, _LAYER_WIDTH), float(value))) for value in values]
    averager = torch.full((_LAYER_WIDTH // 8, _LAYER_WIDTH), 1 / _LAYER_WIDTH, device=subject.device)

    extremes = []
    stream.start_copy(layers[-1:])  # nobody waits for this one, and it must not spoil the next user of its memory
    wait = stream.start_copy(layers[:1])
    for index in range(_NUM_LAYERS):
        [weight] = wait()
        wait = stream.start_copy(layers[index + 1 : index + 2])
        averages = averager @ weight
        extremes.append(torch.stack([averages.min(), averages.max()]))
        del weight

    # The host waits only now. Any earlier, it would hide a race.
    for value, (smallest, largest) in zip(values, torch.stack(extremes).tolist(), strict=True):
        if not smallest == largest == value:
            seen = f"a copy that should hold only {value} was read as {smallest:g} to {largest:g}"
            raise CheckFailure(
                seen, fix="make the device wait for a copy, and a copy wait for its memory's last reader"
            )


def _assorted_tensors(subject: Subject) -> list[Tensor]:
    values = subject.sample(33, 7) * 50
    tensors = [values.to(dtype) for dtype in (*subject.dtypes, torch.int64)]
    return [*tensors, values.t(), values[0, 0], values[:0]]


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)
