"""Says what an engine is about to load, and what it can hold once it has. The lines go to the log "omni_core"."""

import logging

from omni_core.runner import Checkpoint, Preparer, RunnerSpec
from omni_core.scheduler import Limits
from omni_core.sdk.logs import format_bytes

_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2, "float16": 2}
_log = logging.getLogger("omni_core")


def announce_loading(spec: RunnerSpec, checkpoint: Checkpoint, is_local: bool) -> None:
    """Log the platform, device, dtype and size, and warn if the default dtype doubles the memory of an accelerator."""
    settings = spec.settings
    if _log.isEnabledFor(logging.INFO):
        _log.info(
            "loading %s on %s, in %s%s", spec.model, _device(spec, is_local), settings.dtype, _size(spec, checkpoint)
        )

    has_half_weights = checkpoint.dtype in ("bfloat16", "float16")
    if has_half_weights and "dtype" not in settings.model_fields_set and not spec.platform.is_host:
        advice = f"dtype='auto' would keep them in {checkpoint.dtype}, in half the memory"
        if checkpoint.num_parameters:
            advice += f" ({format_bytes(2 * checkpoint.num_parameters)})"
        _log.warning("the weights of %s are loaded in float32, which is the default; %s", spec.model, advice)


def announce_ready(preparer: Preparer, limits: Limits, seconds: float) -> None:
    """Log how many requests can run at once."""
    capacity = preparer.describe_capacity(limits)
    if limits.replicas > 1:
        capacity += f", on each of {limits.replicas} replicas"
    _log.info("ready in %.1f s: %s", seconds, capacity)


def _device(spec: RunnerSpec, is_local: bool) -> str:
    if not is_local:
        return f"the {spec.platform.name} devices that the executor chooses"
    return f"{spec.platform.name}:{spec.device_index} ({spec.platform.discover()[spec.device_index]})"


def _size(spec: RunnerSpec, checkpoint: Checkpoint) -> str:
    text = ""
    if checkpoint.variant:
        text += f", from its {checkpoint.variant} variant"
    if checkpoint.num_parameters:
        size = checkpoint.num_parameters * _BYTES_PER_VALUE[spec.settings.dtype]
        text += f": {format_bytes(size)} of weights"
    return text
