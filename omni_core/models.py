"""Finds a model's files, in a folder or on the hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from omni_core.errors import SetupError, describe


def model_file(model: str, name: str) -> Path | None:
    """The local path of one file of a model, fetched if need be; None if the model has no such file."""
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    if Path(model).exists() or model.startswith((".", "/")):
        raise SetupError(f"model {model!r} is not a folder")
    if huggingface_hub.try_to_load_from_cache(model, name) is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise SetupError(f"model {model!r} is not a folder, and the hub did not give it: {describe(error)}") from None
