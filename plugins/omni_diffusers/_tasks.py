"""What a model can do: its own pipeline, and diffusers' siblings of it on the same weights."""

import inspect
from typing import Any

import diffusers
from diffusers.pipelines import auto_pipeline as auto

from omni_diffusers._loading import private_copy

GENERATE, EDIT, INPAINT = "generate", "edit", "inpaint"


def parameters_of(pipeline: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipeline.__call__).parameters)


def tasks_of(pipeline: Any) -> dict[str, Any]:
    own, takes = type(pipeline), parameters_of(pipeline)

    def sibling(table: Any) -> Any:
        return auto._get_task_class(table, own.__name__, throw_error_if_not_exist=False)

    edit, inpaint = sibling(auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING), sibling(auto.AUTO_INPAINT_PIPELINES_MAPPING)
    classes: dict[str, Any]
    if "mask_image" in takes:
        classes = {INPAINT: own}
    elif "image" in takes:
        picture_is_optional = own is edit is sibling(auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING)
        classes = {GENERATE: own if picture_is_optional else None, EDIT: own, INPAINT: inpaint if own is edit else None}
    elif own is diffusers.WanPipeline and pipeline.config.get("expand_timesteps"):
        # Wan2.2 TI2V is published as a WanPipeline, and no table of diffusers links it to this class.
        classes = {GENERATE: own, EDIT: diffusers.WanImageToVideoPipeline}
    else:
        classes = {GENERATE: own, EDIT: edit, INPAINT: inpaint}
    views = {task: pipeline if kind is own else _view(pipeline, kind) for task, kind in classes.items() if kind}
    return {task: view for task, view in views.items() if view}


def _view(pipeline: Any, kind: Any) -> Any:
    """Not `from_pipe`, which shares the scheduler and casts the shared weights."""
    have = {**pipeline.config, **private_copy(pipeline).components}
    wanted = inspect.signature(kind).parameters
    if any(name not in have and wanted[name].default is inspect.Parameter.empty for name in wanted):
        return None
    return kind(**{name: have[name] for name in wanted if name in have})
