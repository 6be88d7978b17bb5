import os

import pytest


@pytest.fixture(autouse=True)
def _a_faster_interpreter(monkeypatch):
    """It patches Triton's language anew for each function that a kernel calls. Once for each module is enough."""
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

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
