"""Finds a model's files, in a folder or on the hub."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from omni_core.errors import SetupError
from omni_core.sdk.error_text import describe

# The commit of each hub model that this process has asked for. An engine hands its own on to its workers.
resolved_revisions: dict[str, huggingface_hub.ResolvedRevision] = {}


class UncachedFileError(SetupError):
    """The hub is switched off, and its cache does not say whether the model has a certain file."""


def hub_revision(model: str) -> huggingface_hub.ResolvedRevision:
    """The commit of a hub model to load. The hub is asked once, so an update cannot mix two versions' files."""
    if model not in resolved_revisions:
        resolved_revisions.setdefault(model, huggingface_hub.resolve_revision(model))
    return resolved_revisions[model]


def model_file(model: str, name: str) -> Path | None:
    """The local path of one file of a model, fetched if need be, or None if the model has no such file.

    If the hub cannot be reached and its cache does not tell, this raises: a missed file could change the results.
    """
    if Path(model).is_dir():
        path = Path(model, name)
        if path.is_symlink() and not path.exists():
            raise SetupError(f"{path} is a link to a file that is not there; download or copy the model again")
        return path if path.is_file() else None
    if Path(model).exists() or model.startswith((".", "/")):
        raise SetupError(f"model {model!r} is not a folder")
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=hub_revision(model)))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        if _is_cached_as_absent(model, name):
            return None
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
            _cache_file_list(model)  # a mirror's plain 404, of which the cache takes no note
            return None
        if huggingface_hub.is_offline_mode():
            raise UncachedFileError(
                f"the hub is offline, and its cache does not say whether {model} has {name}; load the model once "
                "online or, if the cache holds all of it, give the path of its snapshot folder"
            ) from None
        raise SetupError(
            f"the hub could not be reached for {name} of {model}; try again, or set HF_HUB_OFFLINE=1 to use only "
            f"the cache. The cause: {describe(error.__cause__ or error)}"
        ) from None
    except Exception as error:
        raise SetupError(f"model {model!r} is not a folder, and the hub did not give it: {describe(error)}") from None


def _cache_file_list(model: str) -> None:
    """Store the list of a model's files, so that it also loads offline. Any snapshot download stores that list."""
    with suppress(Exception), disable_progress_bars():
        huggingface_hub.snapshot_download(
            model, revision=hub_revision(model), allow_patterns=["config.json", "*index.json"]
        )


def _is_cached_as_absent(model: str, name: str) -> bool:
    """Whether the cache knows that the model has no such file, from an earlier miss or from the list of files."""
    commit = hub_revision(model).resolved
    if huggingface_hub.try_to_load_from_cache(model, name, revision=commit) is huggingface_hub._CACHED_NO_EXIST:
        return True
    try:
        files = huggingface_hub.get_cached_repo_tree(model, revision=commit)
    except CachedRepoTreeNotFoundError:
        return False
    return all(file.path != name for file in files)
