"""Compares what two runs made: pictures, replies, embeddings, or the named arrays of a plugin's kind."""

import base64
import io

import numpy as np
from PIL import Image

from omni_parity.capture.sketch import MAX_DISTANCE
from omni_parity.capture.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.arrays import compare_arrays
from omni_parity.compare.metrics import first_difference, psnr, ssim, tensor_distance
from omni_parity.report.schema import OutputComparison

_MAX_PICTURE_SIDE = 768  # in a report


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
    if not reference_tokens and reference.text != candidate.text:  # the runner gives a text and no tokens
        return MAX_DISTANCE
    return 0.0


def compare_outputs(kind: str, reference: Trace, candidate: Trace) -> OutputComparison:
    """The figures that suit this kind of output. There are none if the candidate's is missing or of another shape."""
    texts = [reference.text, candidate.text]
    if kind == CHAT:
        return OutputComparison(texts=texts)
    if reference.output is None:
        comparison = OutputComparison(arrays=compare_arrays(kind, reference, candidate))
        if any(text is not None for text in texts):
            comparison.texts = texts
        return comparison

    reference_values = reference.array(reference.output)
    candidate_values = candidate.array(candidate.output)
    if reference_values is None or candidate_values is None or reference_values.shape != candidate_values.shape:
        return OutputComparison()
    if kind == EMBEDDING:
        return _compare_embeddings(reference_values, candidate_values)
    return _compare_frames(reference_values, candidate_values)


def _compare_embeddings(reference: np.ndarray, candidate: np.ndarray) -> OutputComparison:
    norms = np.linalg.norm(reference) * np.linalg.norm(candidate)
    cosine = reference @ candidate / (norms or 1)
    return OutputComparison(cosine=float(cosine), largest_difference=float(np.abs(reference - candidate).max()))


def _compare_frames(reference: np.ndarray, candidate: np.ndarray) -> OutputComparison:
    """The figures are over all frames. The pictures are of the frame that differs most."""
    difference = np.abs(reference.astype(int) - candidate)
    largest = int(difference.max())
    worst = int(difference.sum(axis=(1, 2, 3)).argmax())
    stretched_difference = difference[worst] * 255 // max(largest, 1)
    similarities = [ssim(first, second) for first, second in zip(reference, candidate, strict=True)]
    return OutputComparison(
        psnr=psnr(reference, candidate),
        ssim=float(np.mean(similarities)),
        largest_difference=largest,
        pictures=[_base64_png(reference[worst]), _base64_png(candidate[worst]), _base64_png(stretched_difference)],
    )


def _base64_png(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels.astype(np.uint8))
    picture.thumbnail((_MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
