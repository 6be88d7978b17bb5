"""Finds a text model's files, and fetches only those that are needed.

transformers is always given a local folder. Given a hub name, it takes some failed downloads for absent files, and
would go on without a chat template, for example.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from omni_core import Settings
from omni_core.sdk import (
    WeightFiles as WeightFiles,
    fetch_model_files,
    find_weights as find_weights,
    list_model_files,
    model_file,
    read_model_json,
)

read_json = read_model_json

# transformers reads these for every tokenizer, and does without any that is absent.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# The names that transformers' tokenizers give their vocabularies and further templates.
_TOKENIZER_FILE = re.compile(
    r"[^/]*(tokenizer|vocab|merges|tekken)[^/]*\.(json|txt)|[^/]*\.(model|model\.v\d+|tiktoken|spm|codes|tokenizer)"
    r"|dict\.txt|(byte_maps|emoji|normalizer|word_pronunciation|word_shape)\.json|additional_chat_templates/.*\.jinja"
)
_OWN_CODE_FILE = re.compile(r"[^/]*\.(py|json|txt)|custom_generate/.*")  # the code, and what it may read
# transformers reads these with the weights, if they are there.
_FILES_BESIDE_WEIGHTS = ("generation_config.json", "adapter_config.json")


def path_in(subfolder: str, name: str) -> str:
    """Return the name of a file of a subfolder, as it is counted from the model's top folder."""
    return PurePosixPath(subfolder, name).as_posix()


def files_in(model: str, subfolder: str) -> list[str]:
    """Return the names of the files under a subfolder of a model, as they are counted from that subfolder."""
    paths = [PurePosixPath(name) for name in list_model_files(model)]
    return [path.relative_to(subfolder).as_posix() for path in paths if path.is_relative_to(subfolder)]


def fetch_config(model: str, settings: Settings, subfolder: str) -> Path:
    """Fetch the config, and the model's own code if it is trusted. Return the model's local top folder."""
    names = ["config.json"]
    if settings.trust_remote_code and _has_own_code(model, subfolder):
        names += filter(_OWN_CODE_FILE.fullmatch, files_in(model, subfolder))
    return _fetch(model, subfolder, names)


def fetch_tokenizer(model: str, subfolder: str) -> Path:
    """Fetch the tokenizer's files, and return the model's local top folder."""
    names = [name for name in files_in(model, subfolder) if name == "config.json" or _TOKENIZER_FILE.fullmatch(name)]
    for name in _OPTIONAL_TOKENIZER_FILES:
        model_file(model, path_in(subfolder, name))  # offline, this raises if the cache cannot say that it is absent
    return _fetch(model, subfolder, names)


def has_vocabulary(model: str, subfolder: str) -> bool:
    """Whether a subfolder has a file from which a tokenizer could read its tokens."""
    return any(
        _TOKENIZER_FILE.fullmatch(name) and name != "tokenizer_config.json" for name in files_in(model, subfolder)
    )


@contextmanager
def fetched_weights(
    model: str, subfolder: str, weights: WeightFiles, extra_files: Sequence[str], skipped: tuple[str, ...]
) -> Iterator[Path]:
    """Fetch the weights, and those of the `extra_files` that the model has. Give the model's local top folder.

    A shard is not fetched if the names of all its weights start with one of `skipped`.
    """
    present = files_in(model, subfolder)
    others = [name for name in (*_FILES_BESIDE_WEIGHTS, *extra_files) if name in present]
    folder = _fetch(model, subfolder, ["config.json", *others])
    if weights.adapter:
        fetch_model_files(model, [weights.adapter])
    if weights.index is None or not skipped or Path(model).is_dir():
        yield fetch_model_files(model, weights.names)
        return

    # transformers opens every shard that the index names. So it gets a folder of links, with a shorter index.
    shard_of = {weight: shard for weight, shard in weights.shard_of.items() if not weight.startswith(skipped)}
    _fetch(model, subfolder, sorted(set(shard_of.values())))
    with TemporaryDirectory() as links:
        index = Path(links, weights.index)
        index.parent.mkdir(parents=True, exist_ok=True)
        index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
        for path in (folder / subfolder).iterdir():
            if path.name != index.name:
                index.with_name(path.name).symlink_to(path)
        yield Path(links)


def _has_own_code(model: str, subfolder: str) -> bool:
    configs = [read_model_json(model, path_in(subfolder, name)) for name in ("config.json", "tokenizer_config.json")]
    return any("auto_map" in config for config in configs)


def _fetch(model: str, subfolder: str, names: Sequence[str]) -> Path:
    return fetch_model_files(model, [path_in(subfolder, name) for name in names])


def architecture_of(model: str) -> str:
    """The class that saved the model, or an empty string if its config names none."""
    config = read_json(model, "config.json")
    names = config.get("architectures") if isinstance(config, dict) else None
    return str(names[0]) if names else ""
