"""Describes a text model's checkpoint before it is loaded, and refuses the forms that the runners cannot use."""

from dataclasses import replace

from omni_core import Checkpoint, Settings, SetupError
from omni_core.sdk import (
    WeightFiles,
    choose_variant,
    find_weights,
    measure_weights,
    model_file,
    quantization_options,
    read_model_json,
    require_quantization_method,
    stored_quantization,
)
from omni_transformers.model.files import files_in, path_in
from omni_transformers.model.gguf_files import find_gguf
from omni_transformers.quantized.formats import require_loadable

_DTYPES = ("float32", "bfloat16", "float16")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")  # of ModelOpt, and of older GPTQ models


def inspect_checkpoint(model: str, settings: Settings, subfolder: str = "") -> Checkpoint:
    """Choose the variant of the weights in a subfolder, and find their dtype and size, without downloading them."""
    if find_gguf(model, settings.variant):
        return Checkpoint(settings.variant, dtype="float16")  # that of its scales
    config = read_model_json(model, path_in(subfolder, "config.json"))
    files = [name for name in files_in(model, subfolder) if "/" not in name]
    is_quantized = stored_quantization(model, config)
    for name in _QUANTIZATION_FILES:
        if name in files and not is_quantized:
            require_quantization_method(model, name)
    if is_quantized:
        require_loadable(model, quantization_options(config))
    variant = choose_variant(model, files, settings.variant)
    weights = usable_weights(model, settings, subfolder, variant)
    checkpoint = measure_weights(model, weights.names, variant)

    stated_dtype = config.get("dtype") or config.get("torch_dtype")
    if is_quantized:  # the files' headers count codes, and not parameters
        return Checkpoint(variant, stated_dtype if stated_dtype in _DTYPES else None)
    if weights.is_pickled and stated_dtype in _DTYPES:  # a pickle has no header to read
        return replace(checkpoint, dtype=stated_dtype)
    return checkpoint


def usable_weights(model: str, settings: Settings, subfolder: str, variant: str | None) -> WeightFiles:
    """Return the weight files of a subfolder, which are the plain ones if it lacks the variant.

    Raise `SetupError` if there are none that the settings allow.
    """
    weights = find_weights(model, subfolder, variant)
    if weights is None:
        raise SetupError(f"{model} has no weights that can be loaded: {_why_no_weights(model, subfolder)}")
    pickles = [name for name in (*weights.names, weights.adapter) if name and not name.endswith(".safetensors")]
    if pickles and not settings.allow_pickle:
        raise SetupError(
            f"{model} has no safetensors weights, only the pickle {pickles[0]}, and loading a pickle can run "
            "code; if you trust the model, set allow_pickle=True, or --allow-pickle on the command line"
        )
    return weights


def _why_no_weights(model: str, subfolder: str) -> str:
    files = files_in(model, subfolder)
    if "adapter_config.json" in files:
        return "it is a PEFT adapter, not a whole model; load its base model, and name the adapter in lora_modules"
    usual_name = path_in(subfolder, "model.safetensors")
    model_file(model, usual_name)  # offline, this raises if it may be only the cache that lacks the weights
    return f"it lacks {usual_name}, or an index of shards; download or copy it again"
