"""The choice of sampler: diffusers' schedulers, as far as they suit the model and its pipeline."""

import inspect
from copy import deepcopy
from functools import cache
from typing import Any

import diffusers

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


def make_scheduler(pipeline: Any, sampler: str | None, flow_shift: float | None) -> Any:
    """A new one, for one run."""
    own, config = pipeline.scheduler, pipeline.scheduler.config
    if sampler is None and flow_shift is None:
        return deepcopy(own)
    kind = _find(pipeline, sampler) if sampler else type(own)
    follows_flow = config.get("use_flow_sigmas") or ("shift" in config and not hasattr(own, "alphas_cumprod"))
    if flow_shift is not None and (not follows_flow or config.get("use_dynamic_shifting")):
        raise InvalidRequestError("this model's scheduler would ignore flow_shift")
    changes = {}
    if follows_flow and (shift := flow_shift or config.get("flow_shift") or config.get("shift")):
        changes["flow_shift" if _takes(kind, "flow_shift") else "shift"] = shift
    return kind.from_config(config, **changes)


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _find(pipeline: Any, sampler: str) -> Any:
    own = pipeline.scheduler
    if own.config.get("use_flow_sigmas"):
        kinds = [kind for kind in own.compatibles if _takes(kind, "use_flow_sigmas")]
        kinds.append(diffusers.FlowMatchEulerDiscreteScheduler)
    else:
        kinds = [kind for kind in own.compatibles if _suits(kind, pipeline.__class__)]
    by_name = {kind.__name__: kind for kind in (type(own), *kinds)}
    short = {alias: by_name[name] for alias, names in _SHORT_NAMES.items() for name in names if name in by_name}
    if sampler not in (choices := short | dict(sorted(by_name.items()))):
        raise InvalidRequestError(f"sampler {sampler!r} does not suit this model; use one of: {', '.join(choices)}")
    return choices[sampler]


@cache
def _suits(kind: Any, pipeline_class: Any) -> bool:
    """A pipeline that does not let the scheduler scale its input would be silently wrong with one that must."""
    if not hasattr(kind, "step"):  # diffusers' stand-in for a scheduler whose library is missing
        return False
    if "scale_model_input" in inspect.getsource(pipeline_class.__call__):
        return True
    return _takes(kind.step, "generator") and getattr(kind(), "init_noise_sigma", None) == 1


def check_steps(scheduler: Any, steps: int) -> None:
    limit = scheduler.config.get("num_train_timesteps", 1000)

    def can_schedule(count: int) -> bool:
        if not hasattr(scheduler, "alphas_cumprod"):  # flow matching, which needs the size and takes any count
            return True
        trial = deepcopy(scheduler)
        try:
            trial.set_timesteps(count, **({"mu": 1.0} if trial.config.get("use_dynamic_shifting") else {}))
        except (ValueError, IndexError):
            return False
        return bool(trial.timesteps.max() < len(trial.alphas_cumprod))

    if steps > limit or not can_schedule(steps):
        would_do = next(filter(can_schedule, sorted(range(1, limit + 1), key=lambda count: abs(count - steps))), None)
        raise InvalidRequestError(f"the scheduler cannot take num_inference_steps={steps}; {would_do} would do")
