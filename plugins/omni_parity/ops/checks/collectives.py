"""Checks the collectives between ranks. The ranks send each other their inputs another way, and compute on the host.

No rank can repeat a collective by itself. So unlike other ops, each is checked whole, in every pass, on every rank.
"""

import torch

from omni_core.sdk import COLLECTIVES, current_ranks
from omni_parity.ops.backend import on_host, plain_torch, to_device, to_host, unwatched
from omni_parity.ops.checks.faults import are_equal
from omni_parity.ops.checks.findings import Fault
from omni_parity.ops.op_call import OpCall


def is_collective(call: OpCall) -> bool:
    return any(call.op is op for op in COLLECTIVES)


def run_collective_on_host(call: OpCall) -> torch.Tensor:
    """Compute a collective without the device's backend, and put the result on the device."""
    with unwatched():
        return to_device(_expected(call, _inputs_of_ranks(call)), call.args[0].device)


def check_collective(call: OpCall) -> tuple[object, Fault | None]:
    """Run a collective. Return its result, corrected if it was wrong, and the fault."""
    inputs = _inputs_of_ranks(call)
    result = call.run()
    assert isinstance(result, torch.Tensor)
    with unwatched():
        expected = _expected(call, inputs)
        fault = _find_fault(call.name, inputs, on_host(result), expected)
        return (to_device(expected, result.device) if fault else result), fault


def _inputs_of_ranks(call: OpCall) -> torch.Tensor:
    with unwatched():
        own = to_host(call.args[0])
    with plain_torch():
        return torch.stack(current_ranks().exchange(f"the inputs of {call.name}", own.contiguous().clone()))


def _expected(call: OpCall, inputs: torch.Tensor) -> torch.Tensor:
    with plain_torch():
        return inputs.double().sum(0).to(inputs.dtype) if call.name == "all_reduce" else inputs


def _find_fault(name: str, inputs: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> Fault | None:
    with plain_torch():
        if are_equal(actual, expected):
            return None
        if name == "all_gather":
            rank = next(rank for rank in range(len(inputs)) if not are_equal(actual[rank], expected[rank]))
            return Fault("kernel", f"it changes the values that come from rank {rank}")
        limit = len(inputs) * torch.finfo(inputs.dtype).eps  # a sum in any order stays within this
        sizes = inputs.double().abs().sum(0).clamp(min=torch.finfo(inputs.dtype).tiny)
        errors = ((actual.double() - expected.double()).abs() / sizes).nan_to_num(1.0)
        error = float(errors.masked_fill(~expected.isfinite(), 0).max())
    if error <= limit:
        return None
    evidence = f"its sum is off by {error:.1e} of its terms, where rounding allows {limit:.1e}"
    return Fault("precision" if error < 2**-6 else "kernel", evidence, error, limit, is_largest_error=True)
