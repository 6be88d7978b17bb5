"""Measures a candidate's accuracy."""

import math
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from omni_core import GenerationError
from omni_parity.budget import Accuracy
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS
from omni_parity.compare.measures.distributions import Divergence, divergences
from omni_parity.compare.measures.outputs import compare_outputs, output_gap

HIGHEST_PSNR = 100  # in dB; it stands for equal pictures


def measure_accuracy(kind: str, reference: Trace, candidate: Trace) -> Accuracy:
    """A chat candidate must have followed the reference's tokens. Raise `GenerationError` if it made nothing alike."""
    if candidate.failure:
        raise GenerationError(candidate.failure)
    if kind == CHAT:
        return mean_divergence(divergences(reference, candidate))
    output = compare_outputs(kind, reference, candidate, picture_side=0)
    if kind == EMBEDDING and output.cosine is not None:
        return {"cosine": min(output.cosine, 1)}
    if kind in VISUAL_KINDS and output.ssim is not None:
        return {"psnr": HIGHEST_PSNR if output.psnr is None else output.psnr, "ssim": output.ssim}
    if kind == EMBEDDING or kind in VISUAL_KINDS:
        raise GenerationError("its output has another shape than the reference's")
    return {"error": output_gap(kind, reference, candidate)}


def accuracy_or_none(kind: str, reference: Trace, candidate: Trace) -> Accuracy | None:
    """A run's measures, or None if it has failed, or has made nothing that can be measured."""
    with suppress(GenerationError):
        accuracy = measure_accuracy(kind, reference, candidate)
        if all(map(math.isfinite, accuracy.values())):
            return accuracy
    return None


def mean_divergence(steps: Sequence[Divergence]) -> Accuracy:
    """The KL divergence in nats, and whether the likeliest token is the same. Each is the mean over the positions."""
    if not steps:
        raise GenerationError("no logits were kept to compare")
    return {"kl": fmean(step.kl for step in steps), "top_token": fmean(step.has_same_top for step in steps)}
