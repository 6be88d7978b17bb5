"""The pipeline classes of the installed diffusers, and which of them can be built tiny."""

import inspect
from functools import cache

import diffusers

from sweeps import (  # noqa: F401 - importing them registers their families
    pipelines_dit,
    pipelines_flux,
    pipelines_long_video,
    pipelines_stable_diffusion,
    pipelines_unets,
    pipelines_video,
)
from sweeps.pipeline_family import build, family_of


def exported_names():
    """Found without importing the classes, which takes seconds. A few of these are no pipelines."""
    return sorted(name for name in dir(diffusers) if "Pipeline" in name)


def buildable_names():
    return [name for name in exported_names() if family_of(name)]


def build_named(name):
    return build(getattr(diffusers, name))


@cache
def installed_names():
    names = []
    for name in exported_names():
        kind = getattr(diffusers, name)
        is_pipeline = inspect.isclass(kind) and issubclass(kind, diffusers.DiffusionPipeline)
        if is_pipeline and kind is not diffusers.DiffusionPipeline:
            names.append(name)
    return names
