"""Settles a request's size, without touching a pixel. Pipelines round sizes that they cannot make, without a word."""

import math
from typing import Any

import torch

from omni_core import InvalidRequestError
from omni_diffusers.pictures.decoding import Size
from omni_diffusers.prepare.meta_pipeline import Outline

Sides = dict[str, int]  # the width, the height, both or neither

_SIDES = ("width", "height")
_USUAL_AREA = 1024 * 1024
_NEVER_LARGE = 64 * 64  # pixels; a toy model's own size is no reason to shrink such a picture
_SAME_SHAPE = 0.05  # how far two aspect ratios may differ, relatively, before a picture looks squeezed
_BINNING = "use_resolution_binning"


def settle_size(
    outline: Outline, request: Any, picture: Size | None, arguments: dict[str, Any], on_grid: bool = True
) -> Sides:
    """The size that should come out, given that of the first input picture. `arguments` gains whatever makes it so.

    With `on_grid`, a size is refused unless it is a multiple of what the models seem to need.
    """
    wanted = asked_sides(request)
    if "width" not in outline.parameters:
        if picture is not None:
            return _size_of_scaled_input(outline, request, picture, arguments, on_grid)
        return _fixed_size(outline, wanted) if on_grid else wanted

    step = _step(outline, arguments)
    if picture and request.size == "auto":
        wanted = _size_from_picture(outline, request, picture, step, arguments)
    elif picture and not wanted and outline.frames_parameter:
        wanted = _unsqueezed_video_size(outline, picture, step, arguments)
    if not wanted:
        return _default_size(outline, picture, arguments)

    size = wanted
    if len(wanted) == 1:
        size = _default_size(outline, picture, arguments) | wanted
    if _scales_back_from_bins(outline, arguments):
        arguments |= size
        _check_scaling_back(outline, size, outline.dry_run(arguments))
        return size
    if on_grid:
        _check_multiples(outline, wanted, step)
    arguments |= size  # some pipelines drop one side unless they get both
    if "max_area" in outline.parameters:  # it would scale the size to this
        arguments.setdefault("max_area", math.prod(size.values()))
    if _BINNING in outline.parameters:  # it would make the nearest of its bins instead
        arguments.setdefault(_BINNING, False)
    settled = size | outline.dry_run(arguments)
    if settled != size:
        raise InvalidRequestError(f"{outline.name} would make {settled['width']}x{settled['height']}; ask for that")
    return size


def asked_sides(request: Any) -> Sides:
    """The sides that a request spells out."""
    wanted = {name: getattr(request, name) for name in _SIDES if getattr(request, name)}
    if request.size in (None, "auto"):
        return wanted
    given = dict(zip(_SIDES, map(int, request.size.split("x")), strict=True))
    if wanted.items() - given.items():
        raise InvalidRequestError(f"size {request.size} contradicts width and height")
    return given


def nearest_valid(value: int, step: int, offset: int = 0) -> str:
    """The valid numbers on either side of a value, for a message."""
    below = value - (value - offset) % step
    return " or ".join(str(valid) for valid in (below, below + step) if valid > 0)


def _fixed_size(outline: Outline, wanted: Sides) -> Sides:
    """For a pipeline that has no say in the size. Asking for that very size is fine."""
    sample = outline.config.get("sample_size")
    if sample is None or hasattr(outline.pipeline, "vae") or hasattr(outline.pipeline, "vqvae"):
        if wanted:
            raise InvalidRequestError(f"{outline.name} takes no width or height")
        return {}
    height, width = (sample, sample) if isinstance(sample, int) else sample
    size = {"width": width, "height": height}
    if wanted.items() - size.items():
        raise InvalidRequestError(f"{outline.name} makes {width}x{height} pictures only")
    return size


def _size_of_scaled_input(
    outline: Outline, request: Any, picture: Size, arguments: dict[str, Any], on_grid: bool
) -> Sides:
    """For a pipeline that takes its size from its input, which is therefore scaled beforehand."""
    step = _multiple(outline)
    size = _size_from_picture(outline, request, picture, step, arguments)
    if on_grid:
        _check_multiples(outline, size, step)
    outline.dry_run(arguments)
    return size


def _size_from_picture(outline: Outline, request: Any, picture: Size, step: int, arguments: dict[str, Any]) -> Sides:
    """The sides that were asked for, and otherwise the picture's. "auto" shrinks one that is large for the model."""
    wanted = asked_sides(request)
    if request.size == "auto" and not wanted:
        area = _default_area(outline, arguments)
        if math.prod(picture) > max(area, _NEVER_LARGE):
            picture = _with_area(picture, area)
    return _rounded_down(picture, step) | wanted


def _unsqueezed_video_size(outline: Outline, picture: Size, step: int, arguments: dict[str, Any]) -> Sides:
    """The default area in the first frame's shape. Empty if the default size has that shape, or is the only one."""
    default = outline.dry_run(arguments)
    if len(default) < 2 or outline.config.get("use_learned_positional_embeddings"):
        return {}
    if math.isclose(picture[0] / picture[1], default["width"] / default["height"], rel_tol=_SAME_SHAPE):
        return {}
    return _rounded_down(_with_area(picture, math.prod(default.values())), step)


def _with_area(size: Size, area: int) -> Size:
    scale = math.sqrt(area / math.prod(size))
    return round(size[0] * scale), round(size[1] * scale)


def _rounded_down(size: Size, step: int) -> Sides:
    return {name: max(side - side % step, step) for name, side in zip(_SIDES, size, strict=True)}


def _default_area(outline: Outline, arguments: dict[str, Any]) -> int:
    """The pixels of what the model makes when nothing suggests a size."""
    if "max_area" in outline.parameters:
        return arguments.get("max_area") or outline.default("max_area")
    if outline.default("width") and outline.default("height"):
        return outline.default("width") * outline.default("height")
    sample = outline.attribute("default_sample_size") or outline.config.get("sample_size")
    if sample:
        latent_area = sample**2 if isinstance(sample, int) else math.prod(sample)
        return latent_area * _vae_scale(outline) ** 2
    default = outline.dry_run(arguments)
    return math.prod(default.values()) if len(default) == 2 else _USUAL_AREA


def _default_size(outline: Outline, picture: Size | None, arguments: dict[str, Any]) -> Sides:
    """The size that the pipeline makes when it is given none, as far as it shows."""
    if _scales_back_from_bins(outline, arguments):
        return outline.dry_run(arguments | {_BINNING: False})
    size = outline.dry_run(arguments)
    if not size and picture and hasattr(outline.pipeline, "control_image_processor"):  # it keeps its picture's size
        return _rounded_down(picture, _multiple(outline))
    return size


def _scales_back_from_bins(outline: Outline, arguments: dict[str, Any]) -> bool:
    """Whether it denoises at the nearest size that it was trained on, and then scales to the one asked for."""
    if not arguments.get(_BINNING, outline.default(_BINNING)):
        return False
    return hasattr(_processor(outline), "resize_and_crop_tensor")


def _check_scaling_back(outline: Outline, size: Sides, binned: Sides) -> None:
    """For a few sizes, rounding leaves diffusers' scaled picture a pixel short, and it then crops nearly all away."""
    frames = (1,) if outline.frames_parameter else ()
    nothing = torch.empty(0, 1, *frames, binned["height"], binned["width"])
    made = _processor(outline).resize_and_crop_tensor(nothing, size["width"], size["height"])
    height, width = made.shape[-2:]
    if (width, height) != (size["width"], size["height"]):
        raise InvalidRequestError(
            f"{outline.name} would make {width}x{height} when it scales back from {binned['width']}x{binned['height']}"
            f"; ask for a slightly different size, or set {_BINNING} to false in extra_params"
        )


def _processor(outline: Outline) -> Any:
    return getattr(outline.pipeline, "image_processor", None) or getattr(outline.pipeline, "video_processor", None)


def _check_multiples(outline: Outline, sides: Sides, step: int) -> None:
    options = [f"{name} {nearest_valid(side, step)}" for name, side in sides.items() if side % step]
    if options:
        raise InvalidRequestError(f"{outline.name} needs sizes in multiples of {step}; use {', '.join(options)}")


def _vae_scale(outline: Outline) -> int:
    if hasattr(outline.pipeline, "movq"):  # Kandinsky's VAE
        return 2 ** (len(outline.pipeline.movq.config.block_out_channels) - 1)
    spatial = ("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_spatial_scale_factor")
    return outline.attribute(*spatial, "vae_scale_factor") or 1


def _multiple(outline: Outline) -> int:
    """What the models need each side to be a multiple of."""
    scale = _vae_scale(outline)
    if hasattr(outline.pipeline, "movq") and "width" in outline.parameters:  # it rounds up to the square of its scale
        return scale**2
    patch = outline.config.get("patch_size") or 1
    if not isinstance(patch, int):
        patch = patch[-1]
    processor = getattr(outline.pipeline, "image_processor", None)
    rounds_to = getattr(processor, "config", {}).get("vae_scale_factor", 1)
    return math.lcm(scale * patch, rounds_to)


def _step(outline: Outline, arguments: dict[str, Any]) -> int:
    """The pipeline's own check may ask for a coarser step than its models need."""
    multiple = _multiple(outline)
    if _BINNING in outline.parameters:  # any size would pass, as its bin does
        arguments = arguments | {_BINNING: False}
    for step in range(multiple, 257, multiple):
        try:
            outline.dry_run({**arguments, "width": step, "height": step})
        except InvalidRequestError:
            continue
        return step
    return multiple
