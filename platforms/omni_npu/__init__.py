"""The NPU platform's hooks."""

import os
from importlib.util import find_spec

import omni_core
from omni_core import hookimpl

OMNI_INTERFACE = 1


@hookimpl
def omni_platforms() -> "list[omni_core.Platform]":
    from omni_npu._platform import NpuPlatform

    return [NpuPlatform()]


@hookimpl
def omni_before_torch() -> None:
    # Left on, `import torch` loads torch_npu. That claims the PrivateUse1 slot, and without CANN it fails for good.
    if find_spec("torch_npu"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
