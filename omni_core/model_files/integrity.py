"""Looks at the files in a model's folder: whether they are whole, and whether they have changed."""

import hashlib
import json
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from omni_core.errors import SetupError
from omni_core.model_files.weights import WEIGHT_SUFFIXES, find_weights

_SAFETENSORS = re.compile(r".*\.safetensors")
_WEIGHTS = re.compile("|".join(rf".*\{suffix}" for suffix in WEIGHT_SUFFIXES))
# What decides a model's results. Other files in its folder, such as logs, may come and go.
_MODEL_FILES = re.compile(
    rf"{_WEIGHTS.pattern}|.*\.(jinja|model|spm|tiktoken)"
    r"|.*(config|index|token|tekken|vocab|modules|template).*\.json"
    r"|(vocab|merges)\.txt|(modeling|configuration|tokenization|pipeline).*\.py"
)
_UNFINISHED = re.compile(r".*\.(incomplete|part|crdownload|aria2)")
_WEIGHTLESS = re.compile("tokenizer|processor|extractor|scheduler")  # components of a pipeline
_LFS_POINTER = b"version https://git-lfs"
_LONGEST_HEADER = 100 * 2**20  # the safetensors format's own limit
_HASHED_AT_ONCE = 4 * 2**20


def _component_folders(folder: Path) -> list[Path]:
    """The subfolders that a pipeline's or a sentence-transformers model's index names."""
    indexes = [folder / "model_index.json", folder / "modules.json"]
    text = b"".join(index.read_bytes() for index in indexes if index.is_file())
    return [place for place in sorted(folder.glob("*/")) if json.dumps(place.name).encode() in text]


def _files_in(path: Path, names: re.Pattern[str]) -> list[Path]:
    """The files of a folder, and of its components, that have such a name. A path that is a file stands for itself."""
    if path.is_file():
        return [path]
    found = []
    for folder in (path, *_component_folders(path)):
        for file in sorted(folder.glob("[!.]*")):
            if names.fullmatch(file.name) and file.is_file():
                found.append(file)
    return found


def model_files_in(path: Path) -> list[Path]:
    """The files of a folder that decide a model's results. A path that is a file stands for itself."""
    return _files_in(path, _MODEL_FILES)


def find_damage(model: str, variant: str | None = None) -> str | None:
    """What is wrong with the files of a model that did not load, and what to do; None if they look whole.

    Weights that would not be loaded do not count, since a clone often has only one format or variant fetched.
    """
    folder = Path(model)
    if not folder.is_dir():
        return None
    with suppress(Exception):  # the error that this is to explain must not be lost
        other_files = [path for path in model_files_in(folder) if not _WEIGHTS.fullmatch(path.name)]
        return (
            _find_damaged_file(other_files, folder)
            or _find_damaged_file(_needed_weights(folder, variant) or _files_in(folder, _WEIGHTS), folder)
            or _find_missing_weights(folder)
        )
    return None


def find_damaged_weights(model: str, variant: str | None) -> str | None:
    """As `find_damage`, but for a model that has not been tried. Only weights that it is sure to load count."""
    folder = Path(model)
    return _find_damaged_file(_needed_weights(folder, variant), folder) if folder.is_dir() else None


def _needed_weights(folder: Path, variant: str | None) -> list[Path]:
    """The weights of a model and of its components, if it has a layout that the libraries know."""
    paths = []
    for place in ("", *(component.name for component in _component_folders(folder))):
        weights = find_weights(str(folder), place, variant)
        if weights:
            paths += [folder / name for name in weights.names]
    return paths


def _find_damaged_file(paths: list[Path], folder: Path) -> str | None:
    for path in paths:
        if not path.is_file():
            return f"{path} is missing, as after a partial download; download or copy the model again"
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in {folder}"
        if path.suffix == ".safetensors" and _is_cut_short(path):
            return f"{path} is cut short or damaged, as after a partial download; download or copy it again"
    return None


def _is_cut_short(path: Path) -> bool:
    """Whether a safetensors file is shorter than its three parts: the header's length, the header, and the data."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(header_size, _LONGEST_HEADER)))
            ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        except (ValueError, LookupError, TypeError, AttributeError):
            return True
    return path.stat().st_size < 8 + header_size + max(ends, default=0)


def _find_missing_weights(folder: Path) -> str | None:
    """Name a folder that has a config and no weights, if there is one."""
    places = [folder]
    if (folder / "model_index.json").is_file():
        places = [place for place in _component_folders(folder) if not _WEIGHTLESS.search(place.name)]
    for place in places:
        if (place / "config.json").is_file() and not _files_in(place, _WEIGHTS):
            unfinished = _files_in(place, _UNFINISHED)
            if unfinished:
                return f"{unfinished[0]} is a partial download; let it finish, or download the model again"
            return f"{place} has a config and no weights, such as a .safetensors file; download or copy them there"
    return None


class _Stamp(NamedTuple):
    size: int
    changed_ns: int  # the inode's time, which no program can set back


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_size, status.st_ctime_ns)


class FileSnapshot:
    """What some files were when the first workers loaded them, so that a later worker loads no others.

    Sizes and times are noted at once. The contents are hashed afterwards on a thread, which takes about a minute for
    60 GB. With the hashes, files that were only touched, or copied back, still count as the same.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = [path for path in paths if path.exists()]
        self._stamps = {file: _stamp(file) for file in self._list(_MODEL_FILES)}
        self._digests: dict[Path, bytes | None] = {}

    def _list(self, names: re.Pattern[str]) -> list[Path]:
        return [file for path in self._paths for file in _files_in(path, names)]

    def hash_contents(self, stop: threading.Event) -> None:
        for file, stamp in list(self._stamps.items()):
            with suppress(OSError):  # the folder may be away; its size and time then have to do
                digest = _digest(file, stop)
                if _stamp(file) == stamp:
                    self._digests[file] = digest

    def check(self, stop: threading.Event) -> None:
        """Raise `SetupError` if a file is missing or has changed, or if there are new weights."""
        for file, stamp in list(self._stamps.items()):
            try:
                now = _stamp(file)
                is_same = now == stamp or (now.size == stamp.size and self._has_same_contents(file, stop))
            except OSError as error:
                raise SetupError(f"cannot read {file}, which the engine started with: {error.strerror}") from None
            if not is_same:
                raise _changed(f"{file} has changed")
            self._stamps[file] = now
        for file in self._list(_SAFETENSORS):
            if file not in self._stamps:
                raise _changed(f"{file} has been added")

    def _has_same_contents(self, file: Path, stop: threading.Event) -> bool:
        known = self._digests.get(file)
        return known is not None and known == _digest(file, stop)


def _changed(what: str) -> SetupError:
    return SetupError(
        f"{what} since the engine started, so a new worker could give other results for the same seed; "
        "put the model's files back as they were, or start the engine again to use the new ones"
    )


def _digest(path: Path, stop: threading.Event) -> bytes | None:
    """The hash of a file's contents, or None if `stop` was set meanwhile."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while not stop.is_set():
            block = file.read(_HASHED_AT_ONCE)
            if not block:
                return digest.digest()
            digest.update(block)
    return None
