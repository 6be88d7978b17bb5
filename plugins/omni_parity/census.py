"""Runs a model on a device, and notes every op that it needs. An op that raises is computed on the host instead.

So one run lists all that is missing, and not only the first.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from omni_core import DeviceLostError, DeviceOutOfMemoryError, InvalidRequestError, Omni, Platform, Probe
from omni_core.sdk import describe
from omni_core.testing import OpUsage
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS
from omni_parity.ops.backend import HOST, Backend, unwatched
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.intercept import Watch
from omni_parity.ops.op_call import OpCall, dtype_name, is_op_name
from omni_parity.ops.patches import stored_patches_as_ops
from omni_parity.processes import ONE_INLINE_WORKER

_CHECKS_OF_EACH_CALL = 3  # so many calls of an op with the same shapes and dtypes are checked
_TEXT = "A lighthouse on a rocky coast, at dusk."


def take_census(model: str, request: dict[str, Any], settings: dict[str, Any]) -> list[OpUsage]:
    """The ops of one short request. `request` has the fields that the user gave."""
    probe = _CensusProbe()
    with Omni(model, probes=[probe], **{"max_num_seqs": 1, **settings, **ONE_INLINE_WORKER}) as omni:
        probe.forget_times()  # those of loading
        omni.generate([_short_request(omni, request)])
    return probe.usages()


def _short_request(omni: Omni, given: dict[str, Any]) -> dict[str, Any]:
    kind = omni.engine.kind.name
    if kind == EMBEDDING:
        return {"input": _TEXT, **given}
    if kind == CHAT:
        text = {} if "messages" in given else {"prompt": _TEXT}
        return {"max_tokens": 4, "seed": 0, **text, **given}
    if kind not in VISUAL_KINDS:
        return given
    request = {"num_inference_steps": 2, "seed": 0, **given}
    try:
        omni.engine.validate([{"prompt": _TEXT, **request}])
    except InvalidRequestError:  # the model takes no prompt
        return request
    return {"prompt": _TEXT, **request}


@dataclass
class _Tally:
    """What has been seen of one op."""

    calls: int = 0
    seconds_by_inputs: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    error: str | None = None  # of the first call that raised


class _CensusProbe(Probe):
    name = "census"

    def __init__(self) -> None:
        self._auditor = Auditor()
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._num_calls: Counter[tuple[str, str]] = Counter()  # by op and inputs
        self._patches = ExitStack()

    def use_platform(self, platform: Platform, index: int) -> None:
        self._platform = platform
        self._index = index
        self._backend = Backend(platform, index)

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self._patches.enter_context(stored_patches_as_ops(modules.values()))  # for as long as the model lasts

    @contextmanager
    def context(self) -> Iterator[None]:
        with self._backend.in_use(), Watch(self._on_op):
            yield

    def forget_times(self) -> None:
        for tally in self._tallies.values():
            tally.seconds_by_inputs.update(dict.fromkeys(tally.seconds_by_inputs, 0.0))

    def _on_op(self, call: OpCall) -> object:
        if not (call.computes or call.is_view) or not self._is_on_device(call):
            return call.run()
        inputs = _describe_inputs(call)
        tally = self._tallies[call.name]
        tally.calls += 1
        self._num_calls[call.name, inputs] += 1
        timed = _TimedCall(call.op, call.args, call.kwargs, self._synchronize)
        try:
            is_early = self._num_calls[call.name, inputs] <= _CHECKS_OF_EACH_CALL
            if call.computes and (is_early or call.name in self._auditor.suspects):
                return self._auditor.run_and_check(timed, Place(None, 0))
            return timed.run()
        except Exception as error:
            return self._run_in_place_of_device(timed, error, tally, inputs)
        finally:
            tally.seconds_by_inputs[inputs] += timed.seconds

    def _run_in_place_of_device(self, call: "_TimedCall", error: Exception, tally: _Tally, inputs: str) -> object:
        if isinstance(self._platform.translate_error(error), DeviceOutOfMemoryError | DeviceLostError):
            raise error
        started = time.perf_counter()
        try:
            result = call.deliver(call.host_copy())
        except Exception:
            raise error from None  # the host refuses the call too, so the device is not at fault
        call.seconds = time.perf_counter() - started
        tally.error = tally.error or f"on {inputs}, it raises {describe(error):.200}"
        return result

    def _is_on_device(self, call: OpCall) -> bool:
        if call.involves_meta_device():
            return False
        with unwatched():
            return self._platform.is_host or torch.device(call.result_device()) != HOST

    def _synchronize(self) -> None:
        with unwatched():
            self._platform.synchronize(self._index)

    def usages(self) -> list[OpUsage]:
        return [self._usage(name, tally) for name, tally in self._tallies.items()]

    def _usage(self, name: str, tally: _Tally) -> OpUsage:
        seconds = tally.seconds_by_inputs
        usage = OpUsage(
            op=name,
            status="right" if name in self._auditor.checked_ops else "unchecked",
            calls=tally.calls,
            seconds=sum(seconds.values()),
            inputs=sorted(seconds, key=seconds.__getitem__, reverse=True),
            can_run_on_host=is_op_name(name) or name in self._backend.references,
        )
        finding = self._auditor.findings.get(name)
        if tally.error:
            return replace(usage, status="missing", detail=tally.error)
        if finding:
            where = f"on {_describe_inputs(finding.call)}, " if finding.call else ""
            return replace(usage, status="wrong", detail=where + finding.fault.evidence)
        return usage


@dataclass
class _TimedCall(OpCall):
    """A call that notes how long its device took. Waiting for the device also brings its errors to this call."""

    synchronize: Callable[[], None]
    seconds: float = 0.0

    def run(self) -> object:
        self.synchronize()
        started = time.perf_counter()
        result = super().run()
        self.synchronize()
        self.seconds = time.perf_counter() - started
        return result


def _describe_inputs(call: OpCall) -> str:
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in call.inputs()) or "no tensors"
