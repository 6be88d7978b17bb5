"""The families of text and speech models. Each imports transformers only when it has a model to serve."""

from pathlib import Path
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
    RunRequest,
    Settings,
    SettingsSection,
    SpeakRequest,
    TranscribeRequest,
)
from omni_core.sdk import model_file
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.model.checkpoint import inspect_checkpoint
from omni_transformers.model.files import architecture_of, read_json
from omni_transformers.model.gguf_files import gguf_names
from omni_transformers.settings import TextSettings
from omni_transformers.tasks.catalogue import only_task_of

_ONLY_FOR_DECODERS = {"lora_modules", "default_lora", "compile", "pipeline_parallel_size", "pipeline_layers"}
_ONLY_FOR_DECODERS |= {
    "tensor_parallel_size",
    "speculative_method",
    "speculative_model",
    "gpu_memory_utilization",
    "max_chat_pictures",
}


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
        architecture = architecture_of(model)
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
        return architecture_of(model) == "WhisperForConditionalGeneration"

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        return name != "max_num_batched_tokens" and super().uses_setting(section, name)  # it batches by recordings


class Seq2SeqFamily(_Family):
    """Encoder-decoder language models, such as T5 and BART."""

    name = "encoder-decoder"
    request_types = (ChatRequest,)
    preparer_class = "omni_transformers.seq2seq.preparer:Seq2SeqPreparer"
    runner_class = "omni_transformers.seq2seq.runner:Seq2SeqRunner"
    config_files = ("generation_config.json",)

    def serves(self, model: str) -> bool:
        architecture = architecture_of(model)
        if not architecture.endswith(("ConditionalGeneration", "MTModel", "WithLMHeadModel", "EncoderDecoderModel")):
            return False
        from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

        config = read_json(model, "config.json")
        # That table also has models that read sound or pictures, and they have no encoder of their own.
        has_other_parts = "text_config" in config and not config.get("is_encoder_decoder")
        return config.get("model_type") in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and not has_other_parts

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        return name not in _ONLY_FOR_DECODERS and super().uses_setting(section, name)


class TaskFamily(_Family):
    """The other tasks of transformers' pipelines, such as tagging a text or classifying a picture."""

    name = "task"
    request_types = (RunRequest,)
    preparer_class = "omni_transformers.tasks.preparer:TaskPreparer"
    runner_class = "omni_transformers.tasks.runner:TaskRunner"
    config_files = ("preprocessor_config.json",)

    def serves(self, model: str) -> bool:
        return only_task_of(model, architecture_of(model)) is not None

    def is_chosen_by(self, settings: Settings) -> bool:
        return settings.section(TextSettings).task is not None

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        return name not in ("lora_modules", "compile") and super().uses_setting(section, name)


class SpeakFamily(_Family):
    """Models that turn a text into speech or music."""

    name = "text-to-audio"
    request_types = (SpeakRequest,)
    preparer_class = "omni_transformers.speak.preparer:SpeakPreparer"
    runner_class = "omni_transformers.speak.runner:SpeakRunner"
    config_files = ("generation_config.json",)

    def serves(self, model: str) -> bool:
        architecture = architecture_of(model)
        if not architecture or architecture.endswith(("CausalLM", "LMHeadModel")) or "Omni" in architecture:
            return False  # this spares importing transformers; an Omni model is a language model first
        from transformers.models.auto import modeling_auto as auto

        tables = (auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES, auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES)
        return any(architecture in table.values() for table in tables)

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        unusable = ("lora_modules", "compile", "max_num_batched_tokens", "device_graphs")
        return name not in unusable and super().uses_setting(section, name)

    def extra_files(self, settings: Settings) -> list[Path]:
        chosen = settings.section(TextSettings)
        named = [*(chosen.voices or {}).values(), chosen.vocoder]
        return [Path(name) for name in named if name and Path(name).exists()]


def _is_classifier(model: str) -> bool:
    """sentence-transformers saves a cross-encoder with one module, and an embedding model with several."""
    architecture = architecture_of(model)
    if not architecture.endswith("ForSequenceClassification") or only_task_of(model, architecture):  # it reads sound
        return False
    return len(read_json(model, "modules.json")) < 2
