from omni_core import Preparer, Runner, RunnerFamily, RunnerSpec, Settings, model_file


class ChatFamily(RunnerFamily):
    name = "chat"
    priority = -1  # many kinds of model have a config.json

    def serves(self, model: str) -> bool:
        return model_file(model, "config.json") is not None

    def preparer(self, model: str, settings: Settings) -> Preparer:
        from omni_transformers.chat.preparer import ChatPreparer

        return ChatPreparer(model, settings)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_transformers.chat.runner import ChatRunner

        return ChatRunner(spec)


class EmbeddingFamily(RunnerFamily):
    name = "embedding"
    config_files = ("1_Pooling/config.json", "sentence_bert_config.json")

    def serves(self, model: str) -> bool:
        return model_file(model, "modules.json") is not None

    def preparer(self, model: str, settings: Settings) -> Preparer:
        from omni_transformers.embed.preparer import EmbedPreparer

        return EmbedPreparer(model, settings)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_transformers.embed.runner import EmbedRunner

        return EmbedRunner(spec)
