"""Reads what a sentence-transformers folder says about its model."""

from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from omni_core import SetupError
from omni_core.sdk import UncachedFileError
from omni_transformers.loading import read_json

_AFTER_POOLING = ("Dense", "Normalize", "LayerNorm", "Dropout")
_NEEDING_SETTINGS = ("Pooling", "Dense")  # a guess would give other vectors
_WITHOUT_SETTINGS = ("Normalize", "Dropout")  # most folders have no file for them, and an offline cache cannot tell
# Any other value of these would change the vectors in a way that is not done here.
_ENCODER_OPTIONS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "processing_kwargs": None,
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}


class Part(NamedTuple):
    kind: str
    folder: str
    config: dict[str, Any]


class SentenceFolder:
    def __init__(self, model: str) -> None:
        self.encoder, *self.head = parts = [_part(model, entry) for entry in read_json(model, "modules.json")]
        kinds = [part.kind for part in parts]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
            raise SetupError(
                f"{model} is made of {', '.join(kinds)}; the embedding runner takes a Transformer, then Pooling, "
                f"then any of {', '.join(_AFTER_POOLING)}"
            )
        options = self.encoder.config
        odd = [name for name, usual in _ENCODER_OPTIONS.items() if (options.get(name) or usual) != usual]
        if odd or "message" in options.get("modality_config", {}):
            raise SetupError(
                f"{model} sets {(odd or ['modality_config'])[0]}, which the embedding runner cannot honour"
            )
        shared = read_json(model, "config_sentence_transformers.json")
        self.prompts: dict[str, str] = shared.get("prompts") or {}
        self.default_prompt_name: str | None = shared.get("default_prompt_name")
        self.truncate_dim: int | None = shared.get("truncate_dim")


def _part(model: str, entry: dict[str, str]) -> Part:
    folder, ours = entry["path"], entry["type"].startswith("sentence_transformers.")
    if PurePosixPath(folder).is_absolute() or ".." in PurePosixPath(folder).parts:
        raise SetupError(f"{model} names the folder {folder!r}, which is outside it")
    kind = entry["type"].rpartition(".")[2] if ours else entry["type"]
    name = "sentence_bert_config.json" if kind == "Transformer" else "config.json"
    path = Path(folder, name).as_posix()
    try:
        config = read_json(model, path)
    except UncachedFileError:
        if kind not in _WITHOUT_SETTINGS:
            raise
        config = {}
    if not config and kind in _NEEDING_SETTINGS:
        raise SetupError(f"{model} lacks the settings of its {kind} part, {path}; download or copy the model again")
    return Part(kind, folder, config)
