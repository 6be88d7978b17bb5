"""The calls that each pipeline is tried with. They are written as stock's arguments, and turned into requests."""

import inspect

from PIL import Image

from omni_core import ImageRequest, VideoRequest
from support.pictures import noise_picture
from sweeps.pipeline_family import family_of

FRAME_COUNTS = ("num_frames", "video_length", "frames")
PICTURES = ("image", "mask_image", "control_image", "control_mask", "conditioning_frames")
NEIGHBOUR = "another prompt and seed"
_USUAL = {"prompt": "a cat", "num_inference_steps": 2, "width": 32, "height": 32, "num_frames": 5}


def parameters_of(pipeline):
    return inspect.signature(pipeline.__call__).parameters


def is_video(pipeline):
    return any(name in parameters_of(pipeline) for name in FRAME_COUNTS)


def _call(pipeline, picture_size=None, **changes):
    """A small call, with those of the arguments that this pipeline takes. None leaves an argument out."""
    takes = parameters_of(pipeline)
    wanted = dict(_USUAL)
    if "strength" in takes and "image" in takes:
        wanted |= {"strength": 0.7, "num_inference_steps": 3}
    wanted |= family_of(type(pipeline).__name__).arguments | changes
    size = picture_size or (wanted["width"], wanted["height"])
    wanted |= dict.fromkeys(FRAME_COUNTS, wanted["num_frames"])
    if wanted["width"] and wanted["height"]:
        wanted["max_area"] = wanted["width"] * wanted["height"]
    pictures = {
        "image": noise_picture(1, size),
        "control_image": noise_picture(2, size),
        "mask_image": Image.linear_gradient("L").resize(size),
        "control_mask": Image.linear_gradient("L").resize(size),
        "conditioning_frames": [noise_picture(seed, size) for seed in range(wanted["num_frames"] or 16)],
    }
    return {name: value for name, value in (pictures | wanted).items() if name in takes and value is not None}


def inputs_for(pipeline):
    """The arguments of each call, by a name that says what is awkward about it."""
    takes = parameters_of(pipeline)
    family = family_of(type(pipeline).__name__)
    usual = _USUAL | family.arguments
    side, frames = usual["width"], usual["num_frames"]
    calls = {"plain": _call(pipeline), NEIGHBOUR: _call(pipeline, prompt="two big dogs")}

    def add(name, needs, **changes):
        if any(parameter in takes for parameter in needs):
            calls[name] = _call(pipeline, **changes)

    add("wide", ["width", "image"], width=2 * side, height=side)
    add("size off the grid", ["width", "image"], width=side + 8, height=side - 8)
    add("odd size", ["width", "image"], width=side + 4, height=side + 3)
    if family.small_default:
        # A video takes the shape of its first frame here, where stock would squeeze it.
        picture_size = (side, side) if is_video(pipeline) else (side + 16, side)
        add("own size", ["width", "image"], width=None, height=None, picture_size=picture_size)
    if "width" in takes:
        add("picture of another size", PICTURES, picture_size=(2 * side + 5, 2 * side))
    add("one frame", FRAME_COUNTS, num_frames=1)
    add("one frame more", FRAME_COUNTS, num_frames=frames + 1)
    add("twice as long", FRAME_COUNTS, num_frames=2 * frames - 1)
    if family.small_default:
        add("own frame count", FRAME_COUNTS, num_frames=None)
    add("timesteps", ["timesteps"], timesteps=[799, 499, 99], num_inference_steps=None)
    add("sigmas", ["sigmas"], sigmas=[1.0, 0.6, 0.2], num_inference_steps=None)
    add("negative prompt", ["negative_prompt"], negative_prompt="fog")
    add("empty negative prompt", ["negative_prompt"], negative_prompt="")
    add("guidance of 1", ["guidance_scale"], guidance_scale=1.0)
    for name in PICTURES:
        if name in takes:
            calls[f"no {name}"] = {key: value for key, value in calls["plain"].items() if key != name}
    return calls


def request_for(pipeline, arguments, seed):
    """The request that asks for what these arguments ask of stock."""
    kind = VideoRequest if is_video(pipeline) else ImageRequest
    renamed = {"mask_image": "mask", "control_mask": "mask", "conditioning_frames": "control_image"}
    renamed |= dict.fromkeys(FRAME_COUNTS, "num_frames")
    fields, extra = {}, {}
    for name, value in arguments.items():
        field = renamed.get(name, name)
        if field in kind.model_fields:
            fields[field] = value
        else:
            extra[name] = value
    return kind(**fields, extra_params=extra or None, seed=seed)
