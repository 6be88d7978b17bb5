"""Checks ops on their live inputs: against the host in higher precision, and by the error of a correct kernel."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from omni_parity.capture.sketch import signs
from omni_parity.ops.diagnosis import diagnose, errors, higher, truncates
from omni_parity.ops.op_call import Call, plain_torch, tensors_in

_MOST_ELEMENTS = 2**29
_BREAKS_TIES = ("sort", "argsort", "topk", "argmax", "argmin", "max", "min", "median", "mode", "kthvalue", "unique")
# In epsilons, and then in yardsticks, each for the RMS error and the largest. Float32 kernels differ by much more
# than one rounding, as their sums do; half-precision ones sum in float32.
_CLOSE_TO_HOST = {"float32": np.array([32, 64]), "half": np.array([1 / 8, 2])}
_MARGIN = {"float32": np.array([32, 64]), "half": np.array([3, 6])}


@dataclass
class Finding:
    """All of one op's faulty calls. The rest is of the first."""

    kind: str
    op: str
    module: str | None
    step: int
    evidence: str
    error: float
    limit: float
    call: Call | None = None  # on the host
    layouts: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)  # its tensors' devices and strides
    places: dict[tuple[str | None, int], float] = field(default_factory=dict)  # error over limit, by module and step
    count: int = 0


class Auditor:
    """A faulty result is replaced by the host's, so that what follows it is judged by itself."""

    def __init__(self, suspects: frozenset[str] = frozenset()) -> None:
        self.suspects = set(suspects)  # checked in every pass
        self.findings: dict[str, Finding] = {}
        self.hazards: dict[str, Finding] = {}  # no kernel's fault: the first overflow, lossy cast and hidden draw
        self.checked = 0
        self.skipped: set[str] = set()

    def check(self, call: Call, module: str | None, step: int) -> Any:
        with plain_torch():
            inputs = tensors_in((call.args, call.kwargs))
            is_small = sum(tensor.numel() for tensor in inputs) <= _MOST_ELEMENTS
            host = call.on_host() if is_small and not any(tensor.is_meta for tensor in inputs) else None
        result = call.run()
        autocast = any(torch.is_autocast_enabled(tensor.device.type) for tensor in inputs[:1] if not tensor.is_meta)
        with plain_torch():
            outputs = tensors_in(call.args[0] if result is None and call.writes else result)
            if outputs and not outputs[0].is_meta:
                if host and autocast and outputs[0].element_size() == 2:
                    host = host.on_host(lambda tensor: tensor.to(outputs[0].dtype))
                self._judge(call, host, outputs, module, step)
        return result

    def note_draw(self, call: Call, module: str | None, step: int) -> None:
        evidence = "it draws from the device's global generator, which no seed of a request governs"
        self.hazards.setdefault("draw", Finding("noise", call.name, module, step, evidence, 1, 1))

    def _judge(self, call: Call, host: Call | None, outputs: list[torch.Tensor], module: str | None, step: int) -> None:
        try:
            expected = (host.on_host() if call.writes else host).results() if host else []
        except (RuntimeError, TypeError, NotImplementedError):  # a vendor's own op
            expected = []
        if not host or [(t.shape, t.dtype) for t in expected if t.is_cpu] != [(t.shape, t.dtype) for t in outputs]:
            self.skipped.add(call.name)
            return
        self.checked += 1
        verdict = self._restore_inputs(call, host)
        for index, (output, right) in enumerate(zip(outputs, expected, strict=True)):
            if output.numel() and (output.is_floating_point() or call.name not in _BREAKS_TIES):
                got = output.detach().cpu()
                self._note_hazards(host, index, right, module, step)
                if fault := self._fault(host, index, got, right):
                    verdict = verdict or fault
                    output.detach().copy_(right)
        if verdict:
            kind, evidence, error, limit = verdict
            if call.name not in self.findings:
                layouts = [(str(tensor.device), tensor.stride()) for tensor in tensors_in((call.args, call.kwargs))]
                kept = Call(call.op, host.args, host.kwargs)
                self.findings[call.name] = Finding(kind, call.name, module, step, evidence, error, limit, kept, layouts)
            finding = self.findings[call.name]
            finding.count += 1
            finding.places[module, step] = max(finding.places.get((module, step), 0), min(error / limit, 1e6))
            self.suspects.add(call.name)

    def _restore_inputs(self, call: Call, host: Call) -> tuple[str, str, float, float] | None:
        pairs = list(zip(tensors_in((call.args, call.kwargs)), tensors_in((host.args, host.kwargs)), strict=True))
        for live, before in pairs[call.writes :]:
            if (
                not isinstance(live, torch.nn.Parameter)
                and live.dtype == before.dtype
                and not _same(live.cpu(), before)
            ):
                live.detach().copy_(before)
                return "kernel", "it overwrites one of its inputs", 1.0, 1e-6
        return None

    def _fault(self, host: Call, index: int, got: Any, right: Any) -> tuple[str, str, float, float] | None:
        if _same(got, right):
            return None
        if not (got.is_floating_point() or got.is_complex()):
            kind, how = diagnose(host, index, got.double(), right.double())
            return kind, f"{int((got != right).sum())} of its {got.numel()} integers are wrong{how}", 1.0, 1e-6
        eps = torch.finfo(got.dtype).eps
        width, gap = "half" if eps > 1e-6 else "float32", errors(got, right)
        eps = max(eps, torch.finfo(torch.float32).eps)  # some devices have no float64
        if (gap <= _CLOSE_TO_HOST[width] * eps).all():
            return None
        if (known := self.findings.get(host.name)) and known.count >= 3 and gap[0] > known.limit:
            return known.kind, known.evidence, gap[0], known.limit
        truth = host.on_host(higher).results()[index]
        nudged = host.on_host(lambda tensor: _nudge(higher(tensor), eps / 4)).results()[index]
        yardstick = np.nan_to_num(
            np.max([errors(right, truth), errors(nudged, truth), np.array([eps / 4, eps / 2])], 0), posinf=0
        )
        error, limit = errors(got, truth), np.maximum(yardstick, eps / 4) * _MARGIN[width]
        if truncates(got, right, truth):
            return "kernel", "it truncates its result, where it should round", error[0], 0.75 * error[0]
        if (error <= limit).all():
            return None
        kind, how = diagnose(host, index, got, truth)
        which = int(error[0] <= limit[0])
        size = f"its {('error', 'largest error')[which]} is {error[which]:.1e}" if np.isfinite(error[0]) else None
        evidence = (
            f"{size}, where a correct kernel makes {yardstick[which]:.1e}" if size else "its result is not finite"
        )
        return kind, evidence + how, error[which], limit[which]

    def _note_hazards(self, host: Call, index: int, right: torch.Tensor, module: str | None, step: int) -> None:
        if right.dtype not in (torch.float16, torch.bfloat16) or not (inputs := tensors_in((host.args, host.kwargs))):
            return
        dtype, source = str(right.dtype).removeprefix("torch."), inputs[0]
        if "overflow" not in self.hazards and right.isinf().any():
            lowest = torch.finfo(right.dtype).min / 2
            if all(t.isfinite().all() and not (t <= lowest).any() for t in inputs if t.is_floating_point()):
                truth = host.on_host(higher).results()[index]
                peak = float((source if host.name in ("to", "half") else truth).abs().max())
                if np.isfinite(peak):
                    evidence = f"the first overflow: {peak:.3g} does not fit in {dtype}"
                    self.hazards["overflow"] = Finding("precision", host.name, module, step, evidence, 1, 1)
        if (
            "cast" not in self.hazards
            and host.name in ("to", "type_as", "half", "bfloat16")
            and source.shape == right.shape
        ):
            whole = source.double()
            if (lost := whole != right.double()).any() and (whole == whole.round()).all() and right.isfinite().all():
                evidence = f"the first lossy cast: {whole[lost][0]:.0f} becomes {right[lost][0]:.0f} in {dtype}"
                self.hazards["cast"] = Finding("precision", host.name, module, step, evidence, 1, 1)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _nudge(tensor: torch.Tensor, share: float) -> torch.Tensor:
    """What rounding its inputs does to an op, an unfused kernel's own roundings do too."""
    pattern = signs(2**16, tensor.device).repeat(tensor.numel() // 2**16 + 1)[: tensor.numel()]
    return tensor * (1 + share * pattern.view(tensor.shape).to(tensor.dtype))
