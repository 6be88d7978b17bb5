"""Builds one of transformers' pipelines from a model's own files, as `transformers.pipeline` would."""

from pkgutil import resolve_name
from typing import Any

import transformers
from transformers import Pipeline, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.pipelines import SUPPORTED_TASKS

from omni_core import Settings, SetupError
from omni_core.sdk import fetch_model_files, list_model_files
from omni_transformers.model.files import fetch_tokenizer, has_vocabulary
from omni_transformers.model.loading import load_tokenizer

_CONFIGS = ("preprocessor_config.json", "processor_config.json", "audio_tokenizer_config.json")


def model_class_for(task: str, model: str, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that the task's pipeline loads. Of several, it is the one that has saved the model."""
    auto_classes = SUPPORTED_TASKS[task]["pt"]
    if task == "automatic-speech-recognition":
        auto_classes = (transformers.AutoModelForCTC,)  # the others generate, and so are no single pass
    for auto_class in auto_classes:
        if type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", {}):
            return auto_class
    raise SetupError(f"{model} is a {config.model_type} model, which has no class for the task {task}")


def build_pipeline(task: str, model: str, settings: Settings, module: PreTrainedModel, **options: Any) -> Pipeline:
    """A pipeline around a module that has been loaded already, or is only a skeleton."""
    named = SUPPORTED_TASKS[task]["impl"]
    pipeline_class = resolve_name(named) if isinstance(named, str) else named
    names = [name for name in list_model_files(model) if name in _CONFIGS]
    folder = str(fetch_model_files(model, ["config.json", *names]))
    source = {"pretrained_model_name_or_path": folder, "trust_remote_code": settings.trust_remote_code}
    # Each of these flags is True if the pipeline needs the part, and None if only some models have one.
    if (pipeline_class._load_image_processor or pipeline_class._load_feature_extractor) and not names:
        raise SetupError(f"{model} has no preprocessor_config.json; save its processor into the same folder")
    if pipeline_class._load_image_processor:
        options["image_processor"] = AutoImageProcessor.from_pretrained(**source)
    if pipeline_class._load_feature_extractor:
        options["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(**source)
    if pipeline_class._load_tokenizer or (pipeline_class._load_tokenizer is None and has_vocabulary(model, "")):
        options["tokenizer"] = load_tokenizer(model, settings)
    if task == "text-to-audio" and names:
        fetch_tokenizer(model, "")
        processor = transformers.AutoProcessor.from_pretrained(**source)
        options["processor"] = processor if isinstance(processor, transformers.ProcessorMixin) else None
    return pipeline_class(model=module, task=task, device=module.device, **options)
