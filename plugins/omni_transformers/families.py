"""The two families of text models. Each imports transformers only when it has a model to serve."""

from omni_core import Preparer, PreparerSpec, Runner, RunnerFamily, RunnerSpec, model_file


class ChatFamily(RunnerFamily):
    """Causal language models, which answer conversations and continue texts."""

    name = "chat"
    priority = -1  # many kinds of model have a config.json, so any other family goes first
    applies_transforms = True

    def serves(self, model: str) -> bool:
        return model_file(model, "config.json") is not None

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

    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        from omni_transformers.embed.preparer import EmbedPreparer

        return EmbedPreparer(spec.model, spec.settings)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_transformers.embed.runner import EmbedRunner

        return EmbedRunner(spec)
