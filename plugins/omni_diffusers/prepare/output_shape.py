"""Settles the size and frame count of a request's output: by a rehearsal where that can tell, else by the grid."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omni_core import InvalidRequestError
from omni_diffusers.pictures.decoding import Size
from omni_diffusers.prepare.frames import check_frame_grid
from omni_diffusers.prepare.meta_pipeline import Outline
from omni_diffusers.prepare.rehearsal import Rehearsals, with_blank_pictures
from omni_diffusers.prepare.sizes import asked_sides, settle_size

# The rules of the grid are known to be right for these, so their requests are spared the time that a rehearsal takes.
_WELL_KNOWN = re.compile(
    r"(DDPM|StableDiffusionInstructPix2Pix|FluxKontext|QwenImageEditPlus|Wan|WanImageToVideo"
    r"|(StableDiffusion|StableDiffusionXL|StableDiffusion3|Flux|QwenImage)(Img2Img|Inpaint)?)Pipeline"
)
_COARSE_GRID = 64

CheckLimits = Callable[[dict[str, int]], None]  # raises if the request would be too costly with these fields


@dataclass(frozen=True)
class OutputShape:
    fields: dict[str, int]  # the request's width, height and num_frames, as far as they are known
    arguments: dict[str, Any]  # the pipeline's, with whatever makes it so
    input_size: Size | None = None  # what to scale the input pictures to, for a pipeline that takes its size from them

    def size(self) -> Size | None:
        if "width" in self.fields and "height" in self.fields:
            return self.fields["width"], self.fields["height"]
        return None


class OutputShapes:
    def __init__(self, outlines: list[Outline], vae_tiling: bool) -> None:
        self._rehearsals: Rehearsals | None = None
        if not all(_WELL_KNOWN.fullmatch(outline.name) for outline in outlines):
            self._rehearsals = Rehearsals(outlines[0].pipeline, vae_tiling)

    def settle(
        self, outline: Outline, request: Any, picture: Size | None, arguments: dict[str, Any], check_limits: CheckLimits
    ) -> OutputShape:
        """Raise if the pipeline would fail, or make another shape than the request spells out."""
        rehearsals = self._rehearsals_for(outline)
        if rehearsals:
            with suppress(InvalidRequestError):  # the grid's message says more
                shape = _as_given(rehearsals, outline, request, picture, dict(arguments), check_limits)
                if shape:
                    return shape
        shape = _on_the_grid(outline, request, picture, dict(arguments))
        check_limits(shape.fields)
        if rehearsals:
            return _confirmed(rehearsals, outline, request, shape)
        return shape

    def may_run_without_image(self, outline: Outline) -> bool:
        return "image" not in outline.required and self._rehearsals_for(outline) is not None

    def runs_without_image(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> bool:
        """Many pipelines that need an image still have None as its default, so it takes a rehearsal to tell."""
        assert self._rehearsals is not None
        own_shape = {name: value for name, value in arguments.items() if name != outline.frames_parameter}
        for trial in (arguments | asked_sides(request), own_shape):
            if self._rehearsals.forecast(outline, request, trial).shape:
                return True
        return False

    def _rehearsals_for(self, outline: Outline) -> Rehearsals | None:
        return None if _WELL_KNOWN.fullmatch(outline.name) else self._rehearsals


def _as_given(
    rehearsals: Rehearsals,
    outline: Outline,
    request: Any,
    picture: Size | None,
    arguments: dict[str, Any],
    check_limits: CheckLimits,
) -> OutputShape | None:
    """The shape, if the pipeline makes what was asked for from the pictures as they are, on its grid or off it."""
    size_follows_picture = picture is not None and "width" not in outline.parameters
    if size_follows_picture and request.size == "auto":
        return None
    size = settle_size(outline, request, picture, arguments, on_grid=False)
    check_limits(size)
    forecast = rehearsals.forecast(outline, request, arguments)
    if forecast.shape and _asked_shape(request).items() <= forecast.shape.items():
        return OutputShape(forecast.shape, arguments)
    if size_follows_picture and not (forecast.failure or _asked_shape(request)):
        return OutputShape(size, arguments)
    return None


def _on_the_grid(outline: Outline, request: Any, picture: Size | None, arguments: dict[str, Any]) -> OutputShape:
    check_frame_grid(outline, arguments)
    size = settle_size(outline, request, picture, arguments)
    if picture is None or "width" in outline.parameters:
        return OutputShape(size, arguments)
    return OutputShape(size, arguments, (size["width"], size["height"]))


def _asked_shape(request: Any) -> dict[str, int]:
    shape = asked_sides(request)
    if getattr(request, "num_frames", None):
        shape["num_frames"] = request.num_frames
    return shape


def _confirmed(rehearsals: Rehearsals, outline: Outline, request: Any, shape: OutputShape) -> OutputShape:
    arguments = shape.arguments
    if shape.input_size:
        arguments = _with_size(outline, arguments, shape.input_size)
    forecast = rehearsals.forecast(outline, request, arguments)
    if forecast.failure:
        message = f"{outline.name} would fail on this request ({forecast.failure})"
        for remedy, trial in _remedies(outline, arguments, shape.size()).items():
            if rehearsals.works(outline, request, trial):
                raise InvalidRequestError(f"{message}; it works {remedy}")
        raise InvalidRequestError(message)

    made = _asked_shape(request) | forecast.shape
    asked = made | _asked_shape(request)
    if made.get("num_frames") != asked.get("num_frames"):
        raise InvalidRequestError(f"{outline.name} would make {made['num_frames']} frames, not {asked['num_frames']}")
    if made != asked:
        sizes = "{width}x{height}".format(**made), "{width}x{height}".format(**asked)
        raise InvalidRequestError(f"{outline.name} would make {sizes[0]}, not {sizes[1]}")
    return OutputShape(shape.fields | forecast.shape, shape.arguments, shape.input_size)


def _remedies(outline: Outline, arguments: dict[str, Any], size: Size | None) -> dict[str, dict[str, Any]]:
    """Changed calls that are worth trying after a failure, by the words that describe the change."""

    def without(*names: str) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name not in names}

    remedies = {f"without {name}": without(name) for name in ("timesteps", "sigmas") if name in arguments}
    if outline.frames_parameter in arguments:
        remedies["with its default num_frames"] = without(outline.frames_parameter)
    if size:
        width, height = (max(side - side % _COARSE_GRID, _COARSE_GRID) for side in size)
        remedies[f"at {width}x{height}"] = _with_size(outline, arguments, (width, height))
    if "width" in arguments:
        remedies["at its default size"] = without("width", "height")
    return remedies


def _with_size(outline: Outline, arguments: dict[str, Any], size: Size) -> dict[str, Any]:
    if "width" in outline.parameters:
        return arguments | {"width": size[0], "height": size[1]}
    return {name: with_blank_pictures(value, size) for name, value in arguments.items()}
