"""Stores a request and its output in a trace, and rebuilds the request from there."""

import numpy as np
import torch
from PIL import Image

from omni_core import Output, Request, RequestKind, SetupError
from omni_parity.capture.stored.setup import as_json
from omni_parity.capture.stored.tensor_store import ESSENTIAL
from omni_parity.capture.stored.trace import GivenRequest, TensorInfo, Trace
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS, Case

_PICTURE_FIELDS = ("image", "control_image", "mask")  # each holds a list of pictures, except for the mask
_MAX_FRAMES = 8  # of a video, evenly spaced


def store_request(trace: Trace, kind: str, case: Case, resolved: Request) -> None:
    """Store what is needed to run a case again. `resolved` is its request with the defaults and the seed filled in."""
    trace.id = case.id
    if kind in (CHAT, EMBEDDING):
        trace.request = resolved.model_dump(mode="json", exclude={"request_id", "cache_salt"}, exclude_none=True)
    elif kind in VISUAL_KINDS:
        _store_visual_request(trace, case, resolved)
    else:
        # A plugin's preparer may turn a field into anything. Only what the user gave is sure to be accepted again.
        fields = case.given_fields()
        seed = getattr(resolved, "seed", None)
        if seed is not None:
            fields["seed"] = seed
        trace.given = GivenRequest(text=case.text(), fields=fields)
        trace.request = as_json(resolved.model_dump(exclude={"request_id"}, exclude_none=True, warnings=False))


def _store_visual_request(trace: Trace, case: Case, resolved: Request) -> None:
    """Store only the fields that were given, because a pipeline may refuse a default that is spelled out."""
    names = {"seed", *case.given_fields()}
    if case.text() is not None:
        names.add("prompt")
    names -= {"request_id", *_PICTURE_FIELDS}
    trace.request = resolved.model_dump(mode="json", include=names, exclude_none=True)
    for name in _PICTURE_FIELDS:
        pictures = getattr(resolved, name, None)
        if not pictures:
            continue
        if name == "mask":
            pictures = [pictures]
        trace.pictures[name] = [keep_array(trace, np.asarray(picture)) for picture in pictures]


def recorded_case(trace: Trace, changed_fields: dict[str, object]) -> Case:
    """The case that `store_request` stored, with some of its fields changed."""
    if trace.given:
        fields = {**trace.given.fields, **changed_fields}
        if trace.given.text is None:
            return Case(fields, {})
        return Case(trace.given.text, fields)
    fields = dict(trace.request)
    for name, stored in trace.pictures.items():
        pictures = [Image.fromarray(np.asarray(trace.array(info))) for info in stored]
        fields[name] = pictures[0] if name == "mask" else pictures
    return Case({**fields, **changed_fields}, {})


def store_output(trace: Trace, kind: RequestKind, output: Output) -> None:
    """Store the values of an output that two targets should agree on."""
    trace.text = output.text
    trace.stream = output.generator_device
    trace.cached_tokens = output.cached_tokens
    trace.warnings = output.warnings
    trace.untracked_noise = output.untracked_noise

    values = _built_in_values(kind.name, output)
    if values is not None:
        trace.output = keep_array(trace, values)
        return
    for name, array in kind.arrays(output).items():
        try:
            trace.arrays[name] = keep_array(trace, array)
        except TypeError:
            problem = f"the {kind.name} kind gives the array {name!r} as {np.asarray(array).dtype}"
            raise SetupError(f"{problem}; its `arrays` method must give numbers that torch can hold") from None
    trace.other_data = [] if kind.name == "task" else sorted(output.data.keys() - trace.arrays.keys())
    if output.audio is not None and "audio" not in trace.arrays:
        trace.other_data.append("audio")


def _built_in_values(kind: str, output: Output) -> np.ndarray | None:
    """The token ids, the embedding, or the pixels as frames, height, width and RGB. None for any other output."""
    if kind == CHAT:
        return np.asarray(output.token_ids)
    if kind == EMBEDDING and output.embedding is not None:
        return np.asarray(output.embedding)
    frames = [output.image] if output.image else output.frames
    if kind in VISUAL_KINDS and frames:
        indices = np.unique(np.linspace(0, len(frames) - 1, _MAX_FRAMES).round().astype(int))
        return np.stack([np.asarray(frames[index].convert("RGB")) for index in indices])
    return None


def keep_array(trace: Trace, array: np.ndarray) -> TensorInfo:
    copy = np.array(array, order="C")  # torch takes neither read-only arrays nor negative strides
    if copy.dtype == np.bool_:
        copy = copy.view(np.uint8) != 0  # Pillow stores True as 255, and torch needs 1
    return trace.keep(torch.from_numpy(np.asarray(copy)), ESSENTIAL)
