"""Turns a request into a pipeline's arguments, and refuses what the pipeline would reject, change or ignore."""

import inspect
import math
from typing import Any

from omni_core import Cost, ImageRequest, InvalidRequestError, Prepared, Preparer, Settings, SetupError
from omni_diffusers._loading import denoisers_of, load_skeleton, private_copy

_FIELDS = ("prompt", "negative_prompt", "width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale")


class _Checked(BaseException):
    """Stops a dry run once the pipeline has checked its inputs."""


class ImagePreparer(Preparer):
    request_type = ImageRequest

    def __init__(self, model: str, settings: Settings) -> None:
        self._pipeline = load_skeleton(model, settings)
        self._name = type(self._pipeline).__name__
        self._parameters = inspect.signature(self._pipeline.__call__).parameters
        denoisers = list(denoisers_of(self._pipeline).values())
        if not denoisers or not {"generator", "num_inference_steps", "output_type"} <= set(self._parameters):
            raise SetupError(f"{self._name} is not a pipeline that denoises pictures with a unet or transformer")
        if "num_frames" in self._parameters:
            raise SetupError(f"{self._name} makes video, and this runner makes pictures")
        self._config = denoisers[0].config

    def prepare(self, request: ImageRequest) -> Prepared:
        given = {name: value for name in _FIELDS if (value := getattr(request, name)) is not None}
        size = {} if "width" in self._parameters else self._fixed_size(given)
        if unknown := [name for name in given if name not in self._parameters]:
            takes = ", ".join(name for name in _FIELDS if name in self._parameters)
            raise InvalidRequestError(f"{self._name} takes no {unknown[0]}; it takes {takes}")
        if "prompt" in self._parameters and "prompt" not in given:
            raise InvalidRequestError(f"{self._name} needs a prompt")
        defaults = {name: self._parameters[name].default for name in _FIELDS if name in self._parameters}
        filled: dict[str, Any] = {
            name: value for name, value in defaults.items() if isinstance(value, int | float)
        } | given
        self._check_guidance(given, filled)
        self._check_steps(filled["num_inference_steps"])
        for name in ("prompt", "negative_prompt"):
            self._check_length(name, given.get(name))
        size = size or self._check_size(given)
        return Prepared(request.model_copy(update=filled | size), Cost(filled["num_inference_steps"]), given)

    def _fixed_size(self, given: dict[str, Any]) -> dict[str, int]:
        """For a pipeline that has no say in the size. Asking for that very size is fine."""
        sample = self._config.get("sample_size")
        if sample is None or hasattr(self._pipeline, "vae") or hasattr(self._pipeline, "vqvae"):
            return {}
        height, width = (sample, sample) if isinstance(sample, int) else sample
        if (given.pop("width", width), given.pop("height", height)) != (width, height):
            raise InvalidRequestError(f"{self._name} makes {width}x{height} pictures only")
        return {"width": width, "height": height}

    def _check_guidance(self, given: dict[str, Any], filled: dict[str, Any]) -> None:
        switch = "true_cfg_scale" if "true_cfg_scale" in self._parameters else "guidance_scale"
        if "negative_prompt" in given and self._config.get("time_cond_proj_dim"):
            raise InvalidRequestError("this model has its guidance distilled in, and would ignore negative_prompt")
        if "negative_prompt" in given and filled.get(switch, 2) <= 1:
            raise InvalidRequestError(f"negative_prompt would be ignored; set {switch} above 1")
        if given.get("true_cfg_scale", 0) > 1 and "negative_prompt" not in given:
            raise InvalidRequestError("true_cfg_scale would be ignored; give a negative_prompt too")
        embeds_guidance = self._config.get("guidance_embeds")
        if switch == "true_cfg_scale" and not embeds_guidance and given.get("guidance_scale", 0) > 1:
            raise InvalidRequestError("this model would ignore guidance_scale; use true_cfg_scale and negative_prompt")

    def _check_steps(self, steps: int) -> None:
        limit = self._pipeline.scheduler.config.get("num_train_timesteps", 1000)
        if steps <= limit and self._can_schedule(steps):
            return
        nearest = sorted(range(1, limit + 1), key=lambda count: abs(count - steps))
        would_do = next(filter(self._can_schedule, nearest), None)
        raise InvalidRequestError(f"the scheduler cannot take num_inference_steps={steps}; {would_do} would do")

    def _can_schedule(self, steps: int) -> bool:
        scheduler = private_copy(self._pipeline).scheduler
        if not hasattr(scheduler, "alphas_cumprod"):  # flow matching, which needs the size and takes any count
            return True
        try:
            scheduler.set_timesteps(steps)
        except (ValueError, IndexError):
            return False
        return bool(scheduler.timesteps.max() < len(scheduler.alphas_cumprod))

    def _check_length(self, name: str, text: str | None) -> None:
        """A prompt is too long if no text encoder would read all of it."""
        tokenizers = [part for key, part in sorted(self._pipeline.components.items()) if "tokenizer" in key and part]
        if text is None or not tokenizers:
            return
        limits = [tokenizer.model_max_length for tokenizer in tokenizers]
        if "max_sequence_length" in self._parameters:  # it governs the last encoder
            limits[-1] = self._parameters["max_sequence_length"].default or limits[-1]
        lengths = [len(tokenizer(text, verbose=False).input_ids) for tokenizer in tokenizers]
        if all(length > limit for length, limit in zip(lengths, limits, strict=True)):
            raise InvalidRequestError(f"{name} has {lengths[-1]} tokens, and the model reads {limits[-1]}; shorten it")

    def _check_size(self, given: dict[str, Any]) -> dict[str, int]:
        """The size that will come out, with the pipeline's defaults filled in."""
        unsized = {name: value for name, value in given.items() if name not in ("width", "height")}
        size = self._dry_run(unsized)
        size |= {name: given[name] for name in ("width", "height") if name in given}
        if unsized == given:
            return size
        given |= size  # some pipelines drop one side unless they get both
        multiple = self._size_multiple()

        def works(width: int, height: int) -> bool:
            try:
                self._dry_run({**unsized, "width": width, "height": height})
            except InvalidRequestError:
                return False
            return not (width % multiple or height % multiple)

        if len(size) == 2 and not works(**size):
            step = next((step for step in range(multiple, 257, multiple) if works(step, step)), multiple)
            options = [
                f"{name} " + " or ".join(str(valid) for valid in (side - side % step, side + -side % step) if valid)
                for name, side in size.items()
                if side % step
            ]
            if options:
                raise InvalidRequestError(f"{self._name} needs sizes in multiples of {step}; use {', '.join(options)}")
        return size | self._dry_run(given)

    def _size_multiple(self) -> int:
        """Pipelines round other sizes down without a word."""
        scale = getattr(self._pipeline, "vae_scale_factor", 1)
        processor = getattr(self._pipeline, "image_processor", None)
        patch = self._config.get("patch_size")
        return math.lcm(
            scale * (patch if isinstance(patch, int) else 1),
            getattr(processor, "config", {}).get("vae_scale_factor", 1),
        )

    def _dry_run(self, arguments: dict[str, Any]) -> dict[str, int]:
        """Call the pipeline as far as its own `check_inputs`, and return the size that it had settled on by then."""
        if not hasattr(self._pipeline, "check_inputs"):
            return {}
        pipeline, size = private_copy(self._pipeline), {}

        def check_and_stop(*args: Any, **kwargs: Any) -> None:
            check = self._pipeline.check_inputs
            check(*args, **kwargs)
            seen = inspect.signature(check).bind(*args, **kwargs).arguments
            size.update({name: seen[name] for name in ("width", "height") if seen.get(name)})
            raise _Checked

        pipeline.check_inputs = check_and_stop
        try:
            pipeline(**arguments)
        except _Checked:
            pass
        except (ValueError, TypeError) as error:
            raise InvalidRequestError(f"{self._name} refuses the request: {error}") from None
        return size
