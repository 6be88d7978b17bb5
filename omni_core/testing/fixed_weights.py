"""Gives a saved model weights that are the same on every machine. A library's random ones differ by processor."""

import hashlib
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file


def fix_weights(folder: Path) -> Path:
    """Replace each float weight with values that follow from its name and its shape. Return the folder."""
    for path in folder.rglob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            if weight.dtype == np.float32:
                weights[name] = _values_for(name, weight.shape)
        save_file(weights, path, {"format": "pt"})
    return folder


def _values_for(name: str, shape: tuple[int, ...]) -> np.ndarray:
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * math.prod(shape)), "<i4")
    uniform = (words / 2**31).reshape(shape)
    if name.endswith("bias"):
        values = uniform / 8
    elif math.prod(shape[1:]) == 1:  # the gain of a norm
        values = 1 + uniform / 8
    else:
        values = uniform * math.sqrt(3 / math.prod(shape[1:]))
    return values.astype(np.float32)
