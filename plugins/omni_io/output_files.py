"""Writes a command's outputs so that nothing is lost: never over a file that it reads, and never as half a file."""

import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO

from huggingface_hub import constants as hub_constants

from omni_core import SetupError
from omni_core.sdk import model_files_in, resolve_settings

_LONGEST_STEM = 50  # characters of a file's name that its draft keeps, since names have a limit


class OutputGuard:
    """Knows the files that a command reads, and refuses an output that is one of them by any name."""

    def __init__(self, *inputs: object, settings: Mapping[str, object]) -> None:
        """`inputs` are as for `add_inputs`. The settings count with those of the environment and of `config`."""
        self._inputs: set[tuple[int, int]] = set()  # each file's device and inode
        self._outputs: set[Path] = set()
        self._older_outputs: dict[tuple[int, int], Path | None] = {}  # those that exist already
        self.add_inputs(*inputs, resolve_settings(settings).all_values())

    def add_inputs(self, *inputs: object) -> None:
        """Note each file or model folder that these values name, also inside lists and dicts. `-` is standard input.

        This raises `SetupError` if one is an output that has been checked, so the two may come in any order.
        """
        values = list(inputs)
        while values:
            value = values.pop()
            if isinstance(value, Mapping):
                values += value.values()
            elif isinstance(value, list | tuple):
                values += value
            elif isinstance(value, Path) and str(value) == "-":
                self._add_input(sys.stdin)
            elif isinstance(value, str | Path) and value and os.path.exists(value):
                with suppress(OSError):  # what cannot be listed is no model
                    for file in model_files_in(Path(value)):
                        self._add_input(file)

    def _add_input(self, file: Path | IO[str]) -> None:
        for identity in _identity(file):
            if identity in self._older_outputs:
                raise _is_an_input(self._older_outputs[identity])
            self._inputs.add(identity)

    def check(self, path: Path | None) -> None:
        """Raise `SetupError` if a file cannot be written, or is an input or another output. None is standard output."""
        for identity in _identity(path or sys.stdout):
            if identity in self._inputs:
                raise _is_an_input(path)
            self._older_outputs[identity] = path
        if path is None:
            return
        check_writable(path)
        if path.is_file() and path.resolve().is_relative_to(Path(hub_constants.HF_HUB_CACHE).resolve()):
            raise SetupError(f"cannot write {path}: it belongs to a model in the hub's cache; choose another file")
        if path.resolve() in self._outputs and not _is_stream(path):
            raise SetupError(f"cannot write {path}: another output goes there; choose another file")
        self._outputs.add(path.resolve())


def _is_an_input(output: Path | None) -> SetupError:
    return SetupError(f"cannot write {output or 'standard output'}: it is an input; choose another file")


def check_writable(path: Path) -> None:
    """Raise `SetupError` unless a file can be written at this path. Call it before the work whose result goes there."""
    folder = path.resolve().parent
    has_room_for_draft = folder.is_dir() and os.access(folder, os.W_OK)
    is_protected = path.is_dir() or (path.exists() and not os.access(path, os.W_OK))
    if is_protected or not (has_room_for_draft or _is_stream(path)):
        raise SetupError(f"cannot write {path}: it must be a file in a writable folder that exists")


@contextmanager
def written_aside(path: str | os.PathLike[str], keeps_draft: bool = False) -> Iterator[Path]:
    """Give a new file with the same suffix, which takes the place of `path` if the block ends without an error.

    After an error the older file is as it was. The draft is then deleted, unless `keeps_draft` is set and it has
    something in it. A pipe or a device, such as /dev/stdout, is given as it is.
    """
    path = Path(path)
    if _is_stream(path):
        yield path
        return
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f"{path.stem[:_LONGEST_STEM]}.partial-{secrets.token_hex(4)}{path.suffix}")
    draft.touch(exist_ok=False)
    try:
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        shutil.move(draft, target)
    finally:
        if draft.exists() and not (keeps_draft and draft.stat().st_size):
            draft.unlink()


def write_text_file(path: str | os.PathLike[str], text: str) -> None:
    """Write a whole file as UTF-8, or leave the older one as it was."""
    with written_aside(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def streamed_file(path: Path) -> Iterator[TextIO]:
    """Open a file for results that come one by one. If the block fails, they and any older file are both kept."""
    if not path.is_file():  # nothing can be lost, so a reader may follow the file as it grows
        with path.open("w", encoding="utf-8") as stream:
            yield stream
        return
    with written_aside(path, keeps_draft=True) as draft:
        try:
            with draft.open("w", encoding="utf-8") as stream:
                yield stream
        except BaseException:
            if draft.stat().st_size:
                print(f"omni: {path} is left as it was, and this run's results are in {draft}", file=sys.stderr)
            raise


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, none of which can be replaced."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _identity(file: Path | IO[str] | None) -> list[tuple[int, int]]:
    """The device and inode of a regular file, in a list that is empty for anything else."""
    if file is not None:
        with suppress(OSError, ValueError):
            status = os.stat(file if isinstance(file, Path) else file.fileno())
            if stat.S_ISREG(status.st_mode):
                return [(status.st_dev, status.st_ino)]
    return []
