"""Works out which model to load from the name that the user gave, which may be that of an adapter."""

from pathlib import Path

from omni_core.errors import SetupError
from omni_core.model_files.hub import fetch_model_files, list_model_files, model_file, pin_revision, read_model_json
from omni_core.settings import Settings

_CONFIG = "adapter_config.json"
_WHOLE_MODEL_CONFIGS = ("model_index.json", "config.json")
_OWN_ADAPTER = "default"  # as peft calls it


def model_to_load(model: str, settings: Settings) -> tuple[str, Settings]:
    """Pin the model's `revision`. For a PEFT adapter, return its base model, with settings that switch it on."""
    if settings.revision:
        model = pin_revision(model, settings.revision)
    if not _is_adapter(model):
        return model, settings

    config = read_model_json(model, _CONFIG)
    base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    advice = "load its base model, and name the adapter in lora_modules"
    if not base or not isinstance(base, str):
        raise SetupError(f"{model} is a PEFT adapter that names no base model; {advice}")
    if base.startswith(("/", ".")) and not Path(base).exists():
        raise SetupError(f"{model} is a PEFT adapter for {base}, which is not there; {advice}")
    if _OWN_ADAPTER in (settings.lora_modules or ()):
        raise SetupError(f"{model} is an adapter, which takes the name {_OWN_ADAPTER!r}; rename that in lora_modules")
    if settings.revision:  # a setting cannot hold a commit, so it gets the commit's folder
        names = [name for name in list_model_files(model) if name.endswith((".json", ".jinja", ".safetensors"))]
        model = str(fetch_model_files(model, [name for name in names if "/" not in name]))
    if config.get("revision"):
        base = pin_revision(base, config["revision"])
    adapters = {_OWN_ADAPTER: model, **(settings.lora_modules or {})}
    changes = {"lora_modules": adapters, "default_lora": settings.default_lora or _OWN_ADAPTER, "revision": None}
    return base, settings.model_copy(update=changes)


def _is_adapter(model: str) -> bool:
    try:
        return not any(model_file(model, name) for name in _WHOLE_MODEL_CONFIGS) and bool(model_file(model, _CONFIG))
    except SetupError:  # a plugin's model may be only a name, and a family reports any other trouble
        return False
