"""Resolves the size of a request's output, without touching a pixel.

A pipeline silently rounds a size that it cannot make. The sizes that it can make are its grid: the multiples of a step
that follows from the VAE's scale and the denoiser's patch size.
"""

import math

import torch
from diffusers.image_processor import VaeImageProcessor

from omni_core import InvalidRequestError
from omni_diffusers.payload import Arguments, Size, VisualRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline, Sides

_USUAL_AREA = 1024 * 1024  # for a pipeline whose default size cannot be found
_NEVER_SHRUNK_AREA = 64 * 64  # a toy model's own size is no reason to shrink a picture this small
_ASPECT_TOLERANCE = 0.05  # how far two aspect ratios may differ, relatively, before a picture looks squeezed
_MAX_STEP = 256
# With this parameter on, a pipeline denoises at the nearest of the sizes that it was trained on, which it calls bins.
_BINNING = "use_resolution_binning"


def resolve_size(
    meta: MetaPipeline, request: VisualRequest, picture: Size | None, arguments: Arguments, on_grid: bool = True
) -> Sides:
    """Return the size that the output should have, and add to `arguments` what makes it so.

    `picture` is the size of the first input picture. With `on_grid`, a size that is off the grid is refused.
    """
    wanted = requested_sides(request)
    if "width" not in meta.parameters:
        if picture is not None:
            return _size_of_scaled_input(meta, request, picture, arguments, on_grid)
        if on_grid:
            return _fixed_size(meta, wanted)
        return wanted

    step = _accepted_step(meta, arguments)
    if picture and request.size == "auto":
        wanted = _size_from_picture(meta, request, picture, step, arguments)
    elif picture and not wanted and meta.frames_parameter:
        wanted = _unsqueezed_video_size(meta, picture, step, arguments)
    if not wanted:
        return _default_size(meta, picture, arguments)

    size = wanted
    if len(wanted) == 1:  # some pipelines drop one side unless they get both
        size = _default_size(meta, picture, arguments) | wanted
    if _scales_back_from_bins(meta, arguments):
        arguments.update(size)
        _check_scaling_back(meta, size, binned=meta.dry_run(arguments))
        return size
    if on_grid:
        _check_multiples(meta, wanted, step)
    _force_size(meta, size, arguments)
    return size


def requested_sides(request: VisualRequest) -> Sides:
    """The sides that a request gives, as `width` and `height` or as `size`."""
    sides = {}
    if request.width:
        sides["width"] = request.width
    if request.height:
        sides["height"] = request.height
    if request.size is None or request.size == "auto":
        return sides
    width, height = request.size.split("x")
    size = {"width": int(width), "height": int(height)}
    if not agrees_with(sides, size):
        raise InvalidRequestError(f"size {request.size} contradicts width and height; give only one of them")
    return size


def agrees_with(part: dict[str, int], whole: dict[str, int]) -> bool:
    """Whether `whole` has every value that `part` has."""
    return all(whole.get(name) == value for name, value in part.items())


def size_text(size: Sides) -> str:
    """A size as WIDTHxHEIGHT, for a message."""
    return f"{size['width']}x{size['height']}"


def nearest_valid(value: int, step: int, offset: int = 0) -> str:
    """The valid numbers on either side of a value, for a message. They are the multiples of `step`, plus `offset`."""
    below = value - (value - offset) % step
    return " or ".join(str(valid) for valid in (below, below + step) if valid > 0)


def _force_size(meta: MetaPipeline, size: Sides, arguments: Arguments) -> None:
    """Add the arguments that hold a pipeline to this size, and raise if it would choose another all the same."""
    arguments.update(size)
    if "max_area" in meta.parameters:  # it would scale the size to this area
        arguments.setdefault("max_area", math.prod(size.values()))
    if _BINNING in meta.parameters:  # it would make the nearest of its bins instead
        arguments.setdefault(_BINNING, False)
    chosen = size | meta.dry_run(arguments)
    if chosen != size:
        raise InvalidRequestError(f"{meta.name} would make {size_text(chosen)}; ask for that")


# Pipelines that take no width or height


def _fixed_size(meta: MetaPipeline, wanted: Sides) -> Sides:
    """The only size that a pipeline without `width` and without an input picture makes. It is empty if unknown."""
    sample_size = meta.denoiser_config.get("sample_size")
    denoises_latents = hasattr(meta.pipeline, "vae") or hasattr(meta.pipeline, "vqvae")
    if sample_size is None or denoises_latents:
        if wanted:
            raise InvalidRequestError(f"{meta.name} takes no width or height")
        return {}
    if isinstance(sample_size, int):
        sample_size = (sample_size, sample_size)
    height, width = sample_size
    size = {"width": width, "height": height}
    if not agrees_with(wanted, size):
        raise InvalidRequestError(f"{meta.name} makes {size_text(size)} pictures only")
    return size


def _size_of_scaled_input(
    meta: MetaPipeline, request: VisualRequest, picture: Size, arguments: Arguments, on_grid: bool
) -> Sides:
    """The size to scale the input picture to, for a pipeline whose output has the size of its input."""
    step = _grid_step(meta)
    size = _size_from_picture(meta, request, picture, step, arguments)
    if on_grid:
        _check_multiples(meta, size, step)
    meta.dry_run(arguments)  # for the pipeline's own checks of the other arguments
    return size


# Sizes that follow an input picture


def _size_from_picture(
    meta: MetaPipeline, request: VisualRequest, picture: Size, step: int, arguments: Arguments
) -> Sides:
    """The sides that were requested, and otherwise the picture's. "auto" shrinks one that is large for the model."""
    wanted = requested_sides(request)
    if request.size == "auto" and not wanted:
        area = _default_area(meta, arguments)
        if math.prod(picture) > max(area, _NEVER_SHRUNK_AREA):
            picture = _with_area(picture, area)
    return _rounded_down(picture, step) | wanted


def _unsqueezed_video_size(meta: MetaPipeline, picture: Size, step: int, arguments: Arguments) -> Sides:
    """The default area in the first frame's shape. It is empty if the default size has that shape or is fixed."""
    default = meta.dry_run(arguments)
    if len(default) < 2 or meta.denoiser_config.get("use_learned_positional_embeddings"):
        return {}
    width, height = picture
    if math.isclose(width / height, default["width"] / default["height"], rel_tol=_ASPECT_TOLERANCE):
        return {}
    return _rounded_down(_with_area(picture, math.prod(default.values())), step)


def _with_area(size: Size, area: int) -> Size:
    width, height = size
    scale = math.sqrt(area / (width * height))
    return round(width * scale), round(height * scale)


def _rounded_down(size: Size, step: int) -> Sides:
    width, height = size
    return {"width": max(width - width % step, step), "height": max(height - height % step, step)}


# Default sizes


def _default_area(meta: MetaPipeline, arguments: Arguments) -> int:
    """The pixels of what the model makes when nothing suggests a size."""
    if "max_area" in meta.parameters:
        return arguments.get("max_area") or meta.default("max_area")
    if meta.default("width") and meta.default("height"):
        return meta.default("width") * meta.default("height")
    sample_size = meta.first_attribute("default_sample_size") or meta.denoiser_config.get("sample_size")
    if sample_size:
        latent_area = sample_size**2 if isinstance(sample_size, int) else math.prod(sample_size)
        return latent_area * _vae_scale(meta) ** 2
    default = meta.dry_run(arguments)
    if len(default) == 2:
        return math.prod(default.values())
    return _USUAL_AREA


def _default_size(meta: MetaPipeline, picture: Size | None, arguments: Arguments) -> Sides:
    """The size that the pipeline makes when it is given none, as far as a dry run shows it."""
    if _scales_back_from_bins(meta, arguments):
        return meta.dry_run(arguments | {_BINNING: False})
    size = meta.dry_run(arguments)
    if not size and picture and hasattr(meta.pipeline, "control_image_processor"):  # it keeps its picture's size
        return _rounded_down(picture, _grid_step(meta))
    return size


# Pipelines with bins


def _scales_back_from_bins(meta: MetaPipeline, arguments: Arguments) -> bool:
    """Whether the pipeline denoises at the size of a bin, and then scales the picture to the requested size."""
    if not arguments.get(_BINNING, meta.default(_BINNING)):
        return False
    return hasattr(_output_processor(meta), "resize_and_crop_tensor")


def _check_scaling_back(meta: MetaPipeline, size: Sides, binned: Sides) -> None:
    """Refuse one of the few sizes for which diffusers' scaled picture is a pixel short, and is then mostly cropped."""
    shape = [0, 1, binned["height"], binned["width"]]  # an empty batch, so that nothing is computed
    if meta.frames_parameter:
        shape.insert(2, 1)
    scaled = _output_processor(meta).resize_and_crop_tensor(torch.empty(shape), size["width"], size["height"])
    height, width = scaled.shape[-2:]
    if (width, height) != (size["width"], size["height"]):
        raise InvalidRequestError(
            f"{meta.name} would make {width}x{height} when it scales back from {size_text(binned)}; "
            f"ask for a slightly different size, or set {_BINNING} to false in extra_params"
        )


def _output_processor(meta: MetaPipeline) -> VaeImageProcessor:
    return getattr(meta.pipeline, "image_processor", None) or getattr(meta.pipeline, "video_processor", None)


# The grid


def _check_multiples(meta: MetaPipeline, sides: Sides, step: int) -> None:
    options = [f"{name} {nearest_valid(side, step)}" for name, side in sides.items() if side % step]
    if options:
        raise InvalidRequestError(f"{meta.name} needs sizes in multiples of {step}; use {', '.join(options)}")


def _vae_scale(meta: MetaPipeline) -> int:
    """How many pixels, along one side, the VAE makes of each latent."""
    if hasattr(meta.pipeline, "movq"):  # Kandinsky's VAE
        return 2 ** (len(meta.pipeline.movq.config.block_out_channels) - 1)
    names = (
        "vae_scale_factor_spatial",
        "vae_spatial_compression_ratio",
        "vae_spatial_scale_factor",
        "vae_scale_factor",
    )
    return meta.first_attribute(*names) or 1


def _grid_step(meta: MetaPipeline) -> int:
    """What the models need each side to be a multiple of."""
    scale = _vae_scale(meta)
    if hasattr(meta.pipeline, "movq") and "width" in meta.parameters:  # Kandinsky rounds up to the square of its scale
        return scale**2
    patch_size = meta.denoiser_config.get("patch_size") or 1
    if not isinstance(patch_size, int):  # a video's is in frames, height and width
        patch_size = patch_size[-1]
    processor = getattr(meta.pipeline, "image_processor", None)
    processor_step = getattr(processor, "config", {}).get("vae_scale_factor", 1)
    return math.lcm(scale * patch_size, processor_step)


def _accepted_step(meta: MetaPipeline, arguments: Arguments) -> int:
    """The smallest multiple of the grid's step that the pipeline's own check accepts. That check may be stricter."""
    grid_step = _grid_step(meta)
    if _BINNING in meta.parameters:  # with it on, any size would pass, because its bin does
        arguments = arguments | {_BINNING: False}
    for step in range(grid_step, _MAX_STEP + 1, grid_step):
        try:
            meta.dry_run(arguments | {"width": step, "height": step})
        except InvalidRequestError:
            continue
        return step
    return grid_step
