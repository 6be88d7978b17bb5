"""Between two bit-exact sides, finds the first op whose bits on the device are not the definition's."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch

from omni_parity.ops.backend import is_plain_host, on_host, plain_torch, unwatched
from omni_parity.ops.checks.collectives import check_collective
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.op_call import OpCall
from omni_parity.report.schema import Cause


class BitCheck:
    """Repeats every op on the host, by the plainest route, until one differs. It needs no tolerance."""

    def __init__(self, reference_context: Callable[[], AbstractContextManager[object]]) -> None:
        self.cause: Cause | None = None
        self._reference_context = reference_context

    def run(self, call: OpCall, place: Place) -> object:
        if self.cause or not call.computes:
            return call.run()
        with unwatched():
            host_call = None if call.involves_meta_device() else call.host_copy()
        result = call.run()
        if host_call is None:
            return result
        with self._reference_context():
            expected_outputs = host_call.outputs(host_call.run())
        for output, expected in zip(call.outputs(result), expected_outputs, strict=False):
            evidence = _describe_difference(on_host(output), on_host(expected))
            if evidence:
                self.cause = Cause(kind="kernel", module=place.module, op=call.name, step=place.step, evidence=evidence)
        return result

    def run_collective(self, call: OpCall, place: Place) -> object:
        """Run a collective, which only moves values in this mode. Every rank must call this."""
        result, fault = check_collective(call)
        if fault and not self.cause:
            self.cause = Cause(
                kind="kernel", module=place.module, op=call.name, step=place.step, evidence=fault.evidence
            )
        return result


def _describe_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not is_plain_host(actual) or actual.shape != expected.shape or actual.is_complex():
        return None
    with plain_torch():
        first, second = actual.double().numpy(), expected.double().numpy()
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    if not differs.any():
        return None
    return (
        f"it is the first op whose bits differ from the definition's, in {differs.sum()} of {differs.size} values; "
        f"the first is {first[differs][0]:.9g}, not {second[differs][0]:.9g}"
    )
