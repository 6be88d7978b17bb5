"""Reads what a sentence-transformers folder says about its model."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from omni_core import Settings, SetupError
from omni_core.sdk import UncachedFileError
from omni_transformers.model.checkpoint import usable_weights
from omni_transformers.model.files import WeightFiles, find_weights, path_in, read_json

_KINDS_AFTER_POOLING = ("Dense", "Normalize", "LayerNorm", "Dropout")
_KINDS_THAT_NEED_SETTINGS = ("Pooling", "Dense")  # a guess would give other vectors
_KINDS_WITHOUT_SETTINGS = ("Normalize", "Dropout")  # most folders have no file for these
# Any other value of one of these options would change the vectors in a way that the runner does not implement.
_SUPPORTED_ENCODER_OPTIONS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "processing_kwargs": None,
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}


class Part(NamedTuple):
    """One entry of `modules.json`."""

    kind: str  # the name of its class in sentence-transformers, such as "Pooling"
    subfolder: str
    config: dict[str, Any]  # as read from its JSON file

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Transformer", "Dense", "LayerNorm")

    def weights(self, model: str, settings: Settings, variant: str | None) -> WeightFiles:
        """Return the part's weight files. Most models have a variant only of the encoder, so the plain ones will do."""
        if find_weights(model, self.subfolder, variant) is None:
            variant = None
        return usable_weights(model, settings, self.subfolder, variant)


# What sentence-transformers makes of a model that has no `modules.json`.
_PLAIN_ENCODER = [Part("Transformer", "", {}), Part("Pooling", "", {"pooling_mode": "mean"})]


class SentenceFolder:
    """The parts and prompts of a model. Building it raises `SetupError` for a model that the runner cannot honour."""

    def __init__(self, model: str) -> None:
        parts = [_read_part(model, entry) for entry in read_json(model, "modules.json")] or _PLAIN_ENCODER
        _check_kinds(model, parts)
        self.encoder = parts[0]
        self.pooling = parts[1]
        self.after_pooling = parts[2:]
        _check_encoder_options(model, self.encoder)

        config = read_json(model, "config_sentence_transformers.json")
        self.prompts: dict[str, str] = config.get("prompts") or {}  # texts to put before an input, by name
        self.default_prompt_name: str | None = config.get("default_prompt_name")
        self.truncate_dim: int | None = config.get("truncate_dim")  # how many of a vector's values are kept


def _read_part(model: str, entry: dict[str, str]) -> Part:
    subfolder = entry["path"]
    if PurePosixPath(subfolder).is_absolute() or ".." in PurePosixPath(subfolder).parts:
        raise SetupError(f"{model} names the folder {subfolder!r}, which is outside it")
    kind = entry["type"]
    if kind.startswith("sentence_transformers."):  # a class from elsewhere keeps its full name, and is refused later
        kind = kind.rpartition(".")[2]

    file_name = "sentence_bert_config.json" if kind == "Transformer" else "config.json"
    path = path_in(subfolder, file_name)
    try:
        config = read_json(model, path)
    except UncachedFileError:  # the hub is offline, and its cache cannot tell whether there is such a file
        if kind not in _KINDS_WITHOUT_SETTINGS:
            raise
        config = {}
    if not config and kind in _KINDS_THAT_NEED_SETTINGS:
        raise SetupError(f"{model} lacks the settings of its {kind} part, {path}; download or copy the model again")
    return Part(kind, subfolder, config)


def _check_kinds(model: str, parts: list[Part]) -> None:
    kinds = [part.kind for part in parts]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind not in _KINDS_AFTER_POOLING for kind in kinds[2:]):
        raise SetupError(
            f"{model} is made of {', '.join(kinds)}; the embedding runner takes a Transformer, then Pooling, "
            f"then any of {', '.join(_KINDS_AFTER_POOLING)}"
        )


def _check_encoder_options(model: str, encoder: Part) -> None:
    for name, supported in _SUPPORTED_ENCODER_OPTIONS.items():
        value = encoder.config.get(name)
        if value and value != supported:
            raise SetupError(f"{model} sets {name}, which the embedding runner cannot honour")
    if "message" in encoder.config.get("modality_config", {}):  # its texts would go through a chat template
        raise SetupError(f"{model} sets modality_config, which the embedding runner cannot honour")
