import os

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _a_faster_interpreter(monkeypatch):
    """It patches Triton's language anew for each function that a kernel calls, and multiplies integers with no BLAS."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
            scopes[function.__module__].restore = lambda: None
        return scopes[function.__module__]

    def dot(self, a, b, total, *options):
        if a.data.dtype != np.int8:
            return create_dot(self, a, b, total, *options)
        product = a.data.astype(np.float64) @ b.data.astype(np.float64)  # this is exact
        return interpreter.TensorHandle(product.astype(np.int32) + total.data, total.dtype.scalar)

    create_dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
