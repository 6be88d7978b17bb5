"""Infers whether a call would fail, and what shape it would make, from a *meta run*: a run without weights.

No signature says which sizes, frame counts and schedules a pipeline can take. Only its own code does. A meta run of a
large model takes a second or two of one core, so its result is cached. It tells nothing if the model branches on its
own values, as HiDream's experts do, if the model compiles its attention, or if the input pictures are very large.
"""

import copy
import hashlib
import threading
from dataclasses import dataclass, field

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_core.sdk import private_draws
from omni_diffusers.model.components import (
    denoisers_of,
    modules_of,
    private_copy,
    replace_component,
    with_inner_pipelines,
)
from omni_diffusers.model.samplers import make_scheduler
from omni_diffusers.model.shared_state import SharedState
from omni_diffusers.payload import Arguments, Size, VisualRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
from omni_diffusers.prepare.shapes_only import Finished, ShapesOnly, Undecidable

Shape = dict[str, int]  # width, height and num_frames, or some of them

_MAX_CACHED_RESULTS = 1024
_MAX_SIDE = 8192  # the pixels along one side, or the frames, of a meta run
_MAX_INPUT_PIXELS = 2**22  # even in a meta run, a pipeline scales and converts its input pictures for real


@dataclass(frozen=True)
class InferredShape:
    """What a call would do. Both fields are empty if only a real run can tell."""

    shape: Shape = field(default_factory=dict)
    failure: str | None = None


class ShapeInference:
    """Makes meta runs of all the pipelines of one model, and caches their results."""

    def __init__(self, pipeline: DiffusionPipeline, vae_tiling: bool) -> None:
        self._lock = threading.Lock()  # pipelines change their modules as they run, so one runs at a time
        self._results: dict[bytes, InferredShape] = {}
        self._mode = ShapesOnly()
        # A pipeline switches its tokenizers' truncation, while other threads count tokens with the originals.
        self._tokenizers = {
            name: copy.deepcopy(part) for name, part in pipeline.components.items() if part and "tokenizer" in name
        }
        for module in modules_of(pipeline).values():
            module.eval().float()
            if vae_tiling and hasattr(module, "use_tiling"):
                vars(module)["use_tiling"] = True
        self._shared_state = SharedState(pipeline)
        for denoiser in denoisers_of(pipeline).values():
            denoiser.register_forward_pre_hook(self._note_denoising)

    def infer(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> InferredShape:
        """What the pipeline would do with these arguments.

        Requests that differ only in their prompts, steps and guidance share one shortened meta run. If that fails,
        the shortening may be the cause, so only a failure of the call itself counts.
        """
        with_short_prompts = _with_short_prompts(arguments)
        for shortened in (_with_two_steps(meta, with_short_prompts), with_short_prompts):
            inferred = self._cached_run(meta, request, shortened)
            if not inferred.failure:
                return inferred
        return self._cached_run(meta, request, arguments)

    def works(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> bool:
        """Whether a shortened meta run gets to its end."""
        shortened = _with_two_steps(meta, _with_short_prompts(arguments))
        return bool(self._cached_run(meta, request, shortened).shape)

    def _cached_run(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> InferredShape:
        # A meta run depends only on the mode and the size of a picture.
        described = sorted(tree_map_only(Image.Image, lambda picture: (picture.mode, picture.size), arguments).items())
        key = hashlib.sha256(repr((meta.name, request.sampler, described)).encode()).digest()
        inferred = self._results.get(key)
        if inferred is None:
            inferred = self._meta_run(meta, request, arguments)
            if len(self._results) >= _MAX_CACHED_RESULTS:
                self._results.clear()
            self._results[key] = inferred
        return inferred

    def _meta_run(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> InferredShape:
        if _is_too_large(meta, arguments):
            return InferredShape()
        pipeline = self._private_pipeline(meta, request)
        arguments = with_blank_pictures(arguments)
        with self._lock:
            self._mode = ShapesOnly()
            try:
                with torch.no_grad(), private_draws(), self._mode:
                    pipeline(**arguments, output_type=meta.output_type)
            except Finished as finished:
                return _shape_of(meta, finished.shape)
            except (Undecidable, TorchDynamoException):  # a part that must be compiled cannot run under the mode
                pass
            except Exception as error:
                return InferredShape(failure=f"{type(error).__name__}: {error!s:.300}")
            finally:
                self._shared_state.restore_vae()
                self._shared_state.restore_denoisers()
        return InferredShape()

    def _private_pipeline(self, meta: MetaPipeline, request: VisualRequest) -> DiffusionPipeline:
        pipeline = private_copy(meta.pipeline)
        for part in with_inner_pipelines(pipeline):
            part.set_progress_bar_config(disable=True)
        for name, tokenizer in self._tokenizers.items():
            if name in vars(pipeline):
                replace_component(pipeline, name, tokenizer)
        if request.sampler:
            replace_component(pipeline, "scheduler", make_scheduler(pipeline, request.sampler, request.flow_shift))
        return pipeline

    def _note_denoising(self, denoiser: torch.nn.Module, inputs: object) -> None:
        self._mode.has_denoised = True


def with_blank_pictures(arguments: Arguments, size: Size | None = None) -> Arguments:
    """The arguments with a white picture in place of each of their own. It has the same size, unless one is given."""
    return tree_map_only(Image.Image, lambda picture: Image.new(picture.mode, size or picture.size, "white"), arguments)


def _shape_of(meta: MetaPipeline, decoded_shape: torch.Size) -> InferredShape:
    num_frames, height, width, channels = decoded_shape
    if channels not in (1, 3, 4):
        return InferredShape(failure=f"its output has {channels} channels, which no picture has")
    shape = {"width": width, "height": height}
    if meta.frames_parameter:
        shape["num_frames"] = num_frames
    return InferredShape(shape)


def _with_short_prompts(arguments: Arguments) -> Arguments:
    """The arguments with one letter for each prompt, and with one fixed scale for any guidance that is on."""
    shortened = dict(arguments)
    for name in ("prompt", "negative_prompt"):
        if shortened.get(name):
            shortened[name] = "a"
    for name in ("guidance_scale", "true_cfg_scale"):
        if shortened.get(name, 0) > 1:
            shortened[name] = 2.0
    return shortened


def _with_two_steps(meta: MetaPipeline, arguments: Arguments) -> Arguments:
    """The arguments with two steps in each loop, unless they list their own timesteps or sigmas."""
    shortened = dict(arguments)
    for name in meta.parameters:
        if name.endswith("num_inference_steps"):
            shortened[name] = 2
    if "timesteps" in shortened or "sigmas" in shortened:
        del shortened["num_inference_steps"]
    if "strength" in meta.parameters:  # a lower one could leave neither of the steps
        shortened["strength"] = 1.0
    return shortened


def _is_too_large(meta: MetaPipeline, arguments: Arguments) -> bool:
    """Whether even a meta run of this call would take much time or memory."""
    width = arguments.get("width", 1)
    height = arguments.get("height", 1)
    num_frames = arguments.get(meta.frames_parameter or "num_frames", 1)
    if max(width, height, num_frames) > _MAX_SIDE:
        return True

    pictures = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Image.Image)]
    pixels = sum(max(picture.width * picture.height, width * height) for picture in pictures)
    return pixels > _MAX_INPUT_PIXELS
