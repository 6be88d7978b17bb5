"""Keeps torch_npu out of a process until an NPU is found.

Once it is installed, torch, diffusers and accelerate all import it unasked. That claims torch's one
PrivateUse1 slot, and without CANN it makes their own import fail.
"""

import os
import sys
from importlib.metadata import distributions


def is_installed() -> bool:
    return any(True for _ in distributions(name="torch-npu"))


def hide() -> None:
    if "torch_npu" not in sys.modules and is_installed():
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        sys.modules["torch_npu"] = None  # type: ignore[assignment]


def reveal() -> None:
    if sys.modules.get("torch_npu", True) is None:
        del sys.modules["torch_npu"]
