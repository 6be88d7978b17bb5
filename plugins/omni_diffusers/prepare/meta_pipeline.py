"""One pipeline without its weights: what it takes, and what it says to a call."""

import copy
import inspect
from functools import lru_cache
from typing import Any

from omni_core import InvalidRequestError
from omni_diffusers.model.loading import denoisers_of, private_copy
from omni_diffusers.model.samplers import check_steps, make_scheduler
from omni_diffusers.model.tasks import parameters_of
from omni_diffusers.prepare.picture_parameters import PictureParameters

_FRAME_COUNTS = ("num_frames", "frames", "video_length")


class _Checked(BaseException):
    """Stops a dry run once the pipeline has checked its inputs."""


class Outline:
    def __init__(self, pipeline: Any) -> None:
        self.pipeline, self.name = pipeline, type(pipeline).__name__
        self.parameters = parameters_of(pipeline)
        self.required = [name for name, parameter in self.parameters.items() if _is_required(parameter)]
        self.pictures = PictureParameters(pipeline)
        self.frames_parameter = next((name for name in _FRAME_COUNTS if name in self.parameters), None)
        self.config = next(iter(denoisers_of(pipeline).values())).config
        # The pipeline's own conversion knows its range, layout and overlays. Marigold's has arrays only.
        self.output_type = "np" if self.name == "MarigoldDepthPipeline" else "pil"
        self.tokenizers = [part for key, part in sorted(pipeline.components.items()) if "tokenizer" in key and part]
        for tokenizer in self.tokenizers:
            # The first call switches off the truncation that it was saved with. Later ones only read, on any thread.
            tokenizer.encode("a")
        # Copying schedulers would be most of what a request costs a server's process, and holds up its event loop.
        self.check_sampling = lru_cache(256)(self._check_sampling)

    def default(self, name: str) -> Any:
        """The parameter's default if it is a number or a switch, else None."""
        value = self.parameters[name].default if name in self.parameters else None
        return value if isinstance(value, int | float) else None

    def attribute(self, *names: str) -> int | None:
        """The first of these attributes that the pipeline has. Families name the same number differently."""
        return next(filter(None, map(vars(self.pipeline).get, names)), None)

    def is_guided(self, switch: str, scale: float) -> bool:
        """Whether this guidance scale brings in the negative prompt. Most pipelines start above 1, and some above 0."""
        if scale > 1 or switch != "guidance_scale":
            return scale > 1
        pipeline = copy.copy(self.pipeline)
        vars(pipeline)["_guidance_scale"] = scale
        return bool(getattr(pipeline, "do_classifier_free_guidance", False))

    def _check_sampling(self, sampler: str | None, flow_shift: float | None, steps: int) -> bool:
        """Whether a `strength` rounds the steps down, as it does other than in flow matching."""
        scheduler = make_scheduler(self.pipeline, sampler, flow_shift)
        check_steps(scheduler, steps)
        return hasattr(scheduler, "alphas_cumprod")

    def dry_run(self, arguments: dict[str, Any]) -> dict[str, int]:
        """Call the pipeline as far as its own `check_inputs`, and return the size that it had settled on by then."""
        size = {}
        for name in ("width", "height"):
            side = arguments.get(name) or self.default(name)
            if side:
                size[name] = side
        if not hasattr(self.pipeline, "check_inputs"):
            return size
        pipeline = private_copy(self.pipeline)

        def check_and_stop(*args: Any, **kwargs: Any) -> None:
            check = self.pipeline.check_inputs
            check(*args, **kwargs)
            seen = inspect.signature(check).bind(*args, **kwargs).arguments
            size.update({name: seen[name] for name in ("width", "height") if seen.get(name)})
            raise _Checked

        pipeline.check_inputs = check_and_stop
        try:
            pipeline(**arguments, output_type=self.output_type)
        except _Checked:
            pass
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            raise InvalidRequestError(f"{self.name} refuses the request: {error}") from None
        return size


def _is_required(parameter: inspect.Parameter) -> bool:
    collects_the_rest = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not collects_the_rest
