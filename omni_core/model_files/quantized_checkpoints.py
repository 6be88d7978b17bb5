"""Decides what to do with a checkpoint that is stored quantised. The model's own library then loads it."""

import importlib
import importlib.util
import logging
from collections.abc import Mapping
from typing import Any

from omni_core.errors import SetupError
from omni_core.platform import Platform

_log = logging.getLogger("omni_core")
# Each method, with the package that it needs.
_METHODS = {"bitsandbytes": "bitsandbytes", "torchao": "torchao", "gguf": "gguf", "fp8": None, "mxfp4": None}


def stored_quantization(owner: str, config: Mapping[str, Any]) -> str | None:
    """The method that a `config.json` says its weights are quantised with. Raise `SetupError` for one that cannot load.

    `owner` names the model or its component in a message.
    """
    for part in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):  # the last is MLX's
            options = part.get(key)
            if isinstance(options, dict) and options:
                is_old_bitsandbytes = options.get("load_in_8bit") or options.get("load_in_4bit")
                method = options.get("quant_method") or ("bitsandbytes" if is_old_bitsandbytes else key)
                require_quantization_method(owner, method)
                return method
    return None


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


def warn_if_expanded(owner: str, method: str, module: Any) -> None:
    """Say so if a library has turned a quantised checkpoint back into floats while loading it."""
    import torch

    from omni_core.startup.logs import format_bytes

    weights = list(module.parameters())
    if all(type(weight) is torch.nn.Parameter and weight.element_size() > 1 for weight in weights):
        size = format_bytes(sum(weight.nbytes for weight in weights))
        _log.warning(
            "%s is stored as %s, and is expanded to %s in memory; quantization='int8' or 'int4' would shrink it again",
            *(owner, method, size),
        )
