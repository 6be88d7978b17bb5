"""One target with its model loaded: records requests, or checks a recording."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from omni_core import ChatRequest, EmbedRequest, GenerationError, Omni, Result, SetupError, VideoRequest
from omni_core.sdk import describe, progress_bar
from omni_parity.capture.recording import Recording
from omni_parity.capture.setup import compare_setups, config_files, describe_setup
from omni_parity.capture.trace import ESSENTIAL, Trace
from omni_parity.capture.watcher import Plan, Watcher
from omni_parity.compare.procedure import CaseCheck
from omni_parity.ops.jitter import epsilon
from omni_parity.report.reproducer import write_reproducer

VERDICTS = ("differs", "inconclusive", "rounding", "identical")  # worst first
_KINDS: dict[type, Any] = {ChatRequest: "chat", EmbedRequest: "embedding", VideoRequest: "video"}
_PICTURE_FIELDS = ("image", "control_image", "mask")
_FRAMES = 8  # of a video, evenly spaced
_REPLY_TOKENS = 32


class Side:
    def __init__(self, model: str, probes: Sequence[Any] = (), **settings: Any) -> None:
        self._model, self._watcher, self._given = model, Watcher(), settings
        self.omni = Omni(model, probes=[*probes, self._watcher], **{"max_num_seqs": 1, **settings})
        engine = self.omni.engine
        self.kind, self.dtype = _KINDS.get(engine.request_type, "image"), engine.settings.dtype
        self.target = f"{engine.platform.name}{''.join(engine.settings.platform.partition(':')[1:])}/{self.dtype}"
        index = int(engine.settings.platform.partition(":")[2] or 0)
        facts = {f"setting.{name}": value for name, value in engine.settings.affecting_numbers().items()}
        facts["device"] = engine.platform.discover()[index]
        self._setup = describe_setup(self._watcher.modules, config_files(model), facts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.omni.close()

    def record(self, cases: Sequence[tuple[Any, dict[str, Any]]], budget: float) -> Recording:
        """A case is a text or a dict of fields, with further fields."""
        requests = [(item, self._fitted(fields)) for item, fields in cases]
        for item, fields in requests:
            self.omni.engine.validate([item], **fields)
        traces = []
        for item, fields in requests:
            trace, result = self._run(self.target, Plan(budget / len(cases), sketches=True), item, fields)
            if result.error:
                raise result.error
            if len(result.outputs) > 1:
                raise SetupError("parity compares one output at a time; give several seeds in place of n")
            _note_request(
                trace, result, {**fields, **item} if isinstance(item, dict) else fields, isinstance(item, str)
            )
            traces.append(trace)
        model = str(Path(self._model).resolve()) if Path(self._model).is_dir() else self._model
        return Recording(
            kind=self.kind, model=model, target=self.target, dtype=self.dtype, setup=self._setup, cases=traces
        )

    def check(self, recording: Recording, reproducers: Path | None = None) -> dict[str, Any]:
        if recording.kind != self.kind:
            raise SetupError(f"the recording is for another model, {recording.model}, whose kind is {recording.kind}")
        setup = compare_setups(recording.setup, self._setup, epsilon(recording.dtype, self.dtype), recording.model)
        cases, scripts = [], {}
        for guide in recording.cases:
            check = CaseCheck(recording, guide, self.dtype, setup, partial(self._replay, guide))
            cases.append(check.report())
            for finding in check.findings if reproducers else ():
                if finding.op not in scripts:
                    extension = self.omni.engine.platform.torch_extension
                    scripts[finding.op] = write_reproducer(finding, Path(str(reproducers)), extension, self._given)
        for cause in (cause for case in cases for cause in case["causes"] if "gap_closed" in cause):
            cause |= scripts.get(cause["op"], {})
        return summarise(cases, recording, self.target)

    def _fitted(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"max_tokens": _REPLY_TOKENS, **fields} if self.kind == "chat" else fields

    def _replay(self, guide: Trace, label: str, plan: Plan, changes: dict[str, Any]) -> Trace:
        pictures: dict[str, Any] = {}
        for name, values in guide.pictures.items():
            loaded = [Image.fromarray(np.asarray(guide.array(value))) for value in values]
            pictures[name] = loaded[0] if name == "mask" else loaded
        trace, result = self._run(f"{self.target}, {label}", plan, {**guide.request, **pictures, **changes}, {})
        if result.error and not isinstance(result.error, GenerationError):
            raise result.error
        return trace

    def _run(self, label: str, plan: Plan, item: Any, fields: dict[str, Any]) -> tuple[Trace, Result]:
        with self._watcher.watching(plan) as trace, progress_bar(label) as on_progress:
            [result] = self.omni.generate([item], on_error="return", on_progress=on_progress, **fields)
        if result.error:
            trace.failure = describe(result.error)
            return trace, result
        output = result.outputs[0]
        frames = [output.image] if output.image else output.frames
        if frames:
            shown = np.unique(np.linspace(0, len(frames) - 1, _FRAMES).round().astype(int))
            made = np.stack([np.asarray(frames[index].convert("RGB")) for index in shown])
        else:
            made = np.asarray(output.token_ids if output.embedding is None else output.embedding)
        trace.output, trace.text = trace.keep(torch.from_numpy(made), ESSENTIAL), output.text
        trace.stream, trace.warnings = output.generator_device, output.warnings
        return trace, result


def _note_request(trace: Trace, result: Result, given: dict[str, Any], is_text: bool) -> None:
    """As resolved, but for a pipeline only what was asked: a default that is spelled out may be refused."""
    request: Any = result.request
    kept = None if not hasattr(request, "image") else {*given, "seed", *["prompt"] * is_text}
    trace.request = request.model_dump(
        mode="json", include=kept, exclude={"request_id", *_PICTURE_FIELDS}, exclude_none=True
    )
    for name in _PICTURE_FIELDS:
        if pictures := getattr(request, name, None):
            arrays = [np.array(picture) for picture in ([pictures] if name == "mask" else pictures)]
            trace.pictures[name] = [trace.keep(torch.from_numpy(array), ESSENTIAL) for array in arrays]


def summarise(cases: list[dict[str, Any]], recording: Recording, candidate: str) -> dict[str, Any]:
    """The worst case's verdict, every case's causes once, and the cases, worst first."""
    cases = sorted(cases, key=lambda case: (VERDICTS.index(case["verdict"]), -case["gap"]))
    causes: dict[Any, Any] = {}
    for cause in (cause for case in cases for cause in case["causes"]):
        causes.setdefault((cause["kind"], cause["op"]), cause)
    names = {"kind": recording.kind, "model": recording.model, "reference": recording.target, "candidate": candidate}
    unchecked = list(dict.fromkeys(line for case in cases for line in case["not_checked"]))
    return {
        "verdict": cases[0]["verdict"],
        "causes": list(causes.values()),
        **names,
        "not_checked": unchecked,
        "cases": cases,
    }
