"""Checks ops as a model runs. The device runs each at its full size, and the host repeats it, or a sample of it."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

from omni_core.sdk import autocast_dtype
from omni_parity.ops.backend import is_plain_host, on_host, overwrite, plain_torch, unwatched
from omni_parity.ops.checks.allowance import HostAllowance
from omni_parity.ops.checks.collectives import check_collective
from omni_parity.ops.checks.faults import are_equal, find_fault
from omni_parity.ops.checks.findings import Fault, Finding, Layout, Place
from omni_parity.ops.checks.hazards import Hazards
from omni_parity.ops.checks.sample_rules import CASTS, sample_of
from omni_parity.ops.checks.sampling import Picker, Sample, take
from omni_parity.ops.checks.transfers import find_transfer_fault
from omni_parity.ops.jitter import HALF_DTYPES
from omni_parity.ops.op_call import OpCall, tensors_in, with_replacements

# These count the elements of a call's inputs.
_SMALL_CALL = 2**17  # it is checked whole
_LARGEST_WITHOUT_RULE = 2**27  # a larger call that cannot be sampled is skipped
_LARGEST_COPY = 2**31  # a larger faulty call is not copied to the host, and gets no reproducer
_CALLS_WITHOUT_RULE = 3  # so many calls of one op and size are checked whole, if they are not small
_CALLS_TO_WATCH_INPUTS = 2  # so many sampled calls of one op and size are checked for writes into their inputs
_MAX_ERROR_RATIO = 1e6
_OVERWRITES = Fault("kernel", "it overwrites one of its inputs")
# These return indices, and a correct kernel may choose any of several equal values.
_TIE_BREAKING_OPS = frozenset(
    ["sort", "argsort", "topk", "argmax", "argmin", "max", "min", "median", "mode", "kthvalue", "unique"]
)


@dataclass
class _Check:
    """The check of one call, as it proceeds."""

    call: OpCall
    place: Place
    picker: Picker
    sample: Sample  # taken before the op runs, as it may write into its inputs
    whole: OpCall | None  # the whole call on the host, if it has been copied there
    autocast: torch.dtype | None
    whole_result: list[torch.Tensor] | None = None  # of that call, once it has been computed


class Auditor:
    """Checks the op calls that it is given, and collects what it finds.

    It replaces a wrong result with the host's. So later modules stay comparable, and one run finds several faults.
    """

    def __init__(self, suspects: frozenset[str] = frozenset(), allowance: HostAllowance | None = None) -> None:
        self.suspects = set(suspects)  # the ops that have been wrong, in this run or an earlier one
        self.allowance = allowance or HostAllowance()
        self.findings: dict[str, Finding] = {}  # by the op's name
        self.hazards = Hazards()
        self.num_checked = 0  # calls
        self.num_sampled = 0  # of those, the calls of which only a part was checked
        self.checked_ops: set[str] = set()
        self.skipped_ops: set[str] = set()  # the host could not repeat these
        self.uncorrected_ops: set[str] = set()  # a wrong result of these went on into the model
        self._num_calls: Counter[object] = Counter()

    def run_and_check(self, call: OpCall, place: Place, effort: int = 1) -> object:
        """Run an op on its device and return its result, corrected if it was wrong. `effort` multiplies the sample."""
        is_cast = call.name in CASTS
        if is_cast:  # most casts have nothing to do, and none writes into its input
            result = call.run()
            if result is call.args[0]:
                return result
        inputs = call.inputs()
        autocast = autocast_dtype(inputs[0].device.type if inputs else "cpu")  # `unwatched` turns it off
        with unwatched():
            check = self._prepare(call, place, effort, autocast)
        if not is_cast:
            result = call.run()
        if check is None:
            return result
        with unwatched():
            return self._finish(check, result)

    def run_transfer(self, call: OpCall, place: Place) -> object:
        """Run a transfer to the host, and check what it delivers."""
        result = call.run()
        with unwatched():
            if not call.involves_meta_device():
                self._check_transfer(call.name, call.args[0], result, place)
        return result

    def run_collective(self, call: OpCall, place: Place) -> object:
        """Run a collective and return its result, corrected if it was wrong. Every rank must call this."""
        result, fault = check_collective(call)
        self.checked_ops.add(call.name)
        self.num_checked += 1
        if fault:
            _count(self.findings.setdefault(call.name, Finding(call.name, fault, place)), fault, place)
        return result

    def run_corrected(self, call: OpCall) -> object:
        """Run an op unchecked: on the host if it is a suspect and there is time, and otherwise on its device."""
        if call.name not in self.suspects or not self.allowance.admits(call):
            return call.run()
        with self.allowance.spending():
            return call.run_on_host()

    # Before the op runs

    def _prepare(self, call: OpCall, place: Place, effort: int, autocast: torch.dtype | None) -> _Check | None:
        if call.involves_meta_device():
            return None
        self._num_calls[call.name] += 1
        picker = Picker(turn=self._num_calls[call.name] - 1, effort=effort)
        size = _size_of(call)
        is_small = size <= _SMALL_CALL * effort
        whole = None
        if is_small or (call.name in self.suspects and self.allowance.admits(call)):
            whole = call.host_copy()
        elif call.name in self.suspects:
            self.uncorrected_ops.add(call.name)

        sample = None if is_small else sample_of(whole or call, picker)
        if sample is None and whole is None:
            self._num_calls[call.name, size] += 1
            if size > _LARGEST_WITHOUT_RULE:
                self.skipped_ops.add(call.name)
            elif self._num_calls[call.name, size] <= _CALLS_WITHOUT_RULE * effort:
                whole = call.host_copy()
        if sample is None and whole is not None:
            sample = Sample(whole, {})
        if sample is None:
            return None
        if not all(map(is_plain_host, sample.call.inputs())):  # such as a quantised weight
            self.skipped_ops.add(call.name)
            return None
        return _Check(call, place, picker, sample, whole, autocast)

    # After it has run

    def _finish(self, check: _Check, result: object) -> object:
        call = check.call
        outputs = call.outputs(result)
        if not outputs:
            return result
        overwritten = self._watches_inputs(check) and _has_overwritten_input(check)
        fault = _OVERWRITES if overwritten else self._judge(check, outputs)
        can_copy = check.whole is None and not (call.is_in_place or overwritten) and _size_of(call) <= _LARGEST_COPY
        if can_copy and fault:  # the device may have been wrong only in taking the sample
            fault = self._judge_again(check, on_host(outputs[0]), focus_on=None)
        elif can_copy and self._may_have_overflowed(check, outputs[0]):
            output = on_host(outputs[0])
            fault = self._judge_again(check, output, focus_on=output)
        elif not fault and self._corrects_unseen_parts(check) and not call.is_in_place:
            output = on_host(outputs[0])
            [expected] = self._whole_result(check)
            with plain_torch():
                difference = output.double() - expected
            fault = self._judge_again(check, output, focus_on=difference)

        if fault and call.name not in self.findings and not overwritten and self._blames_transfer(check, outputs):
            return result
        if fault:
            self._add_fault(check, fault)
        if fault or self._corrects_unseen_parts(check):
            return self._correct(check, result, overwritten)
        return result

    def _watches_inputs(self, check: _Check) -> bool:
        """Whether to see if the call has changed its inputs. For a large call, that means sampling them again."""
        if check.whole is not None or check.picker.effort > 1:
            return True
        key = ("inputs", check.call.name, _size_of(check.call))
        self._num_calls[key] += 1
        return self._num_calls[key] <= _CALLS_TO_WATCH_INPUTS

    def _judge(self, check: _Check, outputs: list[torch.Tensor]) -> Fault | None:
        """Compare the outputs with the sample's, and return the first fault."""
        name = check.call.name
        host_call = check.sample.call
        if check.autocast and outputs[0].dtype == check.autocast:
            host_call = host_call.with_floats(lambda tensor: tensor.to(outputs[0].dtype))
        expected_outputs = _repeat_on_host(host_call)
        actual_outputs = [take(output, check.sample.picks) for output in outputs]
        pairs = list(zip(actual_outputs, expected_outputs, strict=False))
        if not pairs or not _are_alike(*pairs[0]):
            self.skipped_ops.add(name)
            return None
        self.checked_ops.add(name)
        self.num_checked += 1
        self.num_sampled += bool(check.sample.picks)

        with plain_torch():
            for index, (actual, expected) in enumerate(pairs):
                may_differ = name in _TIE_BREAKING_OPS and not actual.is_floating_point()
                if may_differ or not actual.numel() or not _are_alike(actual, expected):
                    continue
                self.hazards.inspect(host_call, index, expected, check.place)
                fault = find_fault(host_call, index, actual, expected, self.findings.get(name))
                if fault:
                    return fault
        return None

    def _may_have_overflowed(self, check: _Check, output: torch.Tensor) -> bool:
        """Whether a sampled op made infinity from finite inputs. Few elements overflow, so a sample would miss them."""
        if output.dtype not in HALF_DTYPES or check.place in self.hazards.overflows or _is_finite(output):
            return False
        return all(_is_finite(tensor) for tensor in check.call.inputs() if tensor.is_floating_point())

    def _judge_again(self, check: _Check, output: torch.Tensor, focus_on: torch.Tensor | None) -> Fault | None:
        """Judge a sample that is taken on the host. It includes the place of the largest element of `focus_on`."""
        check.whole = check.whole or check.call.host_copy()
        if focus_on is not None:
            with plain_torch():
                peak = int(focus_on.abs().argmax())
            check.picker = replace(check.picker, focus=tuple(map(int, np.unravel_index(peak, output.shape))))
        check.sample = sample_of(check.whole, check.picker) or check.sample
        self.num_checked -= 1
        self.num_sampled -= bool(check.sample.picks)
        return self._judge(check, [output])

    def _blames_transfer(self, check: _Check, outputs: list[torch.Tensor]) -> bool:
        """Whether an op only seems wrong, because its tensors changed on their way to the host."""
        tensors = [tensor for tensor in outputs + check.call.inputs() if tensor.numel() <= _LARGEST_WITHOUT_RULE]
        return any(self._check_transfer("cpu", tensor, on_host(tensor), check.place) for tensor in tensors)

    def _check_transfer(self, name: str, tensor: torch.Tensor, delivered: object, place: Place) -> bool:
        fault = find_transfer_fault(tensor, delivered)
        if fault:
            self.uncorrected_ops.add(name)
            _count(self.findings.setdefault(name, Finding(name, fault, place, is_transfer=True)), fault, place)
        return fault is not None

    def _add_fault(self, check: _Check, fault: Fault) -> None:
        call = check.call
        finding = self.findings.setdefault(call.name, Finding(call.name, fault, check.place))
        if finding.call is None and check.whole is not None:
            finding.call = OpCall(call.op, check.whole.args, check.whole.kwargs)
            finding.sample = check.sample
            finding.layouts = [Layout(str(tensor.device), tensor.stride()) for tensor in call.inputs()]
        _count(finding, fault, check.place)
        self.suspects.add(call.name)

    def _correct(self, check: _Check, result: object, overwritten: bool) -> object:
        """The host's result in the place of the device's, if the host has the inputs and the time."""
        call = check.call
        if check.whole is None or not self.allowance.admits(call):
            self.uncorrected_ops.add(call.name)
            return result
        if overwritten:
            for tensor, original in zip(call.inputs(), check.whole.inputs(), strict=True):
                overwrite(tensor, original)
        if call.is_in_place:
            return call.deliver(check.whole.host_copy())
        outputs = tensors_in(result)
        pairs = zip(outputs, self._whole_result(check), strict=False)
        corrected = [overwrite(output, values) if output.shape == values.shape else output for output, values in pairs]
        return with_replacements(result, outputs, corrected)

    def _corrects_unseen_parts(self, check: _Check) -> bool:
        """Whether the call is a suspect's, and can be corrected. It may be wrong outside its sample."""
        return check.call.name in self.suspects and bool(check.sample.picks) and check.whole is not None

    def _whole_result(self, check: _Check) -> list[torch.Tensor]:
        if check.whole_result is None:
            assert check.whole is not None
            with self.allowance.spending():
                check.whole_result = tensors_in(check.whole.run_stably())
        return check.whole_result


def _count(finding: Finding, fault: Fault, place: Place) -> None:
    finding.num_calls += 1
    ratio = min(fault.error / fault.limit, _MAX_ERROR_RATIO)
    finding.error_ratios[place] = max(finding.error_ratios.get(place, 0), ratio)


def _size_of(call: OpCall) -> int:
    return sum(tensor.numel() for tensor in call.inputs())


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(tensor.abs().max().isfinite())


def _are_alike(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return expected.is_cpu and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def _repeat_on_host(host_call: OpCall) -> list[torch.Tensor]:
    """The host's version of the outputs. There are none if it has no kernel, as for a vendor's own op."""
    if host_call.is_in_place:
        host_call = host_call.host_copy()  # the inputs are needed again
    try:
        return host_call.outputs(host_call.run_stably())
    except (RuntimeError, TypeError, NotImplementedError):
        return []


def _has_overwritten_input(check: _Check) -> bool:
    """Whether the op changed an input that it should only read, as far as the sample shows."""
    call = check.call
    if check.whole is not None:
        now = [None if isinstance(tensor, torch.nn.Parameter) else on_host(tensor) for tensor in call.inputs()]
    else:
        again = sample_of(call, check.picker)
        now = list(again.call.inputs()) if again else []
    pairs = list(zip(now, (check.whole or check.sample.call).inputs(), strict=False))[int(call.is_in_place) :]
    with plain_torch():
        return any(tensor is not None and not are_equal(tensor, before) for tensor, before in pairs)
