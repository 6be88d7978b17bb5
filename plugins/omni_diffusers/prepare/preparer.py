"""Turns a request into a pipeline's arguments, and refuses what the pipeline would reject, change or ignore."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL import Image, ImageOps

from omni_core import Cost, ImageRequest, InvalidRequestError, Prepared, Preparer, PreparerSpec, VideoRequest
from omni_core.sdk import prefix_over_limit
from omni_diffusers.model.loading import load_skeleton
from omni_diffusers.model.lora import adapter_names
from omni_diffusers.model.samplers import check_custom_schedule, make_scheduler
from omni_diffusers.model.tasks import EDIT, GENERATE, INPAINT, tasks_of
from omni_diffusers.pictures.decoding import Size
from omni_diffusers.pictures.inputs import (
    check_scaling,
    decode_pictures,
    estimate_memory,
    for_the_result,
    open_pictures,
    scale_pictures,
)
from omni_diffusers.prepare.extra_params import check_costs, check_extra_params
from omni_diffusers.prepare.frames import settle_frames
from omni_diffusers.prepare.meta_pipeline import Outline
from omni_diffusers.prepare.output_shape import CheckLimits, OutputShapes
from omni_diffusers.prepare.servable import check_inputs_can_be_given, check_makes_pictures
from omni_diffusers.settings import PipelineSettings

_FIELDS = ("prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale", "strength")
_NOT_IN_METADATA = {"request_id", "priority", "n", "image", "mask", "control_image"}
_INPUTS = {GENERATE: "no image", EDIT: "an image", INPAINT: "an image with a mask"}


@dataclass(frozen=True)
class Plan:
    task: str
    arguments: dict[str, Any]
    asked: dict[str, Any]  # without the defaults: one that is spelled out may be one that the model would ignore
    output_type: str
    overlay_size: Size | None  # of the input picture, if the pipeline pastes what it makes into that


class PipelinePreparer(Preparer):
    thread_safe = True

    def __init__(self, spec: PreparerSpec) -> None:
        pipeline = load_skeleton(spec.model, spec.settings)
        self._settings = spec.settings.section(PipelineSettings)
        self.check_limits = spec.check_limits
        check_makes_pictures(pipeline)
        self._outlines = {task: Outline(view) for task, view in tasks_of(pipeline).items()}
        own = next(outline for outline in self._outlines.values() if outline.pipeline is pipeline)
        check_inputs_can_be_given(own)
        self.request_type = VideoRequest if own.frames_parameter else ImageRequest
        self._shapes = OutputShapes(list(self._outlines.values()), self._settings.vae_use_tiling)

    def memory_needed(self, request: Any) -> int:
        return estimate_memory(request)

    def prepare(self, request: Any) -> Prepared:
        if not self._uses_stock_name(request):
            return self._prepare(request)
        prepared = self._prepare(_swap_picture_fields(request))
        return replace(prepared, request=_swap_picture_fields(prepared.request))

    def _prepare(self, request: Any) -> Prepared:
        task = self._choose_task(request)
        outline = self._outlines[task]
        outline.pictures.check_counts(len(request.image or ()), len(request.control_image or ()))
        self._check_lora(request)
        if request.negative_prompt == "" and "negative_prompt" not in outline.parameters:
            request = request.model_copy(update={"negative_prompt": None})  # forms send their empty boxes too

        given = _given_fields(outline, request)
        extra_params = check_extra_params(outline, request.extra_params or {}, self.request_type.model_fields)
        asked = request.model_dump(mode="json", exclude_none=True, exclude=_NOT_IN_METADATA)
        arguments = given | extra_params
        _check_required(outline, arguments)
        filled = {name: outline.default(name) for name in _FIELDS if outline.default(name) is not None} | given
        _settle_guidance(outline, arguments, filled)
        filled["num_inference_steps"] = _check_schedule(outline, request, arguments, filled)
        if request.extra_params is not None:
            filled["extra_params"] = extra_params
        if isinstance(request, VideoRequest):
            filled |= settle_frames(outline, request, arguments)
        settled = request.model_copy(update=filled)
        self.check_limits(settled)
        check_costs(settled, self.check_limits)
        for name in ("prompt", "negative_prompt"):
            _check_length(outline, name, arguments)
        if task == EDIT and not request.image and not self._shapes.runs_without_image(outline, request, arguments):
            raise self._wrong_pictures(request, GENERATE)

        def check_limits(shape: dict[str, int]) -> None:
            self.check_limits(settled.model_copy(update=shape))

        request = settled.model_copy(update=self._settle_shape_and_pictures(outline, request, arguments, check_limits))
        overlay_size = request.image[0].size if "padding_mask_crop" in arguments else None
        plan = Plan(task, arguments, asked, outline.output_type, overlay_size)
        return Prepared(request, Cost(request.num_inference_steps), plan)

    def _uses_stock_name(self, request: Any) -> bool:
        """Whether it gives a control picture as `image`, or the reverse, as this pipeline's own signature does."""
        if bool(request.image) == bool(request.control_image):
            return False
        has_mask = getattr(request, "mask", None) is not None
        outline = self._outlines.get(INPAINT if has_mask else GENERATE)
        if outline is None:
            return False
        if request.image:
            return outline.pictures.control == "image"
        return outline.pictures.images == ["control_image"]

    def _choose_task(self, request: Any) -> str:
        if getattr(request, "mask", None) is not None:
            if not request.image:
                raise InvalidRequestError("a mask needs an image")
            task = INPAINT
        elif request.image:
            task = EDIT
        else:
            task = GENERATE
        if task in self._outlines:
            return task
        if task == GENERATE and EDIT in self._outlines and self._shapes.may_run_without_image(self._outlines[EDIT]):
            return EDIT
        raise self._wrong_pictures(request, task)

    def _wrong_pictures(self, request: Any, task: str) -> InvalidRequestError:
        takes = " or ".join(_INPUTS[task] for task in self._outlines)
        message = f"this model takes {takes}, and the request has {_INPUTS[task]}"
        if not request.control_image and any(outline.pictures.control for outline in self._outlines.values()):
            message += "; it needs a control_image"
        return InvalidRequestError(message)

    def _check_lora(self, request: Any) -> None:
        known = adapter_names(self._settings)
        if request.lora and request.lora.name not in known:
            raise InvalidRequestError(
                f"no LoRA named {request.lora.name!r}; lora_modules has: {', '.join(known) or 'none'}"
            )

    def _settle_shape_and_pictures(
        self, outline: Outline, request: Any, arguments: dict[str, Any], check_limits: CheckLimits
    ) -> dict[str, Any]:
        """The fields of the output's shape, and the pictures, which are decoded only once the shape is accepted."""
        pictures = open_pictures(request, self._settings.max_input_pixels)
        first_size = pictures.all()[0].size if pictures.all() else None
        arguments |= outline.pictures.arguments(outline.pictures.with_grey_controls(pictures, _grey_stand_in))
        shape = self._shapes.settle(outline, request, first_size, arguments, check_limits)
        arguments |= shape.arguments
        check_limits(shape.fields)
        if first_size is None:
            return shape.fields
        if "padding_mask_crop" in arguments:  # the output has the size of the input
            check_limits({"width": first_size[0], "height": first_size[1]})

        size = shape.size()
        if size:
            check_scaling(pictures, size, self._settings.max_input_pixels)
        pictures = decode_pictures(pictures, size)
        inputs = scale_pictures(pictures, shape.input_size) if shape.input_size else pictures
        arguments |= outline.pictures.arguments(outline.pictures.with_grey_controls(inputs, ImageOps.grayscale))
        return shape.fields | for_the_result(pictures).as_fields()


def _swap_picture_fields(request: Any) -> Any:
    return request.model_copy(update={"image": request.control_image, "control_image": request.image})


def _grey_stand_in(picture: Image.Image) -> Image.Image:
    """A grey picture of the same size, made without decoding this one."""
    return Image.new("L", picture.size)


def _given_fields(outline: Outline, request: Any) -> dict[str, Any]:
    """The fields that go to the pipeline as they are."""
    given = {name: getattr(request, name) for name in _FIELDS if getattr(request, name, None) is not None}
    for name in given:
        if name not in outline.parameters:
            takes = ", ".join(name for name in _FIELDS if name in outline.parameters)
            raise InvalidRequestError(f"{outline.name} takes no {name}; it takes {takes}")
    return given


def _check_required(outline: Outline, arguments: dict[str, Any]) -> None:
    if "prompt" in outline.parameters and "prompt" not in arguments:
        raise InvalidRequestError(f"{outline.name} needs a prompt")
    for name in outline.required:
        if name not in arguments and name not in outline.pictures.names():
            raise InvalidRequestError(f"{outline.name} needs {name} in extra_params")


def _settle_guidance(outline: Outline, given: dict[str, Any], filled: dict[str, Any]) -> None:
    """Refuse guidance that would be ignored, and put the `true_cfg_scale` that takes effect in `filled`."""
    switch = "true_cfg_scale" if "true_cfg_scale" in outline.parameters else "guidance_scale"
    if given.get("negative_prompt"):  # nothing is lost if an empty one is ignored
        if outline.config.get("time_cond_proj_dim") and hasattr(outline.pipeline, "get_guidance_scale_embedding"):
            raise InvalidRequestError("this model has its guidance distilled in, and would ignore negative_prompt")
        if not outline.is_guided(switch, filled.get(switch, 2)):
            raise InvalidRequestError(f"negative_prompt would be ignored; set {switch} above 1")
    if switch != "true_cfg_scale":
        return
    if "negative_prompt" not in given:
        if given.get("true_cfg_scale", 0) > 1:
            raise InvalidRequestError("true_cfg_scale would be ignored; give a negative_prompt too, which may be empty")
        if "true_cfg_scale" not in given:
            filled["true_cfg_scale"] = 1.0
    if not outline.config.get("guidance_embeds") and given.get("guidance_scale", 0) > 1:
        raise InvalidRequestError("this model would ignore guidance_scale; use true_cfg_scale and negative_prompt")


def _check_schedule(outline: Outline, request: Any, given: dict[str, Any], filled: dict[str, Any]) -> int:
    """The number of steps."""
    steps = filled.get("num_inference_steps")
    spelled_out = {name: given[name] for name in ("timesteps", "sigmas") if name in given}
    if any(spelled_out.values()):
        steps = len(given.get("timesteps") or given["sigmas"])
    if steps is None:
        raise InvalidRequestError(f"{outline.name} has no default for num_inference_steps; give one")
    if request.num_inference_steps not in (None, steps):
        raise InvalidRequestError(f"num_inference_steps would be ignored, as extra_params lists {steps} steps")
    rounds_down = outline.check_sampling(request.sampler, request.flow_shift, steps)
    if rounds_down and steps * filled.get("strength", 1) < 1:
        raise InvalidRequestError(f"strength {filled['strength']} leaves none of {steps} steps; raise either")
    for name, values in spelled_out.items():
        check_custom_schedule(make_scheduler(outline.pipeline, request.sampler, request.flow_shift), name, values)
    return steps


def _check_length(outline: Outline, name: str, given: dict[str, Any]) -> None:
    """A prompt is too long if no text encoder would read all of it."""
    if not given.get(name) or not outline.tokenizers:
        return
    limits = [tokenizer.model_max_length for tokenizer in outline.tokenizers]
    limits[-1] = given.get("max_sequence_length") or outline.default("max_sequence_length") or limits[-1]
    for tokenizer, limit in zip(outline.tokenizers, limits, strict=True):
        encode = partial(tokenizer.encode, verbose=False)
        start = prefix_over_limit(given[name], limit, encode)
        length = len(encode(start))
        if length <= limit:
            return
    count = length if start == given[name] else f"over {length}"
    raise InvalidRequestError(f"{name} has {count} tokens, and the model reads {limit}; shorten it")
