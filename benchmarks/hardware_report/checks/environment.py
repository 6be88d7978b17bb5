"""The facts that somebody needs to make sense of a report from another machine."""

import platform as host
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version

import psutil

from hardware_report.context import Context, SkipError
from omni_core import get_platform
from omni_core.sdk import format_bytes, resolve_settings, usable_cores

_PACKAGES = ("omni-core", "transformers", "diffusers", "accelerate", "numpy", "torchvision", "triton", "torch-npu")
# The vendors' own tools know the driver's version, and what else is using the device.
_VENDOR_COMMANDS = (["nvidia-smi"], ["npu-smi", "info"])
_VENDOR_SECONDS = 20


def describe_environment(context: Context) -> str:
    """List the host, the software and the device. This is the one check that fails if the device is not usable."""
    _add_host(context)
    _add_software(context)
    _add_vendor_tools(context)
    try:
        platform, index = context.open_device()
    except SkipError as reason:
        context.add("Device", str(reason), passed=False)
        return "the device is not usable"

    platform.check_health(index)
    devices = platform.discover()
    memory = platform.memory(index)
    context.add("Device", f"{devices[index]}, number {index} of {len(devices)}", passed=True)
    memory_text = f"{format_bytes(memory.free)} free of {format_bytes(memory.total)}"
    context.add("Its memory", memory_text, free_bytes=memory.free, total_bytes=memory.total)
    context.add("Its dtypes", ", ".join(platform.dtypes(index)))
    return f"{devices[index]}, {format_bytes(memory.total)}, torch {version('torch')}"


def _add_host(context: Context) -> None:
    [processor] = get_platform("cpu").discover()
    memory = format_bytes(psutil.virtual_memory().total)
    context.add("Host", f"{processor}, {usable_cores()} usable cores, {memory}, {host.platform()}")


def _add_software(context: Context) -> None:
    import torch

    context.add("Python", f"{host.python_version()}, at {sys.executable}")
    context.add("torch", f"{torch.__version__}, on {torch.get_num_threads()} threads")
    for package in _PACKAGES:
        try:
            context.add(package, version(package))
        except PackageNotFoundError:
            context.add(package, "not installed")
    # `OMNI_*` variables reach every check, so the report says what they have made of the settings.
    settings = resolve_settings({"dtype": context.options.dtype}).affecting_numbers()
    context.add("Settings", ", ".join(f"{name}={value}" for name, value in settings.items()))


def _add_vendor_tools(context: Context) -> None:
    for command in _VENDOR_COMMANDS:
        if not shutil.which(command[0]):
            continue
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_VENDOR_SECONDS)
        except subprocess.TimeoutExpired:
            context.add(command[0], f"it did not answer in {_VENDOR_SECONDS} s")
        else:
            context.add(command[0], (done.stdout + done.stderr).strip())
