"""Finds, copies and replaces the components of a pipeline: its models, tokenizers and schedulers."""

import copy

from diffusers import DiffusionPipeline, ModelMixin, SchedulerMixin
from torch import nn


def modules_of(pipeline: DiffusionPipeline) -> dict[str, nn.Module]:
    """The components that are torch modules, by name."""
    return {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def denoisers_of(pipeline: DiffusionPipeline) -> dict[str, ModelMixin]:
    """The modules that the pipeline calls at each step, by name. Wan2.2 has two."""
    return {name: part for name, part in modules_of(pipeline).items() if is_denoiser(name)}


def is_denoiser(component: str) -> bool:
    """Whether a module of this name is one that the pipeline calls at each step."""
    return component.startswith(("unet", "transformer"))


def inner_pipelines(pipeline: DiffusionPipeline) -> list[DiffusionPipeline]:
    """The pipelines that this one hands its work to, as Kandinsky's do to a prior and a decoder."""
    return [value for value in vars(pipeline).values() if isinstance(value, DiffusionPipeline)]


def with_inner_pipelines(pipeline: DiffusionPipeline) -> list[DiffusionPipeline]:
    """The pipeline itself, and then its inner pipelines."""
    return [pipeline, *inner_pipelines(pipeline)]


def private_copy(pipeline: DiffusionPipeline) -> DiffusionPipeline:
    """A copy of the pipeline for one run, which shares the weights and the tokenizers.

    Schedulers and guiders hold the state of a run, so the copy has its own.
    """
    duplicate = copy.copy(pipeline)
    for name, value in vars(pipeline).items():
        if isinstance(value, DiffusionPipeline):
            vars(duplicate)[name] = copy.copy(value)
    for name, part in pipeline.components.items():
        holds_state = isinstance(part, SchedulerMixin) or "scheduler" in name or "guider" in name
        if holds_state and part is not None:
            replace_component(duplicate, name, copy.deepcopy(part))
    return duplicate


def replace_component(pipeline: DiffusionPipeline, name: str, replacement: object) -> None:
    """Replace a component in a pipeline and in its inner pipelines, which may have another name for it."""
    replaced = vars(pipeline)[name]
    vars(pipeline)[name] = replacement
    for inner in inner_pipelines(pipeline):
        for inner_name, value in vars(inner).items():
            if value is replaced:
                vars(inner)[inner_name] = replacement
