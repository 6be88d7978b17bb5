"""Recognises the common forms of checkpoint that no runner serves, to tell the user what to load instead."""

from pathlib import Path

from omni_core.errors import SetupError
from omni_core.model_files.hub import list_model_files


def why_unserved(model: str) -> str | None:
    """What a model is and what to do about it, or None if its form is not a known one."""
    is_one_file = Path(model).is_file()
    try:
        names = [Path(model).name] if is_one_file else list_model_files(model)
    except SetupError:
        return None

    if "pytorch_lora_weights.safetensors" in names:
        return "it is a LoRA adapter, not a whole model; load its base model, and name the adapter in lora_modules"
    if is_one_file:
        return "it is a single file; give the folder that holds the model's config, tokenizer and weights"
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        return "it has weights and no config.json or model_index.json; download or copy the whole model"
    return None
