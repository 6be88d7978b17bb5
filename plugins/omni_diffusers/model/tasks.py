"""Finds the tasks that a model can do: that of its own pipeline, and those of that pipeline's siblings in diffusers."""

import inspect
from collections.abc import Mapping

import diffusers
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.pipelines import auto_pipeline

from omni_diffusers.model.components import private_copy
from omni_diffusers.payload import Task

PipelineClass = type[DiffusionPipeline]


def parameters_of(pipeline: DiffusionPipeline | PipelineClass) -> dict[str, inspect.Parameter]:
    """The parameters that a pipeline is called with."""
    return dict(inspect.signature(pipeline.__call__).parameters)


def first_parameter(pipeline: DiffusionPipeline, *names: str) -> str | None:
    """The first of these names that is a parameter of the pipeline. Families name the same thing differently."""
    parameters = parameters_of(pipeline)
    for name in names:
        if name in parameters:
            return name
    return None


def control_model_of(pipeline: DiffusionPipeline) -> ModelMixin | None:
    """The pipeline's ControlNet or T2I adapter, if it has one."""
    for name in ("controlnet", "adapter"):
        if pipeline.components.get(name) is not None:
            return pipeline.components[name]
    return None


def control_parameter_of(pipeline: DiffusionPipeline) -> str | None:
    """The parameter that takes a request's `control_image`, if the pipeline needs one."""
    parameters = parameters_of(pipeline)
    if "control_mask" in parameters:  # its `control_image` is the picture to repaint
        return None
    for name in ("control_image", "conditioning_frames"):
        if name in parameters:
            return name
    if "image" in parameters and control_model_of(pipeline) is not None:
        return "image"
    return None


def mask_parameter_of(pipeline: DiffusionPipeline) -> str | None:
    """The parameter that takes a request's `mask`, if the pipeline needs one."""
    return first_parameter(pipeline, "mask_image", "control_mask")


def pipelines_by_task(pipeline: DiffusionPipeline) -> dict[Task, DiffusionPipeline]:
    """A pipeline for each task that the model can do. All of them use the given pipeline's modules."""
    pipelines = {}
    for task, pipeline_class in _classes_by_task(pipeline).items():
        if pipeline_class is type(pipeline):
            pipelines[task] = pipeline
        elif pipeline_class is not None and _has_components_for(pipeline, pipeline_class):
            pipelines[task] = _build_sibling(pipeline, pipeline_class)
    return pipelines


def _classes_by_task(pipeline: DiffusionPipeline) -> dict[Task, PipelineClass | None]:
    """The class for each task that the model's weights suit, or None where diffusers has no such class."""
    own = type(pipeline)
    edit = _sibling_class(own, auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING)
    inpaint = _sibling_class(own, auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING)
    if inpaint and "control_mask" in parameters_of(inpaint):  # it needs a ControlNet that was trained to inpaint
        inpaint = None

    if mask_parameter_of(pipeline):
        return {Task.INPAINT: own}
    if "image" in parameters_of(pipeline) and control_parameter_of(pipeline) != "image":
        if own is not edit:
            return {Task.EDIT: own}
        if own is _sibling_class(own, auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING):  # its picture is optional
            return {Task.GENERATE: own, Task.EDIT: own, Task.INPAINT: inpaint}
        return {Task.EDIT: own, Task.INPAINT: inpaint}
    if own is diffusers.WanPipeline and pipeline.config.get("expand_timesteps"):
        # Wan2.2 TI2V is published as a WanPipeline, and no table of diffusers links it to this class.
        return {Task.GENERATE: own, Task.EDIT: diffusers.WanImageToVideoPipeline}
    return {Task.GENERATE: own, Task.EDIT: edit, Task.INPAINT: inpaint}


def _sibling_class(pipeline_class: PipelineClass, table: Mapping[str, PipelineClass]) -> PipelineClass | None:
    """The class of the same family in one of the tables of diffusers' auto pipelines."""
    return auto_pipeline._get_task_class(table, pipeline_class.__name__, throw_error_if_not_exist=False)


def _has_components_for(pipeline: DiffusionPipeline, sibling_class: PipelineClass) -> bool:
    available = {*pipeline.config, *pipeline.components}
    for name, parameter in inspect.signature(sibling_class).parameters.items():
        if name not in available and parameter.default is parameter.empty:
            return False
    return True


def _build_sibling(pipeline: DiffusionPipeline, sibling_class: PipelineClass) -> DiffusionPipeline:
    """Build another class on the same modules. `from_pipe` would share the scheduler and cast the weights."""
    available = {**pipeline.config, **private_copy(pipeline).components}
    arguments = {name: available[name] for name in inspect.signature(sibling_class).parameters if name in available}
    return sibling_class(**arguments)
