"""Decides what to do with a checkpoint that is stored quantised."""

import importlib
import importlib.util
import logging
from collections.abc import Mapping
from typing import Any

from omni_core.errors import SetupError
from omni_core.platform import Platform

_log = logging.getLogger("omni_core")
# Each method, with the package that it needs.
_METHODS: dict[str, str | None] = {name: name for name in ("bitsandbytes", "torchao", "gguf")}
_METHODS |= dict.fromkeys(["fp8", "mxfp4", "awq", "gptq", "compressed-tensors"])
_MOST_GROWTH = 1.2  # of a checkpoint in memory, beyond which it counts as expanded


def quantization_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a `config.json` says of how its weights are quantised, with a `quant_method`. It is empty for floats."""
    for part in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):  # the last is MLX's
            options = part.get(key)
            if isinstance(options, dict) and options:
                is_old_bitsandbytes = options.get("load_in_8bit") or options.get("load_in_4bit")
                method = options.get("quant_method") or ("bitsandbytes" if is_old_bitsandbytes else key)
                return options | {"quant_method": method}
    return {}


def stored_quantization(owner: str, config: Mapping[str, Any]) -> str | None:
    """The method that a `config.json` says its weights are quantised with. Raise `SetupError` for one that cannot load.

    `owner` names the model or its component in a message.
    """
    method = quantization_options(config).get("quant_method")
    if method:
        require_quantization_method(owner, method)
    return method


def require_quantization_method(owner: str, method: str) -> None:
    """Raise `SetupError` unless checkpoints of this method can be loaded, and its package is installed."""
    if method not in _METHODS:
        raise SetupError(
            f"{owner} is a quantized checkpoint ({method}), and only these can be loaded: {', '.join(_METHODS)}; "
            "use the original model, with quantization='int8' or 'int4'"
        )
    package = _METHODS[method]
    if package and importlib.util.find_spec(package) is None:
        raise SetupError(f"{owner} is quantized with {method}, which is not installed; run: pip install {package}")


def require_quantization_kernels(owner: str, method: str | None, platform: Platform, index: int) -> None:
    """Raise `SetupError` if a method's library has no kernels for a device."""
    if method != "bitsandbytes":  # the others need only torch's own ops
        return
    device_types = importlib.import_module("bitsandbytes").supported_torch_devices
    if platform.device(index).type not in device_types:
        raise SetupError(
            f"{owner} is quantized with bitsandbytes, which cannot run on {platform.name}; "
            "use the original model, with quantization='int8' or 'int4'"
        )


def warn_if_expanded(owner: str, method: str, module: Any, file_bytes: int | None = None) -> None:
    """Say so if a quantised checkpoint has been turned back into floats, or takes far more memory than its files."""
    import torch

    from omni_core.sdk.modules import stored_bytes
    from omni_core.startup.logs import format_bytes

    weights = list(module.parameters())
    memory = sum(stored_bytes(weight) for weight in weights)
    has_only_floats = all(type(weight) is torch.nn.Parameter and weight.element_size() > 1 for weight in weights)
    if has_only_floats or (file_bytes and memory > _MOST_GROWTH * file_bytes):
        size = format_bytes(memory)
        _log.warning(
            "%s is stored as %s, and is expanded to %s in memory; quantization='int8' or 'int4' would shrink it again",
            *(owner, method, size),
        )
