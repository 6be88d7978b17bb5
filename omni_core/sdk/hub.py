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


class _PinnedModel(str):
    """The name of a hub model, which also knows the commit that the `revision` setting stands for.

    As a string it can go wherever a model's name goes, so every file is of that commit, in every worker.
    """

    revision: huggingface_hub.ResolvedRevision


def pin_revision(model: str, revision: str) -> str:
    """Resolve a branch, tag or commit now. `hub_revision` gives that commit for the name that this returns."""
    if _is_path(model):
        raise SetupError(f"revision applies to a model on the hub, and {model!r} is a local path")
    pinned = _PinnedModel(model)
    try:
        pinned.revision = huggingface_hub.resolve_revision(model, revision=revision)
    except Exception as error:
        raise SetupError(f"the hub did not give revision {revision!r} of {model}: {describe(error)}") from None
    return pinned


def hub_revision(model: str) -> huggingface_hub.ResolvedRevision:
    """The commit of a hub model to load. The hub is asked once, so an update cannot mix two versions' files."""
    if isinstance(model, _PinnedModel):
        return model.revision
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
    if Path(model).is_file():
        return None  # a checkpoint in one file has no others
    if _is_path(model):
        raise SetupError(f"model {model!r} is not a folder or a file")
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


def list_model_files(model: str) -> list[str]:
    """The names of a model's files, such as "unet/config.json". If the hub cannot tell, this raises `SetupError`."""
    if Path(model).is_dir():
        return _files_under(Path(model))
    revision = hub_revision(model)
    with suppress(CachedRepoTreeNotFoundError):  # a commit's list never changes
        return sorted(file.path for file in huggingface_hub.get_cached_repo_tree(model, revision=revision.resolved))
    try:
        if huggingface_hub.is_offline_mode():  # with a cache that has no list, only what it holds can be loaded
            return _files_under(Path(huggingface_hub.snapshot_download(model, revision=revision)))
        return sorted(huggingface_hub.list_repo_files(model, revision=revision.resolved))
    except Exception as error:
        raise SetupError(f"the hub did not give the list of the files of {model}: {describe(error)}") from None


def _files_under(folder: Path) -> list[str]:
    """The files of a folder and of its subfolders, to two levels down, which is as deep as any model goes."""
    paths = [path for pattern in ("*", "[!.]*/*", "[!.]*/*/*") for path in folder.glob(pattern)]
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def _is_path(model: str) -> bool:
    return Path(model).exists() or model.startswith((".", "/"))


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
