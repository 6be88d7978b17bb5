"""The tasks that are served, what each takes, and which task a model was saved for. This module loads no torch."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from omni_core.sdk import model_file
from omni_transformers.model.files import read_json

LONGEST_CHUNK_SECONDS = 120  # of a recording; attention's work grows with the square of its length
_Label = Annotated[str, Field(min_length=1, max_length=1000)]


def _as_labels(value: object) -> object:
    return [label.strip() for label in value.split(",") if label.strip()] if isinstance(value, str) else value


def _check_template(template: str) -> str:
    """transformers fills it with `str.format`, which would obey any other field in braces."""
    if template.count("{}") != 1 or {"{", "}"} & set(template.replace("{}", "")):
        raise ValueError("it must have {} once, where the label goes, and no other braces")
    return template


_Labels = Annotated[list[_Label], Field(min_length=1, max_length=1000, fail_fast=True), BeforeValidator(_as_labels)]
_TopK = Annotated[int | None, Field(ge=1, le=100_000)]
_Share = Annotated[float | None, Field(ge=0, le=1)]


class Parameters(BaseModel):
    """The keywords of a pipeline that a request may give. The pipelines themselves would pass over a misspelt one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Tagging(Parameters):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    ignore_labels: Annotated[list[_Label], Field(max_length=1000)] | None = None
    stride: int | None = Field(None, ge=0)


class _Filling(Parameters):
    top_k: _TopK = None
    targets: _Labels | None = None


class _Classifying(Parameters):
    top_k: _TopK = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class _ZeroShot(Parameters):
    candidate_labels: _Labels
    hypothesis_template: Annotated[_Label, AfterValidator(_check_template)] | None = None


class _ZeroShotText(_ZeroShot):
    multi_label: bool | None = None


class _Pooling(Parameters):
    pool: bool | None = None


class _Detecting(Parameters):
    threshold: _Share = None


class _ZeroShotDetecting(_Detecting):
    candidate_labels: _Labels
    top_k: _TopK = None


class _Segmenting(_Detecting):
    subtask: Literal["semantic", "instance", "panoptic"] | None = None
    mask_threshold: _Share = None
    overlap_mask_area_threshold: _Share = None


class _Transcribing(Parameters):
    chunk_length_s: float | None = Field(None, ge=1, le=LONGEST_CHUNK_SECONDS)
    return_timestamps: Literal["char", "word"] | None = None


class Task(NamedTuple):
    reads: Literal["text", "picture", "audio"]
    parameters: type[Parameters]
    class_endings: tuple[str, ...] = ()  # of the models that do nothing else


TASKS = {
    "token-classification": Task("text", _Tagging, ("ForTokenClassification",)),
    "fill-mask": Task("text", _Filling),
    "zero-shot-classification": Task("text", _ZeroShotText),
    "text-classification": Task("text", _Classifying),
    "feature-extraction": Task("text", Parameters),
    "image-classification": Task(
        "picture", _Classifying, ("ForImageClassification", "ForImageClassificationWithTeacher")
    ),
    "image-feature-extraction": Task("picture", _Pooling),
    "object-detection": Task("picture", _Detecting, ("ForObjectDetection",)),
    "image-segmentation": Task("picture", _Segmenting, ("Segmentation",)),
    "depth-estimation": Task("picture", Parameters, ("ForDepthEstimation",)),
    "zero-shot-image-classification": Task("picture", _ZeroShot),
    "zero-shot-object-detection": Task("picture", _ZeroShotDetecting),
    "automatic-speech-recognition": Task("audio", _Transcribing, ("ForCTC",)),
    "audio-classification": Task("audio", _Classifying, ("ForAudioClassification",)),
    "zero-shot-audio-classification": Task("audio", _ZeroShot),
}
ALIASES = {"ner": "token-classification", "sentiment-analysis": "text-classification"}


def only_task_of(model: str, architecture: str) -> str | None:
    """The task of a model that no other family serves. `architecture` is the class that saved it."""
    config = read_json(model, "config.json")
    if not architecture:
        return None
    if any(model_file(model, name) for name in ("preprocessor_config.json", "processor_config.json")):
        from transformers.models.auto import modeling_auto as auto

        by_class = {
            "zero-shot-object-detection": auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES,
            "zero-shot-image-classification": auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
            "image-feature-extraction": auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
            "audio-classification": auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
            "zero-shot-audio-classification": {"clap": "ClapModel"},
        }
        for task, classes in by_class.items():
            if classes.get(config.get("model_type")) == architecture:
                return task
    return next((name for name, task in TASKS.items() if architecture.endswith(task.class_endings)), None)


def usual_task_of(model: str, architecture: str) -> str | None:
    """As `only_task_of`, but also for a text model that would otherwise give vectors or labels."""
    task = only_task_of(model, architecture)
    if task is None and architecture.endswith("ForMaskedLM"):
        return "fill-mask"
    if task is None and architecture.endswith("ForSequenceClassification"):
        labels = map(str, read_json(model, "config.json").get("id2label", {}).values())
        is_for_inference = any(label.lower().startswith("entail") for label in labels)
        return "zero-shot-classification" if is_for_inference else "text-classification"
    return task or ("feature-extraction" if architecture.endswith("Model") and "LMHead" not in architecture else None)
