"""Compares what two runs made: pictures, replies, embeddings, or the named arrays of a plugin's kind."""

import base64
import io
import math

import numpy as np
from PIL import Image

from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.deviations import has_outputs_of_passes
from omni_parity.compare.measures.arrays import compare_arrays
from omni_parity.compare.measures.metrics import first_difference, psnr, ssim, tensor_distance
from omni_parity.ops.jitter import is_half_precision
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import Cause, OutputComparison

_PICTURE_SIDE = 768  # in a report


def output_gap(kind: str, reference: Trace, candidate: Trace) -> float:
    """How far apart two outputs are, from 0 for equal ones up to `MAX_DISTANCE`."""
    if reference.output is None:
        if reference.text != candidate.text:
            return MAX_DISTANCE
        return max((array.relative_error for array in compare_arrays(kind, reference, candidate)), default=0.0)
    if kind != CHAT:
        return tensor_distance(reference, reference.output, candidate, candidate.output)

    reference_tokens = reference.token_ids()
    num_equal = first_difference(reference_tokens, candidate.token_ids())
    if num_equal is not None:
        return 1 - num_equal / (len(reference_tokens) + 1)
    if reference.text != candidate.text:  # the tokens are decoded otherwise, or the runner gives none
        return MAX_DISTANCE
    return 0.0


def compare_outputs(
    kind: str, reference: Trace, candidate: Trace, picture_side: int = _PICTURE_SIDE
) -> OutputComparison:
    """The figures that suit this kind of output. There are none if the candidate's is missing or of another shape.

    Any pictures are shrunk to `picture_side`, and left out if that is 0.
    """
    texts = [reference.text, candidate.text]
    if kind == CHAT:
        return OutputComparison(texts=texts)
    if reference.output is None:
        comparison = OutputComparison(arrays=compare_arrays(kind, reference, candidate))
        if comparison.arrays:
            comparison.relative_error = max(array.relative_error for array in comparison.arrays)
        if any(text is not None for text in texts):
            comparison.texts = texts
        return comparison

    reference_values = reference.array(reference.output)
    candidate_values = candidate.array(candidate.output)
    if reference_values is None or candidate_values is None or reference_values.shape != candidate_values.shape:
        return OutputComparison()
    if kind == EMBEDDING:
        comparison = _compare_embeddings(reference_values, candidate_values)
    else:
        comparison = _compare_frames(reference_values, candidate_values, picture_side)
    comparison.relative_error = output_gap(kind, reference, candidate)
    return comparison


def are_equal_outputs(kind: str, first: Trace, second: Trace) -> bool:
    if first.failure or second.failure:
        return bool(first.failure and second.failure)
    return output_gap(kind, first, second) == 0


def fault_after_modules(kind: str, reference: Trace, forced: Trace, epsilon: float) -> Cause | None:
    """A fault in the code that makes the output of the last module's, such as a conversion to pixels.

    A forced run gives that code the recorded input. So its output must be the recorded one, to a few roundings.
    """
    if kind == CHAT or forced.failure or reference.output is None or not reference.passes:
        return None
    last = reference.passes[-1]
    if not has_outputs_of_passes(reference) or not forced.passes or forced.passes[-1].key != last.key:
        return None
    # After a denoiser, the sampler adds its own state, whose rounding has built up over all the steps.
    is_denoiser = any(output.digest == step.digest for output in last.outputs for step in reference.steps[-1:])
    if is_denoiser and is_half_precision(epsilon):
        return None
    error = output_gap(kind, reference, forced)
    limit = max(1e-4, 4 * epsilon) * math.sqrt(len(reference.steps) if is_denoiser else 1)
    largest = compare_outputs(kind, reference, forced).largest_difference
    is_one_grey_level = kind != EMBEDDING and largest is not None and largest <= 1
    if error <= limit or is_one_grey_level:
        return None
    evidence = (
        f"the output is off by {error:.1e} even when {last.module} returns the recorded values, "
        "so the code after that module differs"
    )
    return Cause(kind="setup", evidence=evidence, step=last.step)


def _compare_embeddings(reference: np.ndarray, candidate: np.ndarray) -> OutputComparison:
    norms = np.linalg.norm(reference) * np.linalg.norm(candidate)
    cosine = reference @ candidate / (norms or 1)
    return OutputComparison(cosine=float(cosine), largest_difference=float(np.abs(reference - candidate).max()))


def _compare_frames(reference: np.ndarray, candidate: np.ndarray, side: int) -> OutputComparison:
    """The figures are over all frames. The pictures are of the frame that differs most."""
    difference = np.abs(reference.astype(int) - candidate)
    largest = int(difference.max())
    worst = int(difference.sum(axis=(1, 2, 3)).argmax())
    stretched_difference = difference[worst] * 255 // max(largest, 1)
    shown = (reference[worst], candidate[worst], stretched_difference)
    similarities = [ssim(first, second) for first, second in zip(reference, candidate, strict=True)]
    return OutputComparison(
        psnr=psnr(reference, candidate),
        ssim=float(np.mean(similarities)),
        largest_difference=largest,
        pictures=[_base64_png(pixels, side) for pixels in shown] if side else None,
    )


def _base64_png(pixels: np.ndarray, side: int) -> str:
    picture = Image.fromarray(pixels.astype(np.uint8))
    picture.thumbnail((side, side))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
