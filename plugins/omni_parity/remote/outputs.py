"""Judges a server's vectors and pictures. Where they are off, it looks for a cause other than the model."""

import base64
import io

import numpy as np
from PIL import Image

from omni_core import SetupError
from omni_parity.budget import Accuracy, Budget, overruns
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.requests import keep_array
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import EMBEDDING
from omni_parity.compare.measures.accuracy import accuracy_or_none
from omni_parity.compare.measures.outputs import compare_outputs, output_gap
from omni_parity.remote.client import Json, Server
from omni_parity.report.schema import CaseReport, Cause

_PICTURE = "image"
_EXPLAINS = 0.25  # a cause must leave at most this share of the error
_LENGTH_TOLERANCE = 0.02
_THUMBNAIL_SIDE = 256


class _OutputCheck:
    kind: str

    def __init__(self, server: Server, recording: Recording, budget: Budget) -> None:
        self._server = server
        self._recording = recording
        self._budget = budget

    def _measure(self, reference: Trace, own: Trace, report: CaseReport) -> bool:
        """Fill in the report's figures. Return whether they call for an explanation."""
        report.gap = output_gap(self.kind, reference, own)
        report.is_equal = report.gap == 0
        report.output = compare_outputs(self.kind, reference, own, _THUMBNAIL_SIDE)
        report.accuracy = report.mended_accuracy = accuracy_or_none(self.kind, reference, own)
        if report.accuracy is None:
            shapes = [trace.output.shape if trace.output else None for trace in (own, reference)]
            report.causes.append(
                Cause(kind="setup", evidence="the server's output has the shape {}, not {}".format(*shapes))
            )
        return bool(report.accuracy and overruns(self._budget, [report.accuracy]))

    def _prove(self, cause: Cause, expected: Trace, actual: Trace, report: CaseReport) -> bool:
        """Add the cause if these two outputs, which are free of it, are far closer than the case's own."""
        gap = output_gap(self.kind, expected, actual)
        accuracy: Accuracy | None = accuracy_or_none(self.kind, expected, actual)
        if accuracy is None or gap > _EXPLAINS * report.gap:
            return False
        cause.add_proof(report.gap, gap)
        report.causes.append(cause)
        report.mended_accuracy = accuracy
        return True


class VectorCheck(_OutputCheck):
    kind = EMBEDDING

    def __call__(self, reference: Trace, report: CaseReport) -> None:
        own = self._embed(reference, reference.request["input"])
        expected_length, length = (np.linalg.norm(_values(trace)) for trace in (reference, own))
        if self._measure(reference, own, report):
            on_same_tokens = self._embed(reference, reference.prompt_ids)
            evidence = "given the recorded tokens in the place of the text, the server's vector is right"
            if not self._prove(
                Cause(kind="setup", part="tokenizer", evidence=evidence), reference, on_same_tokens, report
            ):
                self._try_poolings(reference, own, report)
        if not report.causes and abs(length / expected_length - 1) > _LENGTH_TOLERANCE:
            evidence = (
                f"the server's vector has a length of {length:.3g}, not {expected_length:.3g}; one side normalises"
            )
            report.causes.append(Cause(kind="setup", part="pooling", evidence=evidence))

    def _embed(self, reference: Trace, text_or_tokens: object) -> Trace:
        body: Json = {"input": text_or_tokens, "encoding_format": "float"}
        if "dimensions" in reference.request:
            body["dimensions"] = reference.request["dimensions"]
        return _trace_of(np.array(self._server.post("/v1/embeddings", body)["data"][0]["embedding"], np.float32))

    def _try_poolings(self, reference: Trace, own: Trace, report: CaseReport) -> None:
        """Pool the reference's vectors of the single tokens in each usual way."""
        outputs = [reference.array(info) for model_pass in reference.passes for info in model_pass.outputs[:1]]
        size = len(_values(own))
        for states in outputs:
            if states is None or states.shape[-2:] != (len(reference.prompt_ids), size):
                continue
            rows = states.reshape(-1, size)
            ways = {
                "the first token's": rows[0],
                "the last token's": rows[-1],
                "the mean": rows.mean(0),
                "the maximum": rows.max(0),
            }
            for name, vector in ways.items():
                scaled = vector * np.linalg.norm(_values(own)) / np.linalg.norm(vector)
                evidence = f"the server's vector is {name} of the reference's token vectors, so it pools in another way"
                if self._prove(Cause(kind="setup", part="pooling", evidence=evidence), _trace_of(scaled), own, report):
                    return


class PictureCheck(_OutputCheck):
    kind = _PICTURE

    def __call__(self, reference: Trace, report: CaseReport) -> None:
        if reference.pictures:
            raise SetupError("a server is compared on pictures that are made from a prompt alone, and not on edits")
        own = self._generate(self._body(reference))
        if not self._measure(reference, own, report):
            return
        for stream, info in reference.other_streams.items():
            evidence = f"the server's picture is the reference's with the noise stream {stream}, not {reference.stream}"
            if self._prove(
                Cause(kind="noise", evidence=evidence), reference.model_copy(update={"output": info}), own, report
            ):
                return
        if reference.stream == "host":
            answer = self._server.post_first(
                "/v1/images/generations", self._body(reference) | {"generator_device": "cpu"}
            )
            evidence = "the server draws other noise by default; with generator_device=cpu, its picture is right"
            if answer and self._prove(Cause(kind="noise", evidence=evidence), reference, _picture_in(answer), report):
                return
        if output_gap(self.kind, own, self._generate(self._body(reference))) > report.gap / 2:
            report.causes.append(Cause(kind="noise", evidence="the server gives other pictures for the same seed"))
            report.mended_accuracy = None
        elif report.gap > (self._recording.two_seeds_error or 1) / 2:
            tried = "a stream that parity does not know"
            if not self._recording.cases[0].other_streams:
                tried = "another stream, which `omni parity run` can test"
            report.notes.append(f"it is as far off as another seed, so the server has another model, or {tried}")

    def _body(self, reference: Trace) -> Json:
        body = {**reference.request, "response_format": "b64_json"}
        if "width" in body and "height" in body:
            body["size"] = f"{body.pop('width')}x{body.pop('height')}"
        return body

    def _generate(self, body: Json) -> Trace:
        return _picture_in(self._server.post("/v1/images/generations", body))


def _picture_in(answer: Json) -> Trace:
    picture = Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])), formats=("PNG", "JPEG", "WEBP"))
    return _trace_of(np.asarray(picture.convert("RGB"))[None])


def _trace_of(output: np.ndarray) -> Trace:
    trace = Trace()
    trace.output = keep_array(trace, output)
    return trace


def _values(trace: Trace) -> np.ndarray:
    return np.asarray(trace.array(trace.output))
