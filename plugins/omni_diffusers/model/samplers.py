"""Chooses and checks a request's sampler, which diffusers calls a scheduler. It must suit the pipeline."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import diffusers
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.schedulers import KarrasDiffusionSchedulers

from omni_core import InvalidRequestError

SchedulerClass = Any  # a subclass of `SchedulerMixin`, or diffusers' stand-in for one whose library is missing

# The classes that each short name can stand for. If several of them suit a model, the last is used.
_SHORT_NAMES = {
    "euler": ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"),
    "euler_a": ("EulerAncestralDiscreteScheduler",),
    "heun": ("HeunDiscreteScheduler",),
    "dpmpp_2m": ("DPMSolverMultistepScheduler",),
    "unipc": ("UniPCMultistepScheduler",),
    "ddim": ("DDIMScheduler",),
    "ddpm": ("DDPMScheduler",),
}
# These fit the same models as diffusers' Karras schedulers do, but its list of those leaves them out.
_ALSO_FOR_KARRAS_MODELS = (
    "LCMScheduler",
    "TCDScheduler",
    "SASolverScheduler",
    "DDIMParallelScheduler",
    "DDPMParallelScheduler",
)


def make_scheduler(pipeline: DiffusionPipeline, sampler: str | None, flow_shift: float | None) -> SchedulerMixin:
    """A new scheduler for one run, given a request's `sampler` and `flow_shift`."""
    own = pipeline.scheduler
    config = own.config
    if sampler is None and flow_shift is None:
        return deepcopy(own)
    scheduler_class = type(own)
    if sampler:
        scheduler_class = _find_class(pipeline, sampler)

    follows_flow = config.get("use_flow_sigmas") or ("shift" in config and not has_noise_schedule(own))
    if flow_shift is not None and (not follows_flow or config.get("use_dynamic_shifting")):
        raise InvalidRequestError("this model's scheduler would ignore flow_shift; leave it unset")
    shift = flow_shift or config.get("flow_shift") or config.get("shift")
    if not follows_flow or not shift:
        return scheduler_class.from_config(config)
    if _takes(scheduler_class, "flow_shift"):
        return scheduler_class.from_config(config, flow_shift=shift)
    return scheduler_class.from_config(config, shift=shift)


def has_noise_schedule(scheduler: SchedulerMixin) -> bool:
    """Whether the scheduler picks its steps from a table of noise levels, as all but pure flow matching do."""
    return hasattr(scheduler, "alphas_cumprod")


def check_steps(scheduler: SchedulerMixin, steps: int) -> None:
    """Raise unless the scheduler can take this many steps. The error names the nearest count that it can take."""
    limit = scheduler.config.get("num_train_timesteps", 1000)
    if steps <= limit and _can_schedule(scheduler, steps):
        return
    message = f"the scheduler cannot take num_inference_steps={steps}"
    for count in sorted(range(1, limit + 1), key=lambda count: abs(count - steps)):
        if _can_schedule(scheduler, count):
            raise InvalidRequestError(f"{message}; {count} would do")
    raise InvalidRequestError(f"{message}; choose another sampler")


def count_custom_steps(scheduler: SchedulerMixin, name: str, values: list[float]) -> int:
    """The steps that these "timesteps" or "sigmas" make. This raises unless the scheduler takes them.

    Euler's last sigma is where its last step ends. A flow-matching scheduler adds that one itself.
    """
    scheduler_name = type(scheduler).__name__
    if not _takes(scheduler.set_timesteps, name):
        raise InvalidRequestError(f"extra_params: {scheduler_name} takes no {name}; choose another sampler")
    if not values:
        raise InvalidRequestError(f"extra_params: {name} is empty")
    try:
        scheduler.set_timesteps(**{name: values}, **_shift_arguments(scheduler))
    except ValueError as error:
        raise InvalidRequestError(f"extra_params: {scheduler_name} refuses these {name}: {error!s:.200}") from None
    except (TypeError, AssertionError, AttributeError):
        return len(values)  # it needs more from its pipeline, so only the run can tell
    steps = min(len(values), len(scheduler.timesteps))  # one of second order lists its timesteps twice
    if steps == 0:
        raise InvalidRequestError(f"extra_params: {scheduler_name} needs two {name} for a step, its start and its end")
    return steps


def _can_schedule(scheduler: SchedulerMixin, steps: int) -> bool:
    if not has_noise_schedule(scheduler):  # flow matching takes any count
        return True
    trial = deepcopy(scheduler)
    try:
        trial.set_timesteps(steps, **_shift_arguments(trial))
    except (ValueError, IndexError):
        return False
    return bool(trial.timesteps.max() < len(trial.alphas_cumprod))


def _shift_arguments(scheduler: SchedulerMixin) -> dict[str, float]:
    """A stand-in for the argument of `set_timesteps` that a pipeline would work out from the picture's size."""
    if scheduler.config.get("use_dynamic_shifting"):
        return {"mu": 1.0}
    return {}


def _takes(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _find_class(pipeline: DiffusionPipeline, sampler: str) -> SchedulerClass:
    """The class that a short name or a class's name stands for, if it suits the pipeline."""
    installed = []
    for candidate in _compatible_classes(pipeline):
        # Where a scheduler's library is missing, diffusers has a stand-in that raises at any use.
        if not isinstance(candidate, diffusers.utils.DummyObject):
            installed.append(candidate)
        elif candidate.__name__ == sampler:
            packages = " ".join(name for name in candidate._backends if name != "torch")
            raise InvalidRequestError(f"sampler {sampler!r} needs a package that is missing: pip install {packages}")

    choices = _choices(pipeline, installed)
    if sampler not in choices:
        names = ", ".join(choices)
        raise InvalidRequestError(f"sampler {sampler!r:.100} does not suit this model; use one of: {names}")
    return choices[sampler]


def _choices(pipeline: DiffusionPipeline, candidates: list[SchedulerClass]) -> dict[str, SchedulerClass]:
    """The pipeline's own scheduler class and the candidates that suit it, by short name and then by class name."""
    if pipeline.scheduler.config.get("use_flow_sigmas"):
        suitable = [candidate for candidate in candidates if _takes(candidate, "use_flow_sigmas")]
        suitable.append(diffusers.FlowMatchEulerDiscreteScheduler)
    else:
        suitable = [candidate for candidate in candidates if _suits(candidate, pipeline.__class__)]
    by_name = {candidate.__name__: candidate for candidate in (type(pipeline.scheduler), *suitable)}

    choices = {}
    for short_name, class_names in _SHORT_NAMES.items():
        for class_name in class_names:
            if class_name in by_name:
                choices[short_name] = by_name[class_name]
    return choices | dict(sorted(by_name.items()))


def _compatible_classes(pipeline: DiffusionPipeline) -> list[SchedulerClass]:
    """The scheduler classes that read the same kind of prediction as the pipeline's own does."""
    own = pipeline.scheduler
    names = {compatible.__name__ for compatible in own.compatibles}
    # A latent consistency pipeline needs its own scheduler, but Stable Diffusion that was saved with one does not.
    declared = inspect.signature(type(pipeline)).parameters["scheduler"].annotation
    if type(own).__name__ in _ALSO_FOR_KARRAS_MODELS and KarrasDiffusionSchedulers.__name__ in str(declared):
        names.update(KarrasDiffusionSchedulers.__members__)
    if names.issuperset(KarrasDiffusionSchedulers.__members__):
        names.update(_ALSO_FOR_KARRAS_MODELS)
    return [getattr(diffusers, name) for name in names if hasattr(diffusers, name)]


@cache
def _suits(scheduler_class: SchedulerClass, pipeline_class: type[DiffusionPipeline]) -> bool:
    """Whether a pipeline's loop calls a scheduler in the way that this class needs.

    If a scheduler must scale the model's input and the pipeline never asks it to, the picture is silently wrong.
    """
    source = inspect.getsource(pipeline_class.__call__)
    if "use_clipped_model_output=" in source and not _takes(scheduler_class.step, "use_clipped_model_output"):
        return False
    if "scale_model_input" in source:
        return True
    return _takes(scheduler_class.step, "generator") and getattr(scheduler_class(), "init_noise_sigma", None) == 1
