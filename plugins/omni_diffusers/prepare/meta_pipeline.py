"""A pipeline whose models are on the meta device. It knows which arguments it takes, and can check a call."""

import copy
import inspect
from functools import lru_cache
from typing import Any

from diffusers import DiffusionPipeline

from omni_core import InvalidRequestError
from omni_diffusers.model.components import denoisers_of, private_copy
from omni_diffusers.model.samplers import check_steps, has_noise_schedule, make_scheduler
from omni_diffusers.model.tasks import first_parameter, parameters_of
from omni_diffusers.payload import Arguments
from omni_diffusers.prepare.picture_parameters import PictureParameters

Sides = dict[str, int]  # the width, the height, both or neither


class _InputsChecked(BaseException):
    """Stops a dry run once the pipeline has checked its inputs."""


class MetaPipeline:
    """What the preparer knows about the pipeline of one task."""

    def __init__(self, pipeline: DiffusionPipeline) -> None:
        self.pipeline = pipeline
        self.name = type(pipeline).__name__
        self.parameters = parameters_of(pipeline)
        self.required_parameters = [name for name, parameter in self.parameters.items() if _is_required(parameter)]
        self.picture_parameters = PictureParameters(pipeline)
        # Only a pipeline that makes video has a parameter for the frame count.
        self.frames_parameter = first_parameter(pipeline, "num_frames", "frames", "video_length")
        self.denoiser_config = next(iter(denoisers_of(pipeline).values())).config
        # The pipeline's own conversion to pictures knows its range, layout and overlays. Marigold's has only arrays.
        self.output_type = "np" if self.name == "MarigoldDepthPipeline" else "pil"

        self.tokenizers = [part for name, part in sorted(pipeline.components.items()) if "tokenizer" in name and part]
        for tokenizer in self.tokenizers:
            # The first call switches off the truncation that it was saved with. Later ones only read, on any thread.
            tokenizer.encode("a")
        # Without the cache, copying schedulers would be most of the time that it takes to prepare a request.
        self.check_sampling = lru_cache(256)(self._check_sampling)

    def default(self, name: str) -> Any:
        """A parameter's default, if the pipeline has the parameter and that is a number or a switch. Otherwise None."""
        parameter = self.parameters.get(name)
        if parameter and isinstance(parameter.default, int | float):
            return parameter.default
        return None

    def first_attribute(self, *names: str) -> int | None:
        """The value of the first of these attributes that the pipeline has. Families name one number differently."""
        for name in names:
            value = vars(self.pipeline).get(name)
            if value:
                return value
        return None

    def uses_negative_prompt(self, scale_name: str, scale: float) -> bool:
        """Whether this guidance scale brings in the negative prompt. Most pipelines start above 1, and some above 0."""
        if scale > 1:
            return True
        if scale_name != "guidance_scale":
            return False
        pipeline = copy.copy(self.pipeline)
        vars(pipeline)["_guidance_scale"] = scale
        return bool(getattr(pipeline, "do_classifier_free_guidance", False))

    def _check_sampling(self, sampler: str | None, flow_shift: float | None, steps: int) -> bool:
        """Raise unless the sampler suits the model and can take these steps.

        This returns whether a `strength` rounds the number of steps down, as it does except in flow matching.
        """
        scheduler = make_scheduler(self.pipeline, sampler, flow_shift)
        check_steps(scheduler, steps)
        return has_noise_schedule(scheduler)

    def dry_run(self, arguments: Arguments) -> Sides:
        """Call the pipeline as far as its own `check_inputs`, and return the size that it has chosen by then."""
        size = {}
        for name in ("width", "height"):
            side = arguments.get(name) or self.default(name)
            if side:
                size[name] = side
        if not hasattr(self.pipeline, "check_inputs"):
            return size
        check_inputs = self.pipeline.check_inputs

        def check_and_stop(*args: object, **kwargs: object) -> None:
            check_inputs(*args, **kwargs)
            checked = inspect.signature(check_inputs).bind(*args, **kwargs).arguments
            for name in ("width", "height"):
                if checked.get(name):
                    size[name] = checked[name]
            raise _InputsChecked

        pipeline = private_copy(self.pipeline)
        pipeline.check_inputs = check_and_stop
        try:
            pipeline(**arguments, output_type=self.output_type)
        except _InputsChecked:
            pass
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            raise InvalidRequestError(f"{self.name} refuses the request: {error}") from None
        return size


def _is_required(parameter: inspect.Parameter) -> bool:
    collects_the_rest = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not collects_the_rest
