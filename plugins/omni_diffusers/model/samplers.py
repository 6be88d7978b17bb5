"""The choice of sampler: diffusers' schedulers, as far as they suit the model and its pipeline."""

import inspect
from copy import deepcopy
from functools import cache
from typing import Any

import diffusers
from diffusers.schedulers import KarrasDiffusionSchedulers

from omni_core import InvalidRequestError

_SHORT_NAMES = {
    "euler": ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"),
    "euler_a": ("EulerAncestralDiscreteScheduler",),
    "heun": ("HeunDiscreteScheduler",),
    "dpmpp_2m": ("DPMSolverMultistepScheduler",),
    "unipc": ("UniPCMultistepScheduler",),
    "ddim": ("DDIMScheduler",),
    "ddpm": ("DDPMScheduler",),
}
# They fit the same models as diffusers' Karras schedulers do, but its list of those leaves them out.
_ALSO_FOR_KARRAS_MODELS = (
    "LCMScheduler",
    "TCDScheduler",
    "SASolverScheduler",
    "DDIMParallelScheduler",
    "DDPMParallelScheduler",
)


def make_scheduler(pipeline: Any, sampler: str | None, flow_shift: float | None) -> Any:
    """A new scheduler, for one run."""
    own, config = pipeline.scheduler, pipeline.scheduler.config
    if sampler is None and flow_shift is None:
        return deepcopy(own)
    kind = _find(pipeline, sampler) if sampler else type(own)
    follows_flow = config.get("use_flow_sigmas") or ("shift" in config and not hasattr(own, "alphas_cumprod"))
    if flow_shift is not None and (not follows_flow or config.get("use_dynamic_shifting")):
        raise InvalidRequestError("this model's scheduler would ignore flow_shift")
    changes = {}
    shift = flow_shift or config.get("flow_shift") or config.get("shift")
    if follows_flow and shift:
        changes["flow_shift" if _takes(kind, "flow_shift") else "shift"] = shift
    return kind.from_config(config, **changes)


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _find(pipeline: Any, sampler: str) -> Any:
    own = pipeline.scheduler
    relatives = _relatives(pipeline)
    # Where a scheduler's library is missing, diffusers has a stand-in that raises at any use.
    stand_ins = {kind.__name__: kind for kind in relatives if isinstance(kind, diffusers.utils.DummyObject)}
    if sampler in stand_ins:
        packages = " ".join(name for name in stand_ins[sampler]._backends if name != "torch")
        raise InvalidRequestError(f"sampler {sampler!r} needs a package that is missing: pip install {packages}")
    installed = [kind for kind in relatives if kind.__name__ not in stand_ins]

    if own.config.get("use_flow_sigmas"):
        kinds = [kind for kind in installed if _takes(kind, "use_flow_sigmas")]
        kinds.append(diffusers.FlowMatchEulerDiscreteScheduler)
    else:
        kinds = [kind for kind in installed if _suits(kind, pipeline.__class__)]
    by_name = {kind.__name__: kind for kind in (type(own), *kinds)}
    short = {alias: by_name[name] for alias, names in _SHORT_NAMES.items() for name in names if name in by_name}
    choices = short | dict(sorted(by_name.items()))
    if sampler not in choices:
        raise InvalidRequestError(
            f"sampler {sampler!r:.100} does not suit this model; use one of: {', '.join(choices)}"
        )
    return choices[sampler]


def _relatives(pipeline: Any) -> list[Any]:
    """The scheduler classes that read the same kind of prediction as the pipeline's own does."""
    own = pipeline.scheduler
    names = {kind.__name__ for kind in own.compatibles}
    # A latent consistency pipeline needs its own scheduler, but Stable Diffusion that was saved with one does not.
    declared = inspect.signature(type(pipeline)).parameters["scheduler"].annotation
    if type(own).__name__ in _ALSO_FOR_KARRAS_MODELS and KarrasDiffusionSchedulers.__name__ in str(declared):
        names.update(KarrasDiffusionSchedulers.__members__)
    if names >= KarrasDiffusionSchedulers.__members__.keys():
        names.update(_ALSO_FOR_KARRAS_MODELS)
    return [getattr(diffusers, name) for name in names if hasattr(diffusers, name)]


@cache
def _suits(kind: Any, pipeline_class: Any) -> bool:
    """A pipeline that does not let the scheduler scale its input would be silently wrong with one that must."""
    source = inspect.getsource(pipeline_class.__call__)
    if "use_clipped_model_output=" in source and not _takes(kind.step, "use_clipped_model_output"):
        return False
    if "scale_model_input" in source:
        return True
    return _takes(kind.step, "generator") and getattr(kind(), "init_noise_sigma", None) == 1


def check_custom_schedule(scheduler: Any, name: str, values: list[float]) -> None:
    """Raise unless the scheduler takes these `timesteps` or `sigmas`."""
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
        pass  # it needs more from its pipeline, so only the run can tell


def _shift_arguments(scheduler: Any) -> dict[str, float]:
    """What a pipeline would work out from the picture's size."""
    return {"mu": 1.0} if scheduler.config.get("use_dynamic_shifting") else {}


def check_steps(scheduler: Any, steps: int) -> None:
    limit = scheduler.config.get("num_train_timesteps", 1000)

    def can_schedule(count: int) -> bool:
        if not hasattr(scheduler, "alphas_cumprod"):  # flow matching, which needs the size and takes any count
            return True
        trial = deepcopy(scheduler)
        try:
            trial.set_timesteps(count, **_shift_arguments(trial))
        except (ValueError, IndexError):
            return False
        return bool(trial.timesteps.max() < len(trial.alphas_cumprod))

    if steps > limit or not can_schedule(steps):
        would_do = next(filter(can_schedule, sorted(range(1, limit + 1), key=lambda count: abs(count - steps))), None)
        raise InvalidRequestError(f"the scheduler cannot take num_inference_steps={steps}; {would_do} would do")
