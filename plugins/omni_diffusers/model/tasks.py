"""What a model can do: its own pipeline, and diffusers' siblings of it on the same weights."""

import inspect
from typing import Any

import diffusers
from diffusers.pipelines import auto_pipeline as auto

from omni_diffusers.model.loading import private_copy

GENERATE, EDIT, INPAINT = "generate", "edit", "inpaint"


def parameters_of(pipeline: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipeline.__call__).parameters)


def control_model_of(pipeline: Any) -> Any:
    """Its ControlNet or T2I adapter, or None."""
    for name in ("controlnet", "adapter"):
        if pipeline.components.get(name) is not None:
            return pipeline.components[name]
    return None


def control_parameter_of(pipeline: Any) -> str | None:
    """The parameter that takes a request's `control_image`, if the pipeline needs one."""
    takes = parameters_of(pipeline)
    if "control_mask" in takes:  # its `control_image` is the picture to repaint
        return None
    for name in ("control_image", "conditioning_frames"):
        if name in takes:
            return name
    if "image" in takes and control_model_of(pipeline) is not None:
        return "image"
    return None


def mask_parameter_of(pipeline: Any) -> str | None:
    """The parameter that takes a request's `mask`, if the pipeline needs one."""
    takes = parameters_of(pipeline)
    return next((name for name in ("mask_image", "control_mask") if name in takes), None)


def tasks_of(pipeline: Any) -> dict[str, Any]:
    """A pipeline for each task that the model can do."""
    tasks = {}
    for task, kind in _classes_for_tasks(pipeline).items():
        if kind is type(pipeline):
            tasks[task] = pipeline
        elif kind is not None and _can_build(pipeline, kind):
            tasks[task] = _view(pipeline, kind)
    return tasks


def _classes_for_tasks(pipeline: Any) -> dict[str, Any]:
    own = type(pipeline)

    def sibling(table: Any) -> Any:
        return auto._get_task_class(table, own.__name__, throw_error_if_not_exist=False)

    edit = sibling(auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING)
    inpaint = sibling(auto.AUTO_INPAINT_PIPELINES_MAPPING)
    if inpaint and "control_mask" in parameters_of(inpaint):  # it needs a ControlNet that was trained to inpaint
        inpaint = None

    if mask_parameter_of(pipeline):
        return {INPAINT: own}
    if "image" in parameters_of(pipeline) and control_parameter_of(pipeline) != "image":
        if own is not edit:
            return {EDIT: own}
        if own is sibling(auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING):  # its picture is optional
            return {GENERATE: own, EDIT: own, INPAINT: inpaint}
        return {EDIT: own, INPAINT: inpaint}
    if own is diffusers.WanPipeline and pipeline.config.get("expand_timesteps"):
        # Wan2.2 TI2V is published as a WanPipeline, and no table of diffusers links it to this class.
        return {GENERATE: own, EDIT: diffusers.WanImageToVideoPipeline}
    return {GENERATE: own, EDIT: edit, INPAINT: inpaint}


def _can_build(pipeline: Any, kind: Any) -> bool:
    have = {*pipeline.config, *pipeline.components}
    wanted = inspect.signature(kind).parameters
    return all(name in have or parameter.default is not parameter.empty for name, parameter in wanted.items())


def _view(pipeline: Any, kind: Any) -> Any:
    """Not `from_pipe`, which shares the scheduler and casts the shared weights."""
    have = {**pipeline.config, **private_copy(pipeline).components}
    return kind(**{name: have[name] for name in inspect.signature(kind).parameters if name in have})
