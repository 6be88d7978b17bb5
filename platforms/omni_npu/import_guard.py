"""Keeps torch_npu out of a process until an NPU has been found.

Once it is installed, torch, diffusers and accelerate all import it unasked. That claims torch's one slot for a
third-party device, PrivateUse1. And without CANN, which is Ascend's toolkit, it makes their own import fail.
"""

import os
import sys
from importlib.metadata import distributions


def is_installed() -> bool:
    """Whether torch-npu is installed. This reads its metadata, so it works while the module is hidden."""
    return bool(list(distributions(name="torch-npu")))


def is_imported() -> bool:
    """Whether this process has imported torch_npu."""
    return sys.modules.get("torch_npu") is not None


def hide() -> None:
    """Make torch_npu look as if it were not installed, unless the program has imported it already."""
    if "torch_npu" not in sys.modules and is_installed():
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        sys.modules["torch_npu"] = None  # type: ignore[assignment]  # this makes importing it raise ImportError


def reveal() -> None:
    """Let torch_npu be imported again."""
    if "torch_npu" in sys.modules and sys.modules["torch_npu"] is None:
        del sys.modules["torch_npu"]
