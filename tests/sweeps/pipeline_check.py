"""Runs one pipeline class through `Omni` and through stock diffusers, and says how the two compare."""

from dataclasses import dataclass, field

import numpy as np
import torch

from omni_core import Omni, SetupError, SpeakRequest
from omni_diffusers.tiny import save_tiny
from support.pictures import grey_levels, stock_class
from sweeps.pipeline_classes import build_named
from sweeps.pipeline_inputs import FRAME_COUNTS, NEIGHBOUR, inputs_for, is_video, request_for

SEED = 1


@dataclass
class Verdict:
    refused_at_load: str | None = None  # the reason
    matched: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # the reason, for each input
    faults: dict[str, str] = field(default_factory=dict)


def check_class(name, folder):
    """Saves a tiny pipeline of this class in the folder, and tries it."""
    save_tiny(lambda: build_named(name), folder)
    return check_folder(folder)


def check_folder(folder):
    try:
        omni = Omni(folder, platform="cpu")
    except SetupError as error:
        return Verdict(refused_at_load=str(error))
    with omni:
        pipeline = stock_class(folder, "DiffusionPipeline")
        if omni.engine.request_type is SpeakRequest:
            return _check_sound(omni, pipeline)
        calls = inputs_for(pipeline)
        seeds = dict.fromkeys(calls, SEED) | {NEIGHBOUR: SEED + 1}
        requests = [request_for(pipeline, calls[name], seeds[name]) for name in calls]
        results = dict(zip(calls, omni.generate(requests, on_error="return"), strict=True))  # at once, so they join
    expected = {name: run_stock(pipeline, calls[name], seeds[name]) for name in calls}

    verdict = Verdict()
    for name, result in results.items():
        if result.finish_reason == "rejected":
            verdict.refused[name] = str(result.error)
            if not _deserves_refusal(name, calls, expected):
                verdict.faults[name] = f"refused, though stock serves it: {result.error}"
            continue
        fault = _fault(result, expected[name])
        if fault:
            verdict.faults[name] = fault
        else:
            verdict.matched.append(name)
    if verdict.matched and not _could_differ(expected["plain"], run_stock(pipeline, calls["plain"], SEED + 1)):
        verdict.faults["the tiny model"] = f"its pictures say too little: {_describe(expected['plain'])}"
    return verdict


def _check_sound(omni, pipeline):
    shared = {"num_inference_steps": 2}
    [expected] = pipeline("rain", generator=torch.Generator().manual_seed(SEED), **shared).audios
    gap = np.abs(omni.speak("rain", seed=SEED, **shared)[0].audio - np.asarray(expected)).max()
    return Verdict(matched=["plain"]) if gap < 1e-4 else Verdict(faults={"plain": f"it is off by {gap:.1e}"})


def run_stock(pipeline, arguments, seed):
    """The picture, or the video's frames, as an array. If stock fails, its exception."""

    def run(generator):
        output_type = "np" if "Marigold" in type(pipeline).__name__ else "pil"  # it has no other
        batch = pipeline(**arguments, generator=generator, output_type=output_type)[0]
        if not isinstance(batch, np.ndarray):
            return np.asarray(batch[0])
        made = batch if is_video(pipeline) else batch[0, ..., 0]
        return (made * 255).round().astype(np.uint8)

    try:
        untouched = torch.manual_seed(0).get_state()
        made = run(torch.Generator().manual_seed(seed))
        if torch.equal(untouched, torch.get_rng_state()):
            return made
        if np.array_equal(made, run(torch.Generator().manual_seed(seed))):
            return made
        # Some of its noise comes from the global generator, so the seed decides the result only if that is the one.
        return run(torch.manual_seed(seed))
    except Exception as error:
        return error.with_traceback(None)


def _fault(result, expected):
    """What is wrong with the result of a request that was queued, if anything."""
    if result.finish_reason != "stop":
        return f"failed after queueing: {result.error}; stock gives {_describe(expected)}"
    made = np.asarray(result.outputs[0].frames or result.outputs[0].image)
    if isinstance(expected, Exception) or made.shape != expected.shape:
        return f"made {_describe(made)}; stock gives {_describe(expected)}"
    difference = grey_levels(made, expected)
    if difference > 1:
        return f"{difference} grey levels from stock"
    return None


def _deserves_refusal(name, calls, expected):
    """Whether stock fails on this input, makes another size or length than was asked for, or ignores a part of it."""
    made, arguments = expected[name], calls[name]
    if isinstance(made, Exception):
        return True
    height, width = made.shape[-3:-1]
    if (arguments.get("width", width), arguments.get("height", height)) != (width, height):
        return True
    if any(arguments.get(count, len(made)) != len(made) for count in FRAME_COUNTS):
        return True
    simpler = [other for other in calls if calls[other].keys() < arguments.keys()]
    return any(np.array_equal(made, expected[other]) for other in simpler)


def _could_differ(first, second):
    """A comparison says little if the pictures are mostly black and white, or if the seed hardly changes them."""
    if isinstance(first, Exception) or isinstance(second, Exception):
        return False
    saturated = np.isin(first, (0, 255)).mean()
    return saturated < 0.9 and grey_levels(first, second) > 4


def _describe(made):
    if isinstance(made, Exception):
        return f"{made!r:.200}"
    return f"an array of shape {made.shape}"
