"""Checks ops as a model runs, by computing each again on the host from the same inputs."""

import torch

from omni_parity.ops.faults import are_equal, find_fault
from omni_parity.ops.findings import Fault, Finding, Layout, Place
from omni_parity.ops.hazards import Hazards
from omni_parity.ops.op_call import OpCall, plain_torch

_MAX_INPUT_ELEMENTS = 2**29  # a larger call is not copied to the host
_MAX_ERROR_RATIO = 1e6
# These return indices, and a correct kernel may choose any of several equal values.
_TIE_BREAKING_OPS = frozenset(
    ["sort", "argsort", "topk", "argmax", "argmin", "max", "min", "median", "mode", "kthvalue", "unique"]
)


class Auditor:
    """Checks the op calls that it is given, and collects what it finds.

    It replaces a wrong result with the host's. So each later op is judged by itself, and one run finds several faults.
    """

    def __init__(self, suspects: frozenset[str] = frozenset()) -> None:
        self.suspects = set(suspects)  # the ops that have been wrong, in this run or an earlier one
        self.findings: dict[str, Finding] = {}  # by the op's name
        self.hazards = Hazards()
        self.num_checked = 0  # calls
        self.skipped_ops: set[str] = set()  # the host could not repeat these

    def run_and_check(self, call: OpCall, place: Place) -> object:
        """Run an op on its device and return its result, corrected if it was wrong."""
        with plain_torch():
            inputs = call.inputs()
            host_call = None
            if _can_copy_to_host(inputs):
                host_call = call.host_copy()  # now, as the op may write into its inputs
        result = call.run()
        # `plain_torch` turns autocast off, so ask outside it.
        uses_autocast = bool(inputs) and not inputs[0].is_meta and torch.is_autocast_enabled(inputs[0].device.type)

        with plain_torch():
            outputs = call.outputs(result)
            if not outputs or outputs[0].is_meta:
                return result
            if host_call is None:
                self.skipped_ops.add(call.name)
                return result
            if uses_autocast and outputs[0].element_size() == 2:
                host_call = host_call.host_copy(lambda tensor: tensor.to(outputs[0].dtype))
            self._check(call, host_call, outputs, place)
        return result

    def _check(self, call: OpCall, host_call: OpCall, outputs: list[torch.Tensor], place: Place) -> None:
        expected_outputs = _repeat_on_host(host_call, outputs, call.is_in_place)
        if expected_outputs is None:
            self.skipped_ops.add(call.name)
            return
        self.num_checked += 1

        first_fault = _restore_overwritten_input(call, host_call)
        for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
            may_differ = call.name in _TIE_BREAKING_OPS and not output.is_floating_point()
            if may_differ or not output.numel():
                continue
            self.hazards.inspect(host_call, index, expected, place)
            fault = find_fault(host_call, index, output.detach().cpu(), expected, self.findings.get(host_call.name))
            if fault:
                first_fault = first_fault or fault
                output.detach().copy_(expected)
        if first_fault:
            self._add_fault(call, host_call, first_fault, place)

    def _add_fault(self, call: OpCall, host_call: OpCall, fault: Fault, place: Place) -> None:
        if call.name not in self.findings:
            saved_call = OpCall(call.op, host_call.args, host_call.kwargs)
            layouts = [Layout(str(tensor.device), tensor.stride()) for tensor in call.inputs()]
            self.findings[call.name] = Finding(call.name, fault, place, saved_call, layouts)
        finding = self.findings[call.name]
        finding.num_calls += 1
        ratio = min(fault.error / fault.limit, _MAX_ERROR_RATIO)
        finding.error_ratios[place] = max(finding.error_ratios.get(place, 0), ratio)
        self.suspects.add(call.name)


def _can_copy_to_host(inputs: list[torch.Tensor]) -> bool:
    if any(tensor.is_meta for tensor in inputs):
        return False
    return sum(tensor.numel() for tensor in inputs) <= _MAX_INPUT_ELEMENTS


def _repeat_on_host(host_call: OpCall, outputs: list[torch.Tensor], is_in_place: bool) -> list[torch.Tensor] | None:
    """The host's version of the outputs, or None if the host cannot make tensors like them."""
    if is_in_place:
        host_call = host_call.host_copy()  # the inputs are needed again
    try:
        expected = host_call.compute_outputs()
    except (RuntimeError, TypeError, NotImplementedError):  # such as a vendor's own op
        return None
    host_forms = [(tensor.shape, tensor.dtype) for tensor in expected if tensor.is_cpu]
    if host_forms != [(tensor.shape, tensor.dtype) for tensor in outputs]:
        return None
    return expected


def _restore_overwritten_input(call: OpCall, host_call: OpCall) -> Fault | None:
    """If the op changed an input that it should only read, put the values back and return that fault."""
    pairs = list(zip(call.inputs(), host_call.inputs(), strict=True))
    if call.is_in_place:
        pairs = pairs[1:]
    for tensor, original in pairs:
        if isinstance(tensor, torch.nn.Parameter) or tensor.dtype != original.dtype:
            continue
        if not are_equal(tensor.cpu(), original):
            tensor.detach().copy_(original)
            return Fault("kernel", "it overwrites one of its inputs")
    return None
