"""Checks what a transfer to the host delivers, against other ways of reading the same tensor."""

import numpy as np
import torch

from omni_parity.ops.backend import HOST, is_packed, is_plain_host, on_host, plain_torch, through_fresh_copy
from omni_parity.ops.checks.faults import are_equal
from omni_parity.ops.checks.findings import Fault
from omni_parity.ops.op_call import OpCall
from omni_parity.ops.sketch import is_sketched_on_device, sketch, sketch_distance

_TRANSFERS = frozenset(["cpu", "numpy", "__array__", "tolist", "item"])
_SKETCH_TOLERANCE = 1e-4  # two devices sum a sketch in different orders


def is_transfer(call: OpCall) -> bool:
    """Whether the call may read a device's tensor into the host's memory, with no change of its values."""
    names_host = call.name == "to" and call.args[1:] == (HOST,) and not call.kwargs
    return names_host or call.name in _TRANSFERS


def find_transfer_fault(tensor: torch.Tensor, delivered: object) -> Fault | None:
    """The fault in a tensor, array, list or number that should hold the values of `tensor`, or None if it does."""
    if is_plain_host(tensor) or is_packed(tensor) or not tensor.numel():
        return None
    if isinstance(delivered, torch.Tensor):
        values = delivered if is_plain_host(delivered) else on_host(delivered)
    else:
        shape, dtype = tensor.shape, tensor.dtype
        with plain_torch():
            values = torch.from_numpy(np.array(delivered)).to(dtype)
            if not isinstance(delivered, np.ndarray | list):  # `item` takes a tensor of any shape
                values = values.reshape(shape)

    for second_reading in (on_host(tensor), through_fresh_copy(tensor)):
        with plain_torch():
            if values.shape != second_reading.shape:
                return Fault("kernel", f"the transfer to the host gives the shape {list(values.shape)}")
            if not are_equal(values, second_reading):
                count = f"{int((values != second_reading).sum())} of {values.numel()} values"
                return Fault("kernel", f"the transfer to the host delivers {count} that the tensor does not hold")

    # Every way of reading may be wrong alike. The device's own sums do not depend on any.
    if tensor.is_floating_point() and is_sketched_on_device(tensor):
        sketches = sketch([tensor]), sketch([values])
        if np.isfinite(sketches[0]).all() and sketch_distance(*sketches) > _SKETCH_TOLERANCE:
            return Fault("kernel", f"the transfer to the host changes the values by {sketch_distance(*sketches):.1e}")
    return None
