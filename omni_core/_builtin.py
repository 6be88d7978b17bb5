"""The core's own kinds, scheduler, executors and commands, registered as any plugin's are."""

import os

import omni_core
from omni_core.hookspecs import Command, hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_kinds() -> "list[omni_core.RequestKind]":
    from omni_core.kinds.chat import ChatKind
    from omni_core.kinds.embedding import EmbeddingKind
    from omni_core.kinds.scoring import ClassifyKind, RerankKind
    from omni_core.kinds.speaking import SpeakKind
    from omni_core.kinds.tasks import RunKind
    from omni_core.kinds.transcription import TranscriptionKind
    from omni_core.kinds.visual import ImageKind, VideoKind

    of_texts = [ChatKind(), EmbeddingKind(), RerankKind(), ClassifyKind()]
    return [*of_texts, ImageKind(), VideoKind(), TranscriptionKind(), SpeakKind(), RunKind()]


@hookimpl
def omni_schedulers() -> "list[type[omni_core.SchedulerInterface]]":
    return [omni_core.Scheduler]


@hookimpl
def omni_executors() -> "list[type[omni_core.Executor]]":
    from omni_core.executors.inline import InlineExecutor
    from omni_core.executors.process import ProcessExecutor

    return [InlineExecutor, ProcessExecutor]


@hookimpl
def omni_commands() -> list[Command]:
    return [
        Command("platforms", "What is installed, what is usable, and why not.", "omni_core.cli.listing:platforms"),
        Command("conformance", "Check that a platform does all that is asked.", "omni_core.testing.cli:conformance"),
    ]


@hookimpl
def omni_before_command() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
