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


@pytest.mark.parametrize(("name", "is_interpreted"), [("kernels", True), ("engine", True), ("compiled_ahead", False)])
def test_with_no_gpu(name, is_interpreted):
    if not (TRITON.exists() or importlib.util.find_spec("triton")):
        pytest.skip("Triton is not installed; `make test` does that")
    path = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    variables = {"TRITON_INTERPRET": str(int(is_interpreted)), "PYTHONPATH": path}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("checks") / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
