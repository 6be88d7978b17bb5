"""Resolves the shape of a request's output, which is its size and its frame count.

The rules of the grid in `sizes.py` and `frames.py` are known to be right for a few classes. For any other class, a
meta run decides, and the grid is the fallback where that tells nothing. `shape_inference.py` explains meta runs.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from omni_core import InvalidRequestError
from omni_diffusers.payload import Arguments, Size, VisualRequest, num_frames_of
from omni_diffusers.prepare.frames import check_frame_grid
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
from omni_diffusers.prepare.shape_inference import Shape, ShapeInference, with_blank_pictures
from omni_diffusers.prepare.sizes import agrees_with, requested_sides, resolve_size, size_text

# The grid is known to be right for these classes, so their requests are spared the time that a meta run takes.
_KNOWN_GRID = re.compile(
    r"(DDPM|StableDiffusionInstructPix2Pix|FluxKontext|QwenImageEditPlus|Wan|WanImageToVideo"
    r"|(StableDiffusion|StableDiffusionXL|StableDiffusion3|Flux|QwenImage)(Img2Img|Inpaint)?)Pipeline"
)
_COARSE_STEP = 64  # nearly every model takes sizes that are multiples of this

CheckShape = Callable[[Shape], None]  # raises if the request would be over a limit with this shape


@dataclass(frozen=True)
class OutputShape:
    """The shape that a request's output will have, and how to get it."""

    fields: Shape  # as far as it is known
    arguments: Arguments  # the pipeline's, with those that set the shape
    input_size: Size | None = None  # what to scale the input pictures to, for a pipeline that takes its size from them

    def size(self) -> Size | None:
        if "width" in self.fields and "height" in self.fields:
            return self.fields["width"], self.fields["height"]
        return None


class ShapeResolver:
    """Resolves shapes for all the pipelines of one model."""

    def __init__(self, pipelines: list[MetaPipeline], vae_tiling: bool) -> None:
        self._inference: ShapeInference | None = None
        if not all(_KNOWN_GRID.fullmatch(meta.name) for meta in pipelines):
            self._inference = ShapeInference(pipelines[0].pipeline, vae_tiling)

    def resolve(
        self,
        meta: MetaPipeline,
        request: VisualRequest,
        picture: Size | None,
        arguments: Arguments,
        check_shape: CheckShape,
    ) -> OutputShape:
        """Return the output's shape, given the size of the first input picture.

        This raises if the pipeline would fail, or would make another shape than the request gives.
        """
        inference = self._inference_for(meta)
        if inference:
            with suppress(InvalidRequestError):  # the grid's message says more
                shape = _shape_as_given(inference, meta, request, picture, dict(arguments), check_shape)
                if shape:
                    return shape
        shape = _shape_on_grid(meta, request, picture, dict(arguments))
        check_shape(shape.fields)
        if inference:
            return _confirm(inference, meta, request, shape)
        return shape

    def may_run_without_image(self, meta: MetaPipeline) -> bool:
        """Whether a pipeline that takes an image might do without one. `runs_without_image` can then tell."""
        return "image" not in meta.required_parameters and self._inference_for(meta) is not None

    def runs_without_image(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> bool:
        """Whether a meta run with no image succeeds. Many pipelines that need one still have None as its default."""
        assert self._inference is not None
        as_requested = arguments | requested_sides(request)
        with_default_shape = _without(arguments, meta.frames_parameter)
        return any(self._inference.infer(meta, request, trial).shape for trial in (as_requested, with_default_shape))

    def _inference_for(self, meta: MetaPipeline) -> ShapeInference | None:
        if _KNOWN_GRID.fullmatch(meta.name):
            return None
        return self._inference


def _shape_as_given(
    inference: ShapeInference,
    meta: MetaPipeline,
    request: VisualRequest,
    picture: Size | None,
    arguments: Arguments,
    check_shape: CheckShape,
) -> OutputShape | None:
    """The shape, if the pipeline makes what was requested from the pictures as they are, on its grid or off it."""
    size_follows_picture = picture is not None and "width" not in meta.parameters
    if size_follows_picture and request.size == "auto":
        return None
    size = resolve_size(meta, request, picture, arguments, on_grid=False)
    check_shape(size)

    requested = _requested_shape(request)
    inferred = inference.infer(meta, request, arguments)
    if inferred.shape and agrees_with(requested, inferred.shape):
        return OutputShape(inferred.shape, arguments)
    if size_follows_picture and not inferred.failure and not requested:
        return OutputShape(size, arguments)
    return None


def _shape_on_grid(
    meta: MetaPipeline, request: VisualRequest, picture: Size | None, arguments: Arguments
) -> OutputShape:
    check_frame_grid(meta, arguments)
    size = resolve_size(meta, request, picture, arguments)
    if picture is None or "width" in meta.parameters:
        return OutputShape(size, arguments)
    return OutputShape(size, arguments, input_size=(size["width"], size["height"]))


def _requested_shape(request: VisualRequest) -> Shape:
    shape = requested_sides(request)
    num_frames = num_frames_of(request)
    if num_frames:
        shape["num_frames"] = num_frames
    return shape


def _confirm(inference: ShapeInference, meta: MetaPipeline, request: VisualRequest, shape: OutputShape) -> OutputShape:
    """Check a shape that is on the grid. Raise if its meta run fails or makes another shape than was requested."""
    arguments = shape.arguments
    if shape.input_size:
        arguments = _with_size(meta, arguments, shape.input_size)
    inferred = inference.infer(meta, request, arguments)
    if inferred.failure:
        message = f"{meta.name} would fail on this request ({inferred.failure})"
        for remedy, trial in _remedies(meta, arguments, shape.size()).items():
            if inference.works(meta, request, trial):
                raise InvalidRequestError(f"{message}; it works {remedy}")
        raise InvalidRequestError(message)

    # Each of the two is completed from the other, so that only what both of them state can differ.
    requested = _requested_shape(request)
    made = requested | inferred.shape
    wanted = inferred.shape | requested
    if made.get("num_frames") != wanted.get("num_frames"):
        raise InvalidRequestError(f"{meta.name} would make {made['num_frames']} frames, not {wanted['num_frames']}")
    if made != wanted:
        raise InvalidRequestError(f"{meta.name} would make {size_text(made)}, not {size_text(wanted)}")
    return OutputShape(shape.fields | inferred.shape, shape.arguments, shape.input_size)


def _remedies(meta: MetaPipeline, arguments: Arguments, size: Size | None) -> dict[str, Arguments]:
    """The changed calls that are worth trying after a failure, by the words that describe the change."""
    remedies = {}
    for name in ("timesteps", "sigmas"):
        if name in arguments:
            remedies[f"without {name}"] = _without(arguments, name)
    if meta.frames_parameter in arguments:
        remedies["with its default num_frames"] = _without(arguments, meta.frames_parameter)
    if size:
        width, height = (max(side - side % _COARSE_STEP, _COARSE_STEP) for side in size)
        remedies[f"at {width}x{height}"] = _with_size(meta, arguments, (width, height))
    if "width" in arguments:
        remedies["at its default size"] = _without(arguments, "width", "height")
    return remedies


def _without(arguments: Arguments, *names: str | None) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


def _with_size(meta: MetaPipeline, arguments: Arguments, size: Size) -> Arguments:
    """The arguments for a meta run at another size. A pipeline that takes no width gets pictures of that size."""
    if "width" in meta.parameters:
        width, height = size
        return arguments | {"width": width, "height": height}
    return with_blank_pictures(arguments, size)
