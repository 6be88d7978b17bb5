"""Turns a request into a pipeline's arguments, and refuses what the pipeline would reject, change or ignore."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from omni_core import Cost, ImageRequest, InvalidRequestError, Prepared, Preparer, Settings, SetupError, VideoRequest
from omni_core.long_texts import enough_of
from omni_diffusers._extra_params import check_extra_params
from omni_diffusers._input_pictures import read_pictures
from omni_diffusers._loading import denoisers_of, load_skeleton
from omni_diffusers._lora import adapter_names
from omni_diffusers._outline import Outline
from omni_diffusers._settings import PipelineSettings
from omni_diffusers._sizes import settle_frames, settle_size
from omni_diffusers._tasks import EDIT, GENERATE, INPAINT, parameters_of, tasks_of

_FIELDS = ("prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale", "strength")
_NOT_IN_METADATA = {"request_id", "priority", "n", "image", "mask"}
_INPUTS = {GENERATE: "no image", EDIT: "an image", INPAINT: "an image with a mask"}
# These read a list of pictures as one instruction's references. To the others it is a batch, and no signature says so.
_SEVERAL_PICTURES = ("QwenImageEditPlusPipeline", "Flux2Pipeline", "Flux2KleinPipeline")


@dataclass(frozen=True)
class Plan:
    task: str
    arguments: dict[str, Any]
    asked: dict[str, Any]  # without the defaults: one that is spelled out may be one that the model would ignore


class PipelinePreparer(Preparer):
    def __init__(self, model: str, settings: Settings) -> None:
        pipeline, self._settings = load_skeleton(model, settings), settings.section(PipelineSettings)
        takes = parameters_of(pipeline)
        if not denoisers_of(pipeline) or not {"generator", "num_inference_steps", "output_type"} <= set(takes):
            raise SetupError(f"{type(pipeline).__name__} does not denoise pictures with a unet or transformer")
        self.request_type = VideoRequest if "num_frames" in takes else ImageRequest
        self._outlines = {task: Outline(view) for task, view in tasks_of(pipeline).items()}

    def prepare(self, request: Any) -> Prepared:
        outline, task = self._choose_task(request)
        asked = request.model_dump(mode="json", exclude_none=True, exclude=_NOT_IN_METADATA)
        given = {name: value for name in _FIELDS if (value := getattr(request, name, None)) is not None}
        if unknown := [name for name in given if name not in outline.parameters]:
            takes = ", ".join(name for name in _FIELDS if name in outline.parameters)
            raise InvalidRequestError(f"{outline.name} takes no {unknown[0]}; it takes {takes}")
        if "prompt" in outline.parameters and "prompt" not in given:
            raise InvalidRequestError(f"{outline.name} needs a prompt")
        if request.lora and request.lora.name not in (known := adapter_names(self._settings)):
            raise InvalidRequestError(
                f"no LoRA named {request.lora.name!r}; lora_modules has: {', '.join(known) or 'none'}"
            )
        filled = {name: value for name in _FIELDS if (value := outline.default(name)) is not None} | given
        given |= check_extra_params(outline, request.extra_params or {}, self.request_type.model_fields)
        _check_guidance(outline, given, filled)
        filled["num_inference_steps"] = _check_schedule(outline, request, given, filled)
        for name in ("prompt", "negative_prompt"):
            _check_length(outline, name, given)
        if task != GENERATE:
            request = self._add_pictures(outline, request, given)
        filled |= settle_size(outline, request, given)
        if isinstance(request, VideoRequest):
            filled |= settle_frames(outline, request, given)
        return Prepared(
            request.model_copy(update=filled), Cost(filled["num_inference_steps"]), Plan(task, given, asked)
        )

    def _choose_task(self, request: Any) -> tuple[Outline, str]:
        has_mask = getattr(request, "mask", None) is not None
        if has_mask and not request.image:
            raise InvalidRequestError("a mask needs an image")
        task = INPAINT if has_mask else EDIT if request.image else GENERATE
        if task not in self._outlines:
            takes = " or ".join(_INPUTS[task] for task in self._outlines)
            raise InvalidRequestError(f"this model takes {takes}, and the request has {_INPUTS[task]}")
        return self._outlines[task], task

    def _add_pictures(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> Any:
        names = [name for name in ("image", "last_image") if name in outline.parameters]
        takes_list = outline.name in _SEVERAL_PICTURES
        if not takes_list and len(request.image) > len(names):
            raise InvalidRequestError(f"{outline.name} takes {len(names)} image at most, not {len(request.image)}")
        pictures, mask = read_pictures(request.image, getattr(request, "mask", None), self._settings.max_input_pixels)
        arguments |= {"image": pictures} if takes_list else dict(zip(names, pictures, strict=False))
        arguments |= {"mask_image": mask} if mask else {}
        return request.model_copy(update={"image": pictures} | ({"mask": mask} if mask else {}))


def _check_guidance(outline: Outline, given: dict[str, Any], filled: dict[str, Any]) -> None:
    switch = "true_cfg_scale" if "true_cfg_scale" in outline.parameters else "guidance_scale"
    if "negative_prompt" in given and outline.config.get("time_cond_proj_dim"):
        raise InvalidRequestError("this model has its guidance distilled in, and would ignore negative_prompt")
    if "negative_prompt" in given and filled.get(switch, 2) <= 1:
        raise InvalidRequestError(f"negative_prompt would be ignored; set {switch} above 1")
    if given.get("true_cfg_scale", 0) > 1 and "negative_prompt" not in given:
        raise InvalidRequestError("true_cfg_scale would be ignored; give a negative_prompt too")
    if switch == "true_cfg_scale" and not outline.config.get("guidance_embeds") and given.get("guidance_scale", 0) > 1:
        raise InvalidRequestError("this model would ignore guidance_scale; use true_cfg_scale and negative_prompt")


def _check_schedule(outline: Outline, request: Any, given: dict[str, Any], filled: dict[str, Any]) -> int:
    """The number of steps."""
    steps = filled["num_inference_steps"]
    spelled_out = given.get("timesteps") or given.get("sigmas")
    if spelled_out and request.num_inference_steps not in (None, steps := len(spelled_out)):
        raise InvalidRequestError(f"num_inference_steps would be ignored, as extra_params lists {steps} steps")
    rounds_down = outline.check_sampling(request.sampler, request.flow_shift, steps)
    if rounds_down and steps * filled.get("strength", 1) < 1:
        raise InvalidRequestError(f"strength {filled['strength']} leaves none of {steps} steps; raise either")
    return steps


def _check_length(outline: Outline, name: str, given: dict[str, Any]) -> None:
    """A prompt is too long if no text encoder would read all of it."""
    if name not in given or not (tokenizers := outline.tokenizers):
        return
    limits = [tokenizer.model_max_length for tokenizer in tokenizers]
    limits[-1] = given.get("max_sequence_length") or outline.default("max_sequence_length") or limits[-1]
    for tokenizer, limit in zip(tokenizers, limits, strict=True):
        encode = partial(tokenizer.encode, verbose=False)
        if (length := len(encode(start := enough_of(given[name], limit, encode)))) <= limit:
            return
    count = length if start == given[name] else f"over {length}"
    raise InvalidRequestError(f"{name} has {count} tokens, and the model reads {limit}; shorten it")
