"""Runs stock diffusers pipelines, which make pictures, video and sound. This module holds only the plugin's hooks.

To follow a request, read `prepare/preparer.py`, which checks it beside the engine, and then `run/runner.py`, which
computes it in a worker.
"""

import os

import omni_core.testing
from omni_core import Command, hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_runners() -> "list[omni_core.RunnerFamily]":
    from omni_diffusers.family import DiffusersFamily, SoundFamily

    return [DiffusersFamily(), SoundFamily()]


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_diffusers.settings import PipelineSettings

    return [PipelineSettings]


@hookimpl
def omni_tiny_models() -> "list[omni_core.testing.TinyModel]":
    from omni_diffusers.tiny import conformance_models

    return conformance_models()


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("generate", "Make pictures or video with a diffusers pipeline.", "omni_diffusers.cli:generate")]


@hookimpl
def omni_before_command() -> None:
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
