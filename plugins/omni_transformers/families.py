"""The two families of text models. Each imports transformers only when it has a model to serve."""

from omni_core import Checkpoint, Preparer, PreparerSpec, Runner, RunnerFamily, RunnerSpec, Settings, model_file
from omni_transformers.checkpoint import inspect_checkpoint
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.gguf_files import gguf_names


class ChatFamily(RunnerFamily):
    """Causal language models, which answer conversations and continue texts."""

    name = "chat"
    priority = -1  # many kinds of model have a config.json, so any other family goes first
    applies_transforms = True

    def serves(self, model: str) -> bool:
        return model_file(model, "config.json") is not None or bool(gguf_names(model))

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint:
        return inspect_checkpoint(model, settings)

    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        from omni_transformers.chat.preparer import ChatPreparer

        return ChatPreparer(spec)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_transformers.chat.runner import ChatRunner

        return ChatRunner(spec)


class EmbeddingFamily(RunnerFamily):
    """Models in the folder format of sentence-transformers, which turn a text into a vector."""

    name = "embedding"
    applies_transforms = True
    config_files = ("1_Pooling/config.json", "sentence_bert_config.json")

    def serves(self, model: str) -> bool:
        return model_file(model, "modules.json") is not None

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint:
        folder = SentenceFolder(model)
        checkpoint = inspect_checkpoint(model, settings, folder.encoder.subfolder)
        for part in folder.after_pooling:
            if part.has_weights:
                part.weights(model, settings, checkpoint.variant)  # so that a pickle is refused before any download
        return checkpoint

    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        from omni_transformers.embed.preparer import EmbedPreparer

        return EmbedPreparer(spec.model, spec.settings, spec.platform)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_transformers.embed.runner import EmbedRunner

        return EmbedRunner(spec)
