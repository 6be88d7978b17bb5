"""Builds the C kernels for this very processor at first use, and keeps them in the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from omni_cpu import system

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


@cache
def library(source: str, *defines: str) -> ctypes.CDLL:
    """Raises `OSError` or `RuntimeError` where it cannot be built."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines]
    processor = [platform.machine(), *map(system.cpu_info, ("model name", "flags", "Features"))]
    recipe = repr([source, command, processor, [path.read_bytes() for path in sorted(_SOURCES.iterdir())]])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omni-core")
    prefix = f"{Path(source).stem}-{_short_hash(recipe.encode())}"
    # A library's name ends in the hash of its contents. Loading one that is cut short would kill the process.
    for built in folder.glob(f"{prefix}-*.so"):
        if built.stem.endswith(_short_hash(built.read_bytes())):
            return ctypes.CDLL(str(built))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that no other process loads half a file
        fresh = Path(scratch, "library.so")
        compiler = subprocess.run([*command, _SOURCES / source, "-o", fresh], capture_output=True, text=True)
        if compiler.returncode:
            raise RuntimeError(f"{command[0]} failed: {' '.join(compiler.stderr.split())[:300]}")
        built = fresh.replace(folder / f"{prefix}-{_short_hash(fresh.read_bytes())}.so")
    return ctypes.CDLL(str(built))


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def call(function: "ctypes._NamedFuncPointer", *arguments: torch.Tensor | int | None) -> int:
    """Tensors go as addresses and None as null. The number of threads is added as the last argument."""
    words = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
    return function(*map(ctypes.c_void_p, words), ctypes.c_long(torch.get_num_threads()))
