"""The families of text and speech models. Each imports transformers only when it has a model to serve."""

from pkgutil import resolve_name

from omni_core import (
    ChatRequest,
    Checkpoint,
    ClassifyRequest,
    EmbedRequest,
    Preparer,
    PreparerSpec,
    RerankRequest,
    Runner,
    RunnerFamily,
    RunnerSpec,
    Settings,
    SettingsSection,
    TranscribeRequest,
)
from omni_core.sdk import model_file
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.model.checkpoint import inspect_checkpoint
from omni_transformers.model.files import read_json
from omni_transformers.model.gguf_files import gguf_names


class _Family(RunnerFamily):
    """A family of models that are recognised by their config.json."""

    priority = -1  # many kinds of model have such a file, so any other plugin's family goes first
    applies_transforms = True
    preparer_class: str  # as "module:class", so that it is imported only when it is needed
    runner_class: str

    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        return resolve_name(self.preparer_class)(spec)

    def runner(self, spec: RunnerSpec) -> Runner:
        return resolve_name(self.runner_class)(spec)

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint:
        return inspect_checkpoint(model, settings)


class ChatFamily(_Family):
    """Causal language models, which answer conversations and continue texts. Some also read pictures."""

    name = "chat"
    request_types = (ChatRequest,)
    splits_across_ranks = True
    preparer_class = "omni_transformers.prompt.preparer:ChatPreparer"
    runner_class = "omni_transformers.chat.runner:ChatRunner"
    priority = -2  # it takes whatever is left, and says why it cannot serve that

    def serves(self, model: str) -> bool:
        return model_file(model, "config.json") is not None or bool(gguf_names(model))


class EmbeddingFamily(_Family):
    """Models in the folder format of sentence-transformers, which turn a text into a vector."""

    name = "embedding"
    request_types = (EmbedRequest,)
    preparer_class = "omni_transformers.embed.preparer:EmbedPreparer"
    runner_class = "omni_transformers.embed.runner:EmbedRunner"
    priority = 0
    config_files = ("1_Pooling/config.json", "sentence_bert_config.json")

    def serves(self, model: str) -> bool:
        return model_file(model, "modules.json") is not None and not _is_classifier(model)

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint:
        folder = SentenceFolder(model)
        checkpoint = inspect_checkpoint(model, settings, folder.encoder.subfolder)
        for part in folder.after_pooling:
            if part.has_weights:
                part.weights(model, settings, checkpoint.variant)  # so that a pickle is refused before any download
        return checkpoint


class PlainEncoderFamily(EmbeddingFamily):
    """Encoders such as BERT with no files from sentence-transformers. A text's vector is the mean of its tokens'."""

    name = "encoder"
    priority = -1

    def serves(self, model: str) -> bool:
        config = read_json(model, "config.json")
        architecture = _architecture_of(model)
        has_other_head = (
            not architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")) or "LMHead" in architecture
        )
        if has_other_head or config.get("is_decoder") or config.get("is_encoder_decoder"):
            return False
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        # A pooling file shows that modules.json has been lost, and the mean might give other vectors.
        is_encoder = config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return is_encoder and model_file(model, "1_Pooling/config.json") is None


class ScoreFamily(_Family):
    """Sequence classifiers. One that has a single label is a reranker."""

    name = "classifier"
    request_types = (ClassifyRequest, RerankRequest)
    preparer_class = "omni_transformers.score.preparer:ScorePreparer"
    runner_class = "omni_transformers.score.runner:ScoreRunner"

    def serves(self, model: str) -> bool:
        return _is_classifier(model)


class SpeechFamily(_Family):
    """Whisper models, which write down speech."""

    name = "speech"
    request_types = (TranscribeRequest,)
    preparer_class = "omni_transformers.speech.preparer:SpeechPreparer"
    runner_class = "omni_transformers.speech.runner:SpeechRunner"
    config_files = ("generation_config.json", "preprocessor_config.json")

    def serves(self, model: str) -> bool:
        return _architecture_of(model) == "WhisperForConditionalGeneration"

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        return name != "max_num_batched_tokens" and super().uses_setting(section, name)  # it batches by recordings


def _architecture_of(model: str) -> str:
    """The class that saved the model, or an empty string if its config names none."""
    config = read_json(model, "config.json")
    names = config.get("architectures") if isinstance(config, dict) else None
    return str(names[0]) if names else ""


def _is_classifier(model: str) -> bool:
    """sentence-transformers saves a cross-encoder with one module, and an embedding model with several."""
    return _architecture_of(model).endswith("ForSequenceClassification") and len(read_json(model, "modules.json")) < 2
