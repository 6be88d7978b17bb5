"""Settles a request's size and frame count. Pipelines round those that they cannot make, without a word."""

import math
from typing import Any

from PIL import Image

from omni_core import InvalidRequestError, VideoRequest
from omni_diffusers._outline import Outline

_USUAL_FPS = 24
_SIDES = ("width", "height")


def settle_size(outline: Outline, request: Any, arguments: dict[str, Any]) -> dict[str, int]:
    """The size that will come out. `arguments` gains whatever makes it so."""
    wanted = {name: side for name in _SIDES if (side := getattr(request, name))}
    if request.size and request.size != "auto":
        given = dict(zip(_SIDES, map(int, request.size.split("x")), strict=True))
        if wanted.items() - given.items():
            raise InvalidRequestError(f"size {request.size} contradicts width and height")
        wanted = given
    picture, takes_size = request.image[0] if request.image else None, "width" in outline.parameters
    if not takes_size and not picture:
        return _fixed_size(outline, wanted)
    step = _step(outline, arguments) if takes_size else _multiple(outline)
    if picture and (not takes_size or request.size == "auto"):
        own = {name: max(side - side % step, step) for name, side in zip(_SIDES, picture.size, strict=True)}
        wanted = own | wanted
    if not wanted:
        return outline.dry_run(arguments)
    if options := [f"{name} {_neighbours(side, step)}" for name, side in wanted.items() if side % step]:
        raise InvalidRequestError(f"{outline.name} needs sizes in multiples of {step}; use {', '.join(options)}")
    if not takes_size:
        for name in arguments.keys() & {"image", "mask_image"}:
            arguments[name] = arguments[name].resize((wanted["width"], wanted["height"]), Image.Resampling.LANCZOS)
        outline.dry_run(arguments)
        return wanted
    size = wanted if len(wanted) == 2 else outline.dry_run(arguments) | wanted
    arguments |= size  # some pipelines drop one side unless they get both
    if "max_area" in outline.parameters:  # it would scale the size to this
        arguments.setdefault("max_area", math.prod(size.values()))
    if (settled := size | outline.dry_run(arguments)) != size:
        raise InvalidRequestError(f"{outline.name} would make {settled['width']}x{settled['height']}; ask for that")
    return size


def _fixed_size(outline: Outline, wanted: dict[str, int]) -> dict[str, int]:
    """For a pipeline that has no say in the size. Asking for that very size is fine."""
    sample = outline.config.get("sample_size")
    if sample is None or hasattr(outline.pipeline, "vae") or hasattr(outline.pipeline, "vqvae"):
        if wanted:
            raise InvalidRequestError(f"{outline.name} takes no width or height")
        return {}
    height, width = (sample, sample) if isinstance(sample, int) else sample
    if wanted.items() - (size := {"width": width, "height": height}).items():
        raise InvalidRequestError(f"{outline.name} makes {width}x{height} pictures only")
    return size


def _multiple(outline: Outline) -> int:
    scale = outline.attribute("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor") or 1
    patch = outline.config.get("patch_size") or 1
    processor = getattr(outline.pipeline, "image_processor", None)
    rounds_to = getattr(processor, "config", {}).get("vae_scale_factor", 1)
    return math.lcm(scale * (patch if isinstance(patch, int) else patch[-1]), rounds_to)


def _step(outline: Outline, arguments: dict[str, Any]) -> int:
    """The pipeline's own check may ask for a coarser step than its models need."""
    multiple = _multiple(outline)
    for step in range(multiple, 257, multiple):
        try:
            outline.dry_run({**arguments, "width": step, "height": step})
        except InvalidRequestError:
            continue
        return step
    return multiple


def _neighbours(value: int, step: int, offset: int = 0) -> str:
    below = value - (value - offset) % step
    return " or ".join(str(valid) for valid in (below, below + step) if valid > 0)


def settle_frames(outline: Outline, request: VideoRequest, arguments: dict[str, Any]) -> dict[str, Any]:
    rate = next((name for name in ("fps", "frame_rate") if name in outline.parameters), None)
    fps = request.fps or outline.default(rate or "") or _USUAL_FPS
    if rate and request.fps:
        arguments[rate] = request.fps
    step = outline.attribute("vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1
    frames = request.num_frames
    if frames is None and request.seconds:
        frames = round((request.seconds * fps - 1) / step) * step + 1
    if frames is not None:
        frames = arguments["num_frames"] = max(frames, 1)
        if (frames - 1) % step:
            options = _neighbours(frames, step, 1)
            raise InvalidRequestError(f"{outline.name} makes {step}k + 1 frames; use num_frames {options}")
    return {"num_frames": frames or outline.default("num_frames"), "fps": fps}
