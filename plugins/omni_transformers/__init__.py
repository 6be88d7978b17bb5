"""Serves transformers models for chat, embeddings, scores and speech. This module imports nothing heavy."""

import os

import omni_core.testing
from omni_core import Command, hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_runners() -> "list[omni_core.RunnerFamily]":
    from omni_transformers import families

    return [
        families.ChatFamily(),
        families.EmbeddingFamily(),
        families.PlainEncoderFamily(),
        families.ScoreFamily(),
        families.SpeechFamily(),
        families.Seq2SeqFamily(),
        families.SpeakFamily(),
        families.TaskFamily(),
    ]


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
        Command("rerank", "Score each document of a file against a query.", "omni_transformers.cli:rerank"),
        Command("classify", "Give each line of a file its likeliest label.", "omni_transformers.cli:classify"),
        Command("transcribe", "Write down the speech in a recording.", "omni_transformers.speech.cli:transcribe"),
        Command("speak", "Read a text aloud, or make a sound.", "omni_transformers.speak.cli:speak"),
        Command("run", "Run another task of transformers' pipelines.", "omni_transformers.tasks.cli:run"),
    ]


@hookimpl
def omni_before_command() -> None:
    """Keep transformers' warnings out of a command's output, unless the user has asked for them."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
