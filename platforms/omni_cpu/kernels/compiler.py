"""Builds the C kernels for this processor at their first use, keeps them in the user's cache, and calls them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

from omni_core.sdk import code_cache_folder, others_can_change
from omni_cpu import system

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_LONGEST_COMPILER_MESSAGE = 300


@cache
def library(source: str, *flags: str) -> ctypes.CDLL:
    """Load a file of `csrc`, built with these extra flags. Raises `OSError` or `RuntimeError` if it cannot be built.

    A built library is named SOURCE-RECIPE-CONTENTS.so, where the last two are hashes.
    """
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *flags]
    folder = code_cache_folder()
    prefix = f"{Path(source).stem}-{_recipe_hash(source, command)}"
    if folder:
        return ctypes.CDLL(str(_find_intact(folder, prefix) or _build(source, command, folder, prefix)))
    with tempfile.TemporaryDirectory() as scratch:  # a library that is loaded outlives its file
        return ctypes.CDLL(str(_build(source, command, Path(scratch), prefix)))


def typed_function(loaded: ctypes.CDLL, name: str, argument_types: Sequence[type]) -> Callable[..., None]:
    """A function of a library that returns nothing. It takes plain Python numbers, and None for a null address."""
    return ctypes.CFUNCTYPE(None, *argument_types)((name, loaded))


def call(function: Callable[..., int], *arguments: torch.Tensor | int | None) -> int:
    """Call a C function, with each tensor as its address and None as null. The number of threads is passed last."""
    words = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
    return function(*map(ctypes.c_void_p, words), ctypes.c_long(torch.get_num_threads()))


def _recipe_hash(source: str, command: list[str]) -> str:
    """A hash of all that decides what is built. The processor counts, because machines may share a home folder."""
    processor = [platform.machine()]
    for field in ("model name", "flags", "Features"):
        processor.append(system.cpu_info(field) or "")
    all_sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    return _short_hash(repr([source, command, processor, all_sources]).encode())


def _find_intact(folder: Path, prefix: str) -> Path | None:
    """A library in the cache whose contents match its name. Loading one that is cut short would kill the process."""
    for path in folder.glob(f"{prefix}-*.so"):
        if not others_can_change(path) and path.stem.endswith(_short_hash(path.read_bytes())):
            return path
    return None


def _build(source: str, command: list[str], folder: Path, prefix: str) -> Path:
    # It is built aside and then moved into place, so that no other process loads half a file.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "library.so")
        process = subprocess.run([*command, _SOURCES / source, "-o", built], capture_output=True, text=True)
        if process.returncode:
            message = " ".join(process.stderr.split())
            raise RuntimeError(f"{command[0]} failed: {message[:_LONGEST_COMPILER_MESSAGE]}")
        built.chmod(0o755)  # whatever the umask
        return built.replace(folder / f"{prefix}-{_short_hash(built.read_bytes())}.so")


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
