"""Gives diffusers' schedulers a logarithm and an exponential that are the same on every processor. NumPy's are not."""

import importlib
import pkgutil
from decimal import Context, Decimal
from functools import cache, partial
from typing import Any

import numpy as np

from omni_bitexact.mode import is_on

_DECIMAL = Context(prec=30, traps=[])


class _NumPy:
    """Stands in for the module `numpy`. It differs only on a thread that is computing in the defined arithmetic."""

    def __getattr__(self, name: str) -> Any:
        if name in ("log", "exp") and is_on():
            return partial(_correctly_rounded, _DECIMAL.ln if name == "log" else _DECIMAL.exp)
        return getattr(np, name)


def _correctly_rounded(function: Any, values: Any) -> Any:
    values = np.asarray(values)
    results = np.array([float(function(Decimal(float(value)))) for value in values.flat]).reshape(values.shape)
    return results.astype(values.dtype if values.dtype.kind == "f" else np.float64)[()]


@cache
def patch_schedulers() -> None:
    package = importlib.import_module("diffusers.schedulers")
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        try:
            module = importlib.import_module(found.name)
        except ImportError:  # it needs a package that is not installed, so no request can use it
            continue
        if vars(module).get("np") is np:
            vars(module)["np"] = _NumPy()
