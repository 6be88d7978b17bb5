"""Loads a model's config, tokenizer and weights. Its own code and pickles stay out unless allowed."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from omni_core import InvalidRequestError, RunnerSpec, Settings, SetupError, model_file, switched
from omni_core.sdk import hub_revision
from omni_transformers.settings import TextSettings

LISTED_TOKEN_BYTES = 40  # a Python int, and its place in a list
_POSITION_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def read_json(model: str, name: str) -> Any:
    """Empty if the model has no such file."""
    path = model_file(model, name)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None


def _source(model: str, settings: Settings, subfolder: str) -> dict[str, Any]:
    revision = {} if Path(model).is_dir() else {"revision": hub_revision(model)}
    return {"subfolder": subfolder, "trust_remote_code": settings.trust_remote_code, **revision}


def load_config(model: str, settings: Settings, subfolder: str = "") -> Any:
    stored = read_json(model, Path(subfolder, "config.json").as_posix())
    is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not is_known and not settings.trust_remote_code:
        raise SetupError(f"{model} brings its own code; set trust_remote_code if you trust it")
    return transformers.AutoConfig.from_pretrained(model, **_source(model, settings, subfolder))


def load_tokenizer(model: str, settings: Settings, subfolder: str = "") -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, **_source(model, settings, subfolder))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one rather than fail
        raise SetupError(f"{model} has no tokenizer files")
    tokenizer.encode("")  # turns off any padding and truncation that it was saved with, before threads share it
    return tokenizer


def load_model(kind: Any, spec: RunnerSpec, subfolder: str = "", unused: tuple[str, ...] = ()) -> Any:
    """On the host. Weights whose names start with `unused` may be missing."""
    model, settings = spec.model, spec.settings

    names = [Path(subfolder, name).as_posix() for name in ("model.safetensors", "model.safetensors.index.json")]
    if not settings.allow_pickle and not any(model_file(model, name) for name in names):
        raise SetupError(f"{model} has no safetensors weights; if it has a pickle that you trust, set allow_pickle")
    with switched(transformers.utils.logging, _tqdm_active=False):
        loaded, report = kind.from_pretrained(
            model,
            dtype=getattr(torch, settings.dtype),
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
            **_source(model, settings, subfolder),
        )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise SetupError(f"{model} lacks {len(missing)} weights, which would be random; the first is {missing[0]}")
    return loaded.requires_grad_(False)


def deploy(module: torch.nn.Module, spec: RunnerSpec) -> Any:
    module.to(spec.platform.device(spec.device_index))
    if spec.settings.tuned:
        spec.platform.tune(module)
    return module


def length_limit(own: int | None, settings: Settings) -> int | None:
    """The model's own limit, or the user's where that is lower."""
    wanted = settings.section(TextSettings).max_model_len
    if wanted and own and wanted > own:
        raise SetupError(f"max_model_len is {wanted}, and the model reads {own} tokens at most")
    return wanted or own


def stated_positions(config: Any) -> int | None:
    """How many positions the config gives the model, under any of the names that architectures use."""
    for name in _POSITION_FIELDS:
        positions = getattr(config.get_text_config(), name, None)
        if positions and positions > 0:  # XLNet says -1 for no limit
            return positions
    return None


def context_length(config: Any, settings: Settings) -> int | None:
    return length_limit(stated_positions(config), settings)


def check_token_ids(name: str, ids: Any, config: Any, hint: str = "") -> None:
    size = config.get_text_config().vocab_size
    if ids and not 0 <= min(ids) <= max(ids) < size:
        bad = next(token for token in ids if not 0 <= token < size)
        raise InvalidRequestError(f"{name} has the token id {bad}, and this model's run from 0 to {size - 1}{hint}")
