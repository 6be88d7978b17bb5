"""From three traces to a report, in the shape of its JSON."""

from itertools import zip_longest
from typing import Any

import numpy as np

from omni_parity._metrics import psnr, relative_error, ssim
from omni_parity._trace import Arrays, Trace

_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_NOT_CHECKED = "the weights, the settings and the modules inside a step; the rounding bound is fixed for each dtype"


def compare(reference: Trace, free: Trace, forced: Trace) -> dict[str, Any]:
    """`free` is the candidate left to itself; `forced` got the reference's noise, inputs and outputs at every step."""
    epsilon = max(_EPSILON[reference.dtype], _EPSILON[free.dtype])
    bound = max(1e-4, 8 * epsilon)
    # Errors carry over in either run: through the denoiser in the free one, and in the forced one through the
    # scheduler, whose latents nothing corrects. A real fault shows in both, so the smaller error counts.
    inputs = [_errors(reference.inputs, run.inputs) for run in (free, forced)]
    outputs = [_errors(reference.outputs, run.outputs) for run in (free, forced)]
    steps = [
        {"step": step, "error": free_out, "own_error": max(min(free_in, forced_in), min(free_out, forced_out))}
        for step, (free_in, forced_in, free_out, forced_out) in enumerate(
            zip_longest(*inputs, *outputs, fillvalue=2), 1
        )
    ]
    noise = _noise_difference(reference, free, tolerance=max(1e-4, epsilon))
    beyond = [f"step {step['step']}" for step in steps if step["own_error"] > bound]
    if min(np.abs(reference.picture.astype(int) - run.picture).mean() for run in (free, forced)) > 1 + 255 * bound:
        beyond.append("decoding")
    same_picture = np.array_equal(reference.picture, free.picture)
    warnings = list(dict.fromkeys(reference.warnings + free.warnings))

    if noise:
        verdict = "differs"
    elif same_picture and not any(step["error"] for step in steps):
        verdict = "identical"
    elif not beyond:
        verdict = "rounding"
    else:  # with two dtypes, or noise that was not recorded, a fixed bound proves nothing
        verdict = "differs" if reference.dtype == free.dtype and not warnings else "inconclusive"
    cause = {"kind": "noise", "module": None, "op": None, "step": None, "evidence": noise}
    return {
        "verdict": verdict,
        "causes": [cause] if noise else [],
        "seed": reference.seed,
        "same_noise": not noise,
        "psnr": psnr(reference.picture, free.picture),
        "ssim": ssim(reference.picture, free.picture),
        "steps": steps,
        "rounding_bound": bound,
        "first_beyond_rounding": next(iter(beyond), None),
        "warnings": warnings,
        "not_checked": _NOT_CHECKED,
    }


def _errors(reference: list[Arrays], candidate: list[Arrays]) -> list[float]:
    """For each step, of its worst tensor."""
    missing = np.empty(0)
    return [
        max((relative_error(ours.get(name, missing), theirs.get(name, missing)) for name in ours | theirs), default=0.0)
        for ours, theirs in zip_longest(reference, candidate, fillvalue=Arrays())
    ]


def _noise_difference(reference: Trace, candidate: Trace, tolerance: float) -> str | None:
    streams = f"(streams {reference.stream!r} and {candidate.stream!r})"
    for number, (ours, theirs) in enumerate(zip(reference.draws, candidate.draws, strict=False), 1):
        if ours.shape != theirs.shape:
            return f"draw {number} has the shapes {ours.shape} and {theirs.shape}"
        if not (close := np.isclose(ours, theirs, rtol=tolerance, atol=1e-4)).all():
            return f"draw {number} differs in {(~close).sum()} of {close.size} values {streams}"
    if len(reference.draws) != len(candidate.draws):
        return f"the reference made {len(reference.draws)} draws, and the candidate {len(candidate.draws)}"
    return None
