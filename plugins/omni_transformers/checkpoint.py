"""Describes a text model's checkpoint before it is loaded, and refuses the forms that the runners cannot use."""

from dataclasses import replace

from omni_core import Checkpoint, Settings, SetupError
from omni_core.sdk import choose_variant, measure_weights, model_file
from omni_transformers.files import WeightFiles, files_in, find_weights, path_in, read_json

_DTYPES = ("float32", "bfloat16", "float16")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")  # of ModelOpt, and of older GPTQ models


def inspect_checkpoint(model: str, settings: Settings, subfolder: str = "") -> Checkpoint:
    """Choose the variant of the weights in a subfolder, and find their dtype and their size. None is downloaded."""
    config = read_json(model, path_in(subfolder, "config.json"))
    files = [name for name in files_in(model, subfolder) if "/" not in name]
    _refuse_quantized(model, config, files)
    variant = choose_variant(model, files, settings.variant)
    weights = usable_weights(model, settings, subfolder, variant)
    checkpoint = measure_weights(model, weights.names, variant)

    stated_dtype = config.get("dtype") or config.get("torch_dtype")
    if weights.is_pickled and stated_dtype in _DTYPES:  # a pickle has no header to read
        return replace(checkpoint, dtype=stated_dtype)
    return checkpoint


def usable_weights(model: str, settings: Settings, subfolder: str, variant: str | None) -> WeightFiles:
    """Return the weight files of a subfolder. Raise `SetupError` if there are none that the settings allow."""
    weights = find_weights(model, subfolder, variant)
    if weights is None:
        raise SetupError(f"{model} has no weights that can be loaded: {_why_no_weights(model, subfolder)}")
    if weights.is_pickled and not settings.allow_pickle:
        raise SetupError(
            f"{model} has no safetensors weights, only the pickle {weights.names[0]}, and loading a pickle can run "
            "code; if you trust the model, set allow_pickle=True, or --allow-pickle on the command line"
        )
    return weights


def _refuse_quantized(model: str, config: dict[str, dict], files: list[str]) -> None:
    """Refuse quantized weights. transformers would choose their device and their dtype itself, or ignore the scales."""
    signs = [name for name in _QUANTIZATION_FILES if name in files]
    for part in (config, config.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            if isinstance(part.get(key), dict) and part[key]:
                signs.insert(0, part[key].get("quant_method") or key)
    if signs:
        raise SetupError(
            f"{model} is a quantized checkpoint ({signs[0]}), which is not supported; use the original model"
        )


def _why_no_weights(model: str, subfolder: str) -> str:
    files = files_in(model, subfolder)
    if any(name.endswith(".gguf") for name in files):
        return "the GGUF format is not supported; use the original model, in safetensors"
    if "adapter_config.json" in files:
        return "it is a PEFT adapter; merge it into its base model with peft's merge_and_unload, and load that"
    usual_name = path_in(subfolder, "model.safetensors")
    model_file(model, usual_name)  # offline, this raises if it may be only the cache that lacks the weights
    return f"it lacks {usual_name}, or an index of shards; download or copy it again"
