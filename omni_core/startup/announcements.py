"""Says what an engine is about to load, and what it can hold once it has. The lines go to the log "omni_core"."""

import logging

from omni_core.runner import Checkpoint, Preparer, RunnerSpec
from omni_core.scheduler import Limits
from omni_core.startup.logs import format_bytes

_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2, "float16": 2}
_log = logging.getLogger("omni_core")


def announce_loading(spec: RunnerSpec, checkpoint: Checkpoint, is_local: bool) -> None:
    """Log the model, the device, the dtype and the size of the weights, and warn if they take too much memory."""
    weight_bytes = (checkpoint.num_parameters or 0) * _BYTES_PER_VALUE[spec.settings.dtype]
    if _log.isEnabledFor(logging.INFO):  # some platforms are slow to name a device
        line = f"loading {_describe_model(spec)} on {_describe_device(spec, is_local)}, in {spec.settings.dtype}"
        if weight_bytes:
            line += f": {format_bytes(weight_bytes)} of weights"
        _log.info("%s", line)

    if spec.platform.is_host and is_local and weight_bytes:
        _warn_of_full_host(spec, weight_bytes)


def announce_ready(preparer: Preparer, limits: Limits, seconds: float) -> None:
    """Log how many requests can run at once."""
    capacity = preparer.describe_capacity(limits)
    if limits.replicas > 1:
        capacity += f", on each of {limits.replicas} replicas"
    _log.info("ready in %.1f s: %s", seconds, capacity)


def _describe_model(spec: RunnerSpec) -> str:
    details = []
    if spec.settings.revision:
        details.append(f"commit {spec.settings.revision}")
    if spec.settings.variant:
        details.append(f"variant {spec.settings.variant}")
    if not details:
        return spec.model
    return f"{spec.model} ({', '.join(details)})"


def _describe_device(spec: RunnerSpec, is_local: bool) -> str:
    if not is_local:
        return f"the {spec.platform.name} devices that the executor chooses"
    return f"{spec.platform.name}:{spec.device_index} ({spec.platform.discover()[spec.device_index]})"


def _warn_of_full_host(spec: RunnerSpec, weight_bytes: int) -> None:
    """Warn if the weights are larger than the host's free memory. They may still load, as mapped files or into swap."""
    free_bytes = spec.platform.memory(spec.device_index).free
    if weight_bytes > free_bytes:
        _log.warning(
            "the weights of %s take %s in %s, and the host has %s free, so the system may kill this process",
            spec.model,
            format_bytes(weight_bytes),
            spec.settings.dtype,
            format_bytes(free_bytes),
        )
