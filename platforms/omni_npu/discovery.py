"""Lists the NPUs. A child process does it, because importing torch_npu cannot be undone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from omni_core import SetupError
from omni_npu import import_guard

_DRIVER_NODE = Path("/dev/davinci_manager")
_PCI_DEVICES = Path("/sys/bus/pci/devices")  # Linux lists a card here whether or not it has a driver
# Huawei's 310, 310P, 910, 910B and 910C. Its network cards and management chips have the same vendor's number.
_ASCEND_CARD = re.compile("pci:v000019E5d0000(D100|D500|D801|D802|D803)")

_LISTING_SCRIPT = """
import json, torch, torch_npu
print(json.dumps([torch.npu.get_device_name(index) for index in range(torch.npu.device_count())]))
"""
_LISTING_TIMEOUT_SECONDS = 120
# The script's own line of output. CANN writes its log to standard output too.
_LIST_OF_NAMES = re.compile(r'^\[(?:".*")?\]$', re.MULTILINE)


def has_hardware() -> bool:
    """Whether the machine has Ascend's driver or a card, or has been set up for one by installing torch-npu."""
    if _DRIVER_NODE.exists() or import_guard.is_installed():
        return True
    return any(_ASCEND_CARD.search(path.read_text()) for path in _PCI_DEVICES.glob("*/modalias"))


def list_devices_here(npu: Any) -> list[str]:
    """The same as `list_devices`, for a process that has `torch.npu` already. This is quick."""
    devices = [npu.get_device_name(index) for index in range(npu.device_count())]
    if not devices:
        raise SetupError(_why_no_device())
    return devices


def list_devices() -> list[str]:
    """The names of the NPUs, or a `SetupError` that says why there are none. This takes many seconds."""
    if not import_guard.is_installed():
        raise SetupError("torch-npu is not installed; install omni-core with its [npu] extra")
    child = subprocess.run(
        [sys.executable, "-P", "-c", _LISTING_SCRIPT],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_LISTING_TIMEOUT_SECONDS,
    )
    if child.returncode:
        raise SetupError(_why_import_failed(child.stderr, child.returncode))
    devices = json.loads(_LIST_OF_NAMES.findall(child.stdout)[-1])
    if not devices:
        raise SetupError(_why_no_device())
    return devices


def _why_import_failed(stderr: str, exit_status: int) -> str:
    missing_library = re.search(r"(lib\w+\.so)\S*: cannot open shared object file", stderr)
    if missing_library:
        return f"CANN is not installed, or its set_env.sh was not sourced ({missing_library[1]} was not found)"
    if "Two accelerators cannot be used" in stderr:
        return "torch-npu needs the CPU build of torch, and this one is built for another accelerator"
    first_exception = re.search(r"^[\w.]*(?:Error|Exception): .*", stderr, re.MULTILINE)
    if first_exception:
        return f"torch-npu does not load: {first_exception[0]}"
    return f"torch-npu does not load: exit status {exit_status}"


def _why_no_device() -> str:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return "torch-npu finds no device; run `npu-smi info` to see whether the driver finds one"
    return (
        f"torch-npu finds no device, and ASCEND_RT_VISIBLE_DEVICES is {visible!r}; "
        "set it to device numbers that exist, from lowest to highest, such as 0,1, or unset it"
    )
