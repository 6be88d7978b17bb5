"""Reads a PEFT adapter. peft itself fits it to a model that has no weights, so names, ranks and scales are its own."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_core import Settings, SetupError
from omni_core.sdk import describe, fetch_model_files, list_model_files, private_draws, read_model_json

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
# With any of these, an adapter does more than add a product to the output of some linear layers.
_UNSERVED_OPTIONS = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base model


class Update(NamedTuple):
    """What an adapter adds to a layer's weight: `up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scaling in it


def read_adapter(
    name: str, source: str, make_skeleton: Callable[[], nn.Module], settings: Settings
) -> dict[str, Update]:
    """Return the updates of one entry of `lora_modules`, in float32, by the name of each layer."""
    import peft  # its import is slow

    label = f"the LoRA {name!r}"
    folder = fetch_model_files(source, [_CONFIG, _weights_name(label, source, settings)])
    _require_plain_lora(label, read_model_json(source, _CONFIG))
    try:
        with private_draws(), warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig.from_pretrained(str(folder))
            config.task_type = None  # so that the model gets no wrapper for generating
            adapted = peft.PeftModel(make_skeleton(), config, low_cpu_mem_usage=True)
            _give_storage(adapted)
            weights = peft.load_peft_weights(str(folder), device="cpu")
            unexpected = peft.set_peft_model_state_dict(adapted, weights).unexpected_keys  # type: ignore[attr-defined]
    except Exception as error:
        raise SetupError(f"{label} does not fit this model: {describe(error):.300}") from None
    if unexpected:
        raise SetupError(f"{label} has weights that this model has no place for, such as {unexpected[0]}")

    updates = {}
    for layer_name, layer in adapted.get_base_model().named_modules():
        if not isinstance(layer, peft.tuners.lora.LoraLayer):
            continue
        if not isinstance(layer, peft.tuners.lora.Linear):
            raise SetupError(f"{label} adapts {layer_name}, which is not a linear layer; merge it into the model")
        down, up = (table.get_parameter("default.weight").detach() for table in (layer.lora_A, layer.lora_B))
        if not (down.isfinite().all() and up.isfinite().all()):
            raise SetupError(f"{label} has weights for {layer_name} that are missing, or are not finite")
        updates[layer_name] = Update(down.float(), up.float() * layer.scaling["default"])
    return updates


def _give_storage(adapted: nn.Module) -> None:
    """Move the adapter's weights from the meta device to the CPU. One that the file lacks stays NaN."""
    for name, layer in adapted.named_modules():
        if ".lora_" in name and isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(torch.full(layer.weight.shape, torch.nan, dtype=torch.float32, device="cpu"))


def _weights_name(label: str, source: str, settings: Settings) -> str:
    names = list_model_files(source)
    if _CONFIG not in names or not {_WEIGHTS, _PICKLED_WEIGHTS} & set(names):
        raise SetupError(f"{label} is not a folder that peft has saved: {source} needs {_CONFIG} and {_WEIGHTS}")
    if _WEIGHTS not in names and not settings.allow_pickle:
        raise SetupError(f"{label} is a pickle, which can run code; set allow_pickle if you trust it")
    return _WEIGHTS if _WEIGHTS in names else _PICKLED_WEIGHTS


def _require_plain_lora(label: str, config: dict[str, object]) -> None:
    expected = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": _PLAIN_STARTS}
    unserved = [key for key, values in expected.items() if config.get(key, values[0]) not in values]
    for key in [*unserved, *filter(config.get, _UNSERVED_OPTIONS)]:
        raise SetupError(
            f"{label} has {key}={config[key]!r:.80}, which cannot be switched for each request; merge it into its base "
            "model with peft's merge_and_unload, and load that"
        )
