"""Finds a model's files, in a folder or on the hub."""

from functools import cache
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from omni_core.errors import SetupError, describe


@cache
def hub_revision(model: str) -> str:
    """Asked once, so that all of a model's files are of one commit even if it is updated while it loads."""
    return huggingface_hub.resolve_revision(model)


def model_file(model: str, name: str) -> Path | None:
    """The local path of one file of a model, fetched if need be; None if the model has no such file."""
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    if Path(model).exists() or model.startswith((".", "/")):
        raise SetupError(f"model {model!r} is not a folder")
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=hub_revision(model)))
    except EntryNotFoundError:  # on the hub or, when offline, in the cache
        return None
    except Exception as error:
        raise SetupError(f"model {model!r} is not a folder, and the hub did not give it: {describe(error)}") from None
