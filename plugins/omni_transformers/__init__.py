"""Serves transformers models for chat and for embeddings. This module has the hooks, and imports nothing heavy."""

import os

import omni_core.testing
from omni_core import Command, hookimpl

OMNI_INTERFACE = 1


@hookimpl
def omni_runners() -> "list[omni_core.RunnerFamily]":
    from omni_transformers.families import ChatFamily, EmbeddingFamily

    return [ChatFamily(), EmbeddingFamily()]


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_transformers.settings import TextSettings

    return [TextSettings]


@hookimpl
def omni_tiny_models() -> "list[omni_core.testing.TinyModel]":
    from omni_transformers.tiny import conformance_models

    return conformance_models()


@hookimpl
def omni_commands() -> list[Command]:
    return [
        Command("chat", "Talk to a language model, or run a file of prompts.", "omni_transformers.cli:chat"),
        Command("embed", "Turn each line of a file into a vector.", "omni_transformers.cli:embed"),
    ]


@hookimpl
def omni_before_command() -> None:
    """Keep transformers' warnings out of a command's output, unless the user has asked for them."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
