"""Loads a model's config, tokenizer and weights. The model's own code and pickles are used only if allowed."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from omni_core import RunnerSpec, Settings, SetupError, model_file, switched
from omni_core.sdk import Transforms, hub_revision

COMPONENT = "model"  # the name under which transforms and probes get the model
_SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")


def read_json(model: str, name: str) -> Any:
    """Parse one of a model's JSON files. A file that the model lacks reads as an empty dict."""
    path = model_file(model, name)
    if path is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None


def load_config(model: str, settings: Settings, subfolder: str = "") -> PreTrainedConfig:
    """Load the config. An architecture that only the model's own code defines needs `trust_remote_code`."""
    stored = read_json(model, Path(subfolder, "config.json").as_posix())
    is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not is_known and not settings.trust_remote_code:
        raise SetupError(f"{model} brings its own code; set trust_remote_code if you trust it")
    return transformers.AutoConfig.from_pretrained(model, **_source_options(model, settings, subfolder))


def load_tokenizer(model: str, settings: Settings, subfolder: str = "") -> PreTrainedTokenizerBase:
    """Load the tokenizer, in a state in which several threads can use it at once."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **_source_options(model, settings, subfolder))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one rather than fail
        raise SetupError(f"{model} has no tokenizer files; save its tokenizer into the same folder")
    tokenizer.encode("")  # the first call turns off any padding and truncation that the tokenizer was saved with
    return tokenizer


def load_model(
    model_class: type[PreTrainedModel], spec: RunnerSpec, subfolder: str = "", optional_weights: tuple[str, ...] = ()
) -> PreTrainedModel:
    """Load the weights onto the host. Only those whose names start with one of `optional_weights` may be missing."""
    settings = spec.settings
    has_safetensors = (model_file(spec.model, Path(subfolder, name).as_posix()) for name in _SAFETENSORS_FILES)
    if not settings.allow_pickle and not any(has_safetensors):
        raise SetupError(
            f"{spec.model} has no safetensors weights; if it has a pickle that you trust, set allow_pickle"
        )

    options = _source_options(spec.model, settings, subfolder)
    options["dtype"] = getattr(torch, settings.dtype)
    options["use_safetensors"] = None if settings.allow_pickle else True  # None takes either format
    options["output_loading_info"] = True
    options.update(_transform_options(spec, reserved={*options, "revision", "torch_dtype"}))
    with switched(transformers.utils.logging, _tqdm_active=False):
        model, report = model_class.from_pretrained(spec.model, **options)

    missing = sorted(name for name in report["missing_keys"] if not name.startswith(optional_weights))
    if missing:
        raise SetupError(f"{spec.model} lacks {len(missing)} weights, which would be random; the first is {missing[0]}")
    return model.requires_grad_(False)


def deploy(model: PreTrainedModel, spec: RunnerSpec) -> PreTrainedModel:
    """Apply the transforms on the host, move the model to its device and tune it. Use the model that this returns."""
    if spec.transforms:
        model = Transforms(spec.transforms).apply(COMPONENT, model)
        if not hasattr(model, "config"):
            raise SetupError(
                f"a transform returned a {type(model).__name__}, which cannot stand in for a transformers model; "
                "change the model in place, or return a wrapper that passes its attributes on"
            )
        model.eval()  # a module that a transform has added starts in training mode
    model.to(spec.platform.device(spec.device_index))
    if spec.settings.tuned:
        spec.platform.tune(model)
    return model


def _source_options(model: str, settings: Settings, subfolder: str) -> dict[str, object]:
    """Return the keywords of `from_pretrained` that say which files to read."""
    options: dict[str, object] = {"subfolder": subfolder, "trust_remote_code": settings.trust_remote_code}
    if not Path(model).is_dir():
        options["revision"] = hub_revision(model)
    return options


def _transform_options(spec: RunnerSpec, reserved: set[str]) -> dict[str, object]:
    """Return the keywords that the transforms add to `from_pretrained`, none of which may be `reserved`."""
    options = Transforms(spec.transforms).load_options(COMPONENT)
    clashes = sorted(reserved & options.keys())
    if clashes:
        raise SetupError(
            f"a transform's load_options sets {', '.join(clashes)}, which the runner itself gives to "
            "from_pretrained; remove it from the transform"
        )
    return options
