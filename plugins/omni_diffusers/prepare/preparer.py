"""Turns a request into a pipeline's arguments, and refuses what the pipeline would reject, change or ignore."""

from dataclasses import replace
from functools import cache

from PIL import Image, ImageOps

from omni_core import (
    Cost,
    ImageRequest,
    InvalidRequestError,
    Prepared,
    Preparer,
    PreparerSpec,
    SetupError,
    VideoRequest,
)
from omni_core.sdk import check_loras
from omni_diffusers.model.checkpoint import find_checkpoint
from omni_diffusers.model.loading import load_without_weights
from omni_diffusers.model.lora import adapter_names
from omni_diffusers.model.step_caches import NO_CACHE, CacheChoice, why_no_step_cache
from omni_diffusers.model.tasks import pipelines_by_task
from omni_diffusers.payload import Arguments, PipelinePayload, PreparedRequest, Task, VisualRequest, mask_of
from omni_diffusers.pictures.inputs import check_scaling, decode_pictures, estimate_memory, open_pictures
from omni_diffusers.prepare.extra_params import check_costs, check_extra_params
from omni_diffusers.prepare.fields import check_prompt_length, direct_arguments, effective_fields
from omni_diffusers.prepare.frames import resolve_frames
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
from omni_diffusers.prepare.output_shape import ShapeResolver
from omni_diffusers.prepare.servable import check_inputs_can_be_given, check_makes_pictures
from omni_diffusers.prepare.shape_inference import Shape
from omni_diffusers.settings import PipelineSettings

_NOT_IN_METADATA = {"request_id", "priority", "n", "image", "mask", "control_image"}
_INPUTS_OF_TASK = {Task.GENERATE: "no image", Task.EDIT: "an image", Task.INPAINT: "an image with a mask"}


class PipelinePreparer(Preparer[VisualRequest, PipelinePayload]):
    """Checks requests against a copy of the model that has no weights. The cheap checks come first."""

    thread_safe = True

    def __init__(self, spec: PreparerSpec) -> None:
        self._adapter_names = adapter_names(spec.settings)
        self._settings = spec.settings.section(PipelineSettings)
        self._max_input_pixels = spec.settings.max_input_pixels
        self._check_limits = spec.check_limits
        pipeline = load_without_weights(find_checkpoint(spec.model, spec.settings).files, spec.settings)
        check_makes_pictures(pipeline)
        self._by_task = {task: MetaPipeline(sibling) for task, sibling in pipelines_by_task(pipeline).items()}
        own = next(meta for meta in self._by_task.values() if meta.pipeline is pipeline)
        check_inputs_can_be_given(own)
        self.request_type = VideoRequest if own.frames_parameter else ImageRequest
        self._shapes = ShapeResolver(list(self._by_task.values()), self._settings.vae_use_tiling)
        self._has_ranks = spec.settings.sequence_parallel_size > 1
        self._why_no_step_cache = cache(why_no_step_cache)
        self._default_step_cache = spec.request_defaults.get("step_cache")
        try:
            self._with_step_cache(self.request_type(), own)
        except InvalidRequestError as error:
            raise SetupError(str(error)) from None

    def memory_needed(self, request: VisualRequest) -> int:
        return estimate_memory(request)

    def prepare(self, request: VisualRequest) -> PreparedRequest:
        if not self._uses_pipelines_picture_name(request):
            return self._prepare(request)
        prepared = self._prepare(_swap_picture_fields(request))
        return replace(prepared, request=_swap_picture_fields(prepared.request))

    def _prepare(self, request: VisualRequest) -> PreparedRequest:
        task = self._choose_task(request)
        meta = self._by_task[task]
        meta.picture_parameters.check_counts(len(request.image or ()), len(request.control_image or ()))
        check_loras(request.lora, self._adapter_names)
        request = self._with_step_cache(request, meta)
        if request.negative_prompt == "" and "negative_prompt" not in meta.parameters:
            request = request.model_copy(update={"negative_prompt": None})  # forms send their empty boxes too

        arguments, filled = self._resolve_fields(meta, request)
        self._check_limits(filled)
        check_costs(filled, self._check_limits)
        check_prompt_length(meta, "prompt", arguments)
        check_prompt_length(meta, "negative_prompt", arguments)
        if task is Task.EDIT and not request.image and not self._shapes.runs_without_image(meta, request, arguments):
            raise self._wrong_pictures_error(request, Task.GENERATE)
        filled = self._resolve_shape_and_pictures(meta, request, filled, arguments)

        overlay_size = None
        if "padding_mask_crop" in arguments and filled.image:
            overlay_size = filled.image[0].size
        given_fields = request.model_dump(mode="json", exclude_none=True, exclude=_NOT_IN_METADATA)
        payload = PipelinePayload(task, arguments, given_fields, meta.output_type, overlay_size)
        assert filled.num_inference_steps is not None
        return Prepared(filled, Cost(filled.num_inference_steps), payload)

    def _resolve_fields(self, meta: MetaPipeline, request: VisualRequest) -> tuple[Arguments, VisualRequest]:
        """The pipeline's arguments, and the request with its defaults filled in. Neither has the size yet."""
        arguments = direct_arguments(meta, request)
        extra_params = check_extra_params(meta, request.extra_params or {}, self.request_type.model_fields)
        arguments.update(extra_params)
        fields = effective_fields(meta, request, arguments)
        if request.extra_params is not None:
            fields["extra_params"] = extra_params
        if isinstance(request, VideoRequest):
            fields.update(resolve_frames(meta, request, arguments))
        return arguments, request.model_copy(update=fields)

    def _resolve_shape_and_pictures(
        self, meta: MetaPipeline, request: VisualRequest, filled: VisualRequest, arguments: Arguments
    ) -> VisualRequest:
        """Return `filled` with the output's shape and the decoded pictures, and add both to `arguments`.

        The pictures are decoded last, once the shape has been accepted.
        """

        def check_shape(shape: Shape) -> None:
            self._check_limits(filled.model_copy(update=shape))

        max_pixels = self._max_input_pixels
        pictures = open_pictures(request, max_pixels)
        first_size = pictures.first_size()
        arguments.update(meta.picture_parameters.arguments(pictures, to_grey=_blank_grey_picture))
        shape = self._shapes.resolve(meta, request, first_size, arguments, check_shape)
        arguments.update(shape.arguments)
        check_shape(shape.fields)
        if first_size is None:
            return filled.model_copy(update=shape.fields)
        if "padding_mask_crop" in arguments:  # the output has the size of the input
            check_shape({"width": first_size[0], "height": first_size[1]})

        size = shape.size()
        if size:
            check_scaling(pictures, size, max_pixels)
        pictures = decode_pictures(pictures, size)
        inputs = pictures
        if shape.input_size:
            inputs = pictures.scaled_to(shape.input_size)
        arguments.update(meta.picture_parameters.arguments(inputs, to_grey=ImageOps.grayscale))
        return filled.model_copy(update=shape.fields | pictures.as_request_fields())

    def _uses_pipelines_picture_name(self, request: VisualRequest) -> bool:
        """Whether the request gives a control picture as `image`, or the reverse, as the pipeline's signature does."""
        if bool(request.image) == bool(request.control_image):
            return False
        task = Task.GENERATE if mask_of(request) is None else Task.INPAINT
        meta = self._by_task.get(task)
        if meta is None:
            return False
        if request.image:
            return meta.picture_parameters.control == "image"
        return meta.picture_parameters.images == ["control_image"]

    def _choose_task(self, request: VisualRequest) -> Task:
        if mask_of(request) is not None:
            if not request.image:
                raise InvalidRequestError("a mask needs an image")
            task = Task.INPAINT
        elif request.image:
            task = Task.EDIT
        else:
            task = Task.GENERATE
        if task in self._by_task:
            return task
        editor = self._by_task.get(Task.EDIT)
        if task is Task.GENERATE and editor and self._shapes.may_run_without_image(editor):
            return Task.EDIT
        raise self._wrong_pictures_error(request, task)

    def _wrong_pictures_error(self, request: VisualRequest, task: Task) -> InvalidRequestError:
        """The error for a request whose pictures make it a task that the model cannot do."""
        accepted = " or ".join(_INPUTS_OF_TASK[known] for known in self._by_task)
        message = f"this model takes {accepted}, and the request has {_INPUTS_OF_TASK[task]}"
        needs_control = any(meta.picture_parameters.control for meta in self._by_task.values())
        if needs_control and not request.control_image:
            message += "; it needs a control_image"
        return InvalidRequestError(message)

    def _with_step_cache(self, request: VisualRequest, meta: MetaPipeline) -> VisualRequest:
        """The request with its own step cache or the default one, written as METHOD:STRENGTH."""
        wanted = request.step_cache or self._default_step_cache
        if wanted in (None, NO_CACHE):
            return request
        choice = CacheChoice.parse(str(wanted))
        obstacle = self._why_no_step_cache(meta.pipeline, choice.method)
        if self._has_ranks:
            obstacle = "under sequence_parallel_size each rank would decide from its own tokens which steps to skip"
        if obstacle:
            raise InvalidRequestError(f"step_cache {choice.method!r} cannot be used, as {obstacle}")
        return request.model_copy(update={"step_cache": str(choice)})


def _swap_picture_fields(request: VisualRequest) -> VisualRequest:
    return request.model_copy(update={"image": request.control_image, "control_image": request.image})


def _blank_grey_picture(picture: Image.Image) -> Image.Image:
    """A stand-in for the picture in grey, which is made without decoding it."""
    return Image.new("L", picture.size)
