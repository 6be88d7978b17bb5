"""Runs the checks of the Triton kernels, each file in a process of its own.

Triton chooses between its compiler and its interpreter as it is imported, and torch imports it wherever it finds it.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

TRITON = Path(sys.prefix, "triton")  # `make test` puts it there
SLOW = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("name", "selection"),
    [
        *((name, "not slow") for name in ("kernels", "engine", "exact", "compiled_ahead")),
        *(pytest.param(name, "slow", marks=SLOW) for name in ("exact", "compiled_ahead")),
    ],
)
def test_with_no_gpu(name, selection):
    if not (TRITON.exists() or importlib.util.find_spec("triton")):
        pytest.skip("Triton is not installed; `make test` does that")
    path = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    variables = {"TRITON_INTERPRET": str(int(name != "compiled_ahead")), "PYTHONPATH": path}
    file = Path(__file__).with_name("checks") / f"{name}.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--timeout=0", "-m", selection, file]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
