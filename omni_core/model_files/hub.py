"""Finds a model's files, in a folder or on the hub."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.utils import disable_progress_bars

from omni_core.errors import SetupError, describe

_log = logging.getLogger("omni_core")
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
        pinned.revision = _resolve_revision(model, revision)
    except Exception as error:
        raise SetupError(f"the hub did not give revision {revision!r} of {model}: {describe(error)}") from None
    return pinned


def hub_revision(model: str) -> huggingface_hub.ResolvedRevision:
    """The commit of a hub model to load. The hub is asked once, so an update cannot mix two versions' files."""
    if isinstance(model, _PinnedModel):
        return model.revision
    if model not in resolved_revisions:
        try:
            resolved_revisions.setdefault(model, _resolve_revision(model, None))
        except Exception as error:
            raise _not_given(model, error) from None
    return resolved_revisions[model]


def _resolve_revision(model: str, revision: str | None) -> huggingface_hub.ResolvedRevision:
    """Ask the hub for a commit, or else the cache. The hub's library turns to the cache only in an outage."""
    try:
        return huggingface_hub.resolve_revision(model, revision=revision)
    except HfHubHTTPError as refusal:
        status = refusal.response.status_code
        if status == HTTPStatus.NOT_FOUND:
            raise
        try:
            cached = huggingface_hub.resolve_revision(model, revision=revision, local_files_only=True)
        except RevisionResolutionError:
            raise refusal from None
    _log.warning("the hub answered %d for %s, so its cached commit %s is used", status, model, cached.resolved)
    return cached


def known_commit(model: str) -> str | None:
    """The commit that a model's files have come from, or None if none came from the hub. The hub is not asked."""
    if isinstance(model, _PinnedModel) or (model in resolved_revisions and not _is_path(model)):
        return hub_revision(model).resolved
    return None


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
    return _hub_file(model, name)


def read_model_json(model: str, name: str) -> Any:
    """Parse one of a model's JSON files. A file that the model lacks reads as an empty dict."""
    path = model_file(model, name)
    if path is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None


def fetch_model_files(model: str, names: Sequence[str]) -> Path:
    """Fetch one or more files that a model must have, and return the local folder that their names start from.

    Give that folder to a library, not the hub name. The libraries take some failed downloads for absent files.
    """
    paths = []
    for name in names:
        path = model_file(model, name)
        if path is None:
            raise SetupError(f"{model} lacks {name}; download or copy the model again")
        paths.append(path)
    depth = len(PurePosixPath(names[0]).parts)
    return paths[0].parents[depth - 1]


def list_model_files(model: str) -> list[str]:
    """The names of a model's files, such as "unet/config.json". If the hub cannot tell, this raises `SetupError`.

    Offline, with a cache that holds no list of the model's files, they are the files that the cache holds.
    """
    if Path(model).is_dir():
        return _files_under(Path(model))
    if Path(model).is_file():
        return []
    revision = hub_revision(model)
    if _cached_file_list(model) is None:
        _cache_file_list(model)
    names = _cached_file_list(model)
    if names is not None:
        return names
    try:
        if huggingface_hub.is_offline_mode():
            return _files_under(Path(huggingface_hub.snapshot_download(model, revision=revision)))
        return sorted(huggingface_hub.list_repo_files(model, revision=revision.resolved))
    except Exception as error:
        raise hub_failure(model, "the list of the files", error) from None


def hub_failure(model: str, what: str, error: BaseException) -> SetupError:
    """The error for a request to the hub that failed. `what` is the part of the model that was asked for."""
    if huggingface_hub.is_offline_mode():
        return SetupError(f"the hub is offline, and its cache lacks {what} of {model}; load the model once online")
    return SetupError(
        f"the hub could not be reached for {what} of {model}; try again, or set HF_HUB_OFFLINE=1 to use only the "
        f"cache. The cause: {describe(error)}"
    )


def _hub_file(model: str, name: str) -> Path | None:
    """Fetch one file of a hub model, or return None if it is certain that there is no such file."""
    revision = hub_revision(model)
    if _is_cached_as_absent(model, name):
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:  # a gated model is among these
        raise _not_given(model, error) from None
    except LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
    except Exception as error:
        raise SetupError(f"the download of {name} of {model} failed; try again. The cause: {describe(error)}") from None

    is_plain_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
    if is_plain_404:
        _cache_file_list(model)  # a mirror answers so for an absent file, and the cache takes no note of it
    names = _cached_file_list(model)
    is_listed = names is not None and name in names
    if is_plain_404 and not is_listed:
        return None
    if huggingface_hub.is_offline_mode() and not is_listed:
        raise UncachedFileError(
            f"the hub is offline, and its cache does not say whether {model} has {name}; load the model once "
            "online or, if the cache holds all of it, give the path of its snapshot folder"
        )
    raise hub_failure(model, name, cause)


def _not_given(model: str, error: Exception) -> SetupError:
    return SetupError(f"model {model!r} is not a folder, and the hub did not give it: {describe(error)}")


def _files_under(folder: Path) -> list[str]:
    """The files of a folder and of its subfolders, to two levels down, which is as deep as any model goes."""
    paths = [path for pattern in ("*", "[!.]*/*", "[!.]*/*/*") for path in folder.glob(pattern)]
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def _is_path(model: str) -> bool:
    return Path(model).exists() or model.startswith((".", "/"))


def _cache_file_list(model: str) -> None:
    """Store the list of a model's files, so that it also loads offline. Any snapshot download stores that list."""
    small_files = ["config.json", "model_index.json", ".gitattributes"]  # the hub's library warns if none matches
    with suppress(Exception), disable_progress_bars():
        huggingface_hub.snapshot_download(model, revision=hub_revision(model), allow_patterns=small_files)


def _cached_file_list(model: str) -> list[str] | None:
    """The names of a model's files, if the cache has stored them. A commit's list never changes."""
    try:
        files = huggingface_hub.get_cached_repo_tree(model, revision=hub_revision(model).resolved)
    except CachedRepoTreeNotFoundError:
        return None
    return sorted(file.path for file in files)


def _is_cached_as_absent(model: str, name: str) -> bool:
    """Whether the cache knows that the model has no such file, from the list of files or from an earlier miss."""
    names = _cached_file_list(model)
    if names is not None:
        return name not in names
    cached = huggingface_hub.try_to_load_from_cache(model, name, revision=hub_revision(model).resolved)
    return cached is huggingface_hub._CACHED_NO_EXIST
