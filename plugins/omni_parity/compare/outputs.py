"""Compares what two runs made: pictures, frames, replies or vectors."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from omni_parity.capture.trace import Trace, distance
from omni_parity.compare.metrics import psnr, ssim

_SHOWN_SIDE = 768


def step_errors(reference: Trace, candidate: Trace) -> list[float]:
    """One for each of the reference's steps."""
    theirs = [*candidate.steps, *[None] * len(reference.steps)]
    return [distance(reference, ours, candidate, other) for ours, other in zip(reference.steps, theirs, strict=False)]


def tokens_of(trace: Trace) -> list[int]:
    tokens = trace.array(trace.output)
    return [] if tokens is None else tokens.tolist()


def first_other_token(reference: Trace, candidate: Trace) -> int | None:
    ours, theirs = tokens_of(reference), tokens_of(candidate)
    pairs = enumerate(zip([*ours, None], [*theirs, None], strict=False))
    return next((index for index, (a, b) in pairs if a != b), None)


def output_gap(kind: str, reference: Trace, candidate: Trace) -> float:
    if kind != "chat":
        return distance(reference, reference.output, candidate, candidate.output)
    parted = first_other_token(reference, candidate)
    return 0.0 if parted is None else 1 - parted / (len(tokens_of(reference)) + 1)


def compare_outputs(kind: str, reference: Trace, candidate: Trace) -> dict[str, Any]:
    ours, theirs = reference.array(reference.output), candidate.array(candidate.output)
    if kind == "chat":
        return {"texts": [reference.text, candidate.text]}
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return {}
    if kind == "embedding":
        cosine = float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs) or 1))
        return {"cosine": cosine, "largest_difference": float(np.abs(ours - theirs).max())}
    difference = np.abs(ours.astype(int) - theirs)
    worst, largest = int(difference.sum((1, 2, 3)).argmax()), int(difference.max())
    return {
        "psnr": psnr(ours, theirs),
        "ssim": float(np.mean([ssim(a, b) for a, b in zip(ours, theirs, strict=True)])),
        "largest_difference": largest,
        "pictures": [_png(ours[worst]), _png(theirs[worst]), _png(difference[worst] * 255 // max(largest, 1))],
    }


def _png(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels.astype(np.uint8))
    picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def positions(reference: Trace, free: Trace, forced: Trace, bands: list[float]) -> dict[str, Any]:
    """The two distributions at each position under the recorded tokens, and the token at which the replies part."""
    rows = []
    for step, (token, a, b) in enumerate(zip(tokens_of(reference), reference.steps, forced.steps, strict=False), 1):
        ours, theirs = reference.array(a), forced.array(b)
        if ours is not None and theirs is not None and np.isfinite(theirs).all():
            p, q = _softmax(ours), _softmax(theirs)
            rows.append(
                {"step": step, "token": token, "chances": [p[token], q[token]], "moved": np.abs(p - q).sum() / 2}
            )
    found: dict[str, Any] = {"positions": rows}
    if (parted := first_other_token(reference, free)) is None or parted >= min(len(tokens_of(free)), len(bands)):
        return found
    found["first_other_token"] = parted + 1
    if (logits := reference.array(reference.steps[parted])) is not None:
        scores, temperature = logits, reference.request.get("temperature") or 0
        times = reference.array(next((value for step, value in reference.draws if step == parted + 1), None))
        if temperature and times is not None:  # sampling is a race of these scores
            scores = logits - temperature * np.log(times)
        found["margin"] = float(abs(scores[tokens_of(reference)[parted]] - scores[tokens_of(free)[parted]]))
        found["near_tie"] = bool(found["margin"] <= bands[parted] * np.sqrt(np.mean(logits**2)))
    return found


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
