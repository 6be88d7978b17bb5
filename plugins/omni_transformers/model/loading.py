"""Loads a model's config, tokenizer and weights. The model's own code and pickles are used only if allowed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, modeling_utils

from omni_core import RunnerSpec, Settings, SetupError
from omni_core.sdk import (
    QuantizedWeight,
    Transforms,
    quantization_options,
    record_fast_path,
    require_quantization_kernels,
    stored_quantization,
    streaming_weights,
    switched,
    wants_loading_bars,
    warn_if_expanded,
)
from omni_transformers.model.checkpoint import usable_weights
from omni_transformers.model.experts import use_experts_kernels
from omni_transformers.model.files import (
    fetch_config,
    fetch_tokenizer,
    fetched_weights,
    has_vocabulary,
    path_in,
    read_json,
)
from omni_transformers.model.gguf_files import find_gguf, gguf_header, whole_gguf
from omni_transformers.model.placement import require_fit, weight_bytes
from omni_transformers.quantized.formats import has_reader
from omni_transformers.quantized.loading import reading_stored_weights, settle_weights, stays_quantized
from omni_transformers.tensor_parallel.loading import reading_own_share

COMPONENT = "model"  # the name under which transforms and probes get the model


def load_config(model: str, settings: Settings, subfolder: str = "") -> PreTrainedConfig:
    """Load the config. An architecture that only the model's own code defines needs `trust_remote_code`."""
    parts = find_gguf(model, settings.variant)
    if parts:
        gguf = gguf_header(parts)
        return transformers.AutoConfig.from_pretrained(str(gguf.parent), gguf_file=gguf.name)
    stored = read_json(model, path_in(subfolder, "config.json"))
    is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not is_known and not settings.trust_remote_code:
        raise SetupError(f"{model} brings its own code; set trust_remote_code if you trust it")
    folder = fetch_config(model, settings, subfolder)
    config = transformers.AutoConfig.from_pretrained(str(folder), **_source_options(settings, subfolder))
    config.name_or_path = model  # transformers corrects the tokenizers of a few models, which it knows by this name
    return config


def load_tokenizer(model: str, settings: Settings, subfolder: str = "") -> PreTrainedTokenizerBase:
    """Load the tokenizer, in a state in which several threads can use it at once."""
    config = load_config(model, settings, subfolder)
    options = _source_options(settings, subfolder)
    adapter = (settings.lora_modules or {}).get(settings.default_lora or "")
    if adapter and has_vocabulary(adapter, ""):  # a fine-tune often brings a chat template of its own
        model = adapter
    parts = find_gguf(model, settings.variant)
    gguf = gguf_header(parts) if parts else None
    if gguf:
        options["gguf_file"] = gguf.name
    folder = gguf.parent if gguf else fetch_tokenizer(model, subfolder)
    no_files = SetupError(f"{model} has no tokenizer files; save its tokenizer into the same folder")
    try:
        # Mistral's own format, which is the default if mistral-common is installed, has no chat template.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(folder), config=config, mistral_format=False, **options
        )
    except Exception as error:
        if gguf or has_vocabulary(model, subfolder):
            raise
        raise no_files from error  # transformers blames a missing package
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # for some models, transformers makes an empty one
        raise no_files
    tokenizer.encode("")  # the first call turns off any padding and truncation that the tokenizer was saved with
    return tokenizer


def build_skeleton(model_class: type[PreTrainedModel], config: PreTrainedConfig, settings: Settings) -> PreTrainedModel:
    """Build a model on the meta device, where its weights have their shapes and their dtype, and no memory."""
    config = deepcopy(config)  # building a model writes to its config
    dtype = getattr(torch, settings.dtype)
    with torch.device("meta"):
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(config, dtype=dtype)
        return model_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)


def load_model(
    model_class: type[PreTrainedModel],
    spec: RunnerSpec,
    subfolder: str = "",
    optional_weights: tuple[str, ...] = (),
    skipped_weights: tuple[str, ...] = (),
    skeleton: PreTrainedModel | None = None,
) -> PreTrainedModel:
    """Load the weights straight onto the device or, if transforms or the platform need that, onto the host.

    Call `deploy` next. Only weights whose names start with one of `optional_weights` may be missing. Those whose names
    start with one of `skipped_weights` need not be downloaded. `skeleton` is the model on the meta device, if the
    caller has built it.
    """
    config = load_config(spec.model, spec.settings, subfolder)
    options = _model_options(spec, subfolder)
    gguf_parts = find_gguf(spec.model, spec.settings.variant)
    stored_config = read_json(spec.model, path_in(subfolder, "config.json"))
    quantization = stored_method(spec, subfolder)
    require_quantization_kernels(spec.model, quantization, spec.platform, spec.device_index)

    is_size_known = not (spec.transforms or quantization)
    if is_size_known and not spec.platform.is_host:
        with spec.platform.host_context():
            skeleton = skeleton or build_skeleton(model_class, config, spec.settings)
        require_fit(weight_bytes(skeleton), spec, _max_stages(skeleton))

    with ExitStack() as stack:
        stack.enter_context(reading_own_share(spec))
        if not is_size_known or spec.platform.is_host or spec.platform.loads_on_host:
            stack.enter_context(spec.platform.host_context())
            if quantization:  # its library would choose a device itself
                options["device_map"] = "cpu"
        else:
            options["device_map"] = spec.platform.device(spec.device_index)
        if quantization or "device_map" in options:
            stack.enter_context(streaming_weights(modeling_utils))
        if not wants_loading_bars():
            stack.enter_context(switched(transformers.utils.logging, _tqdm_active=False))
        if gguf_parts:
            files = list(gguf_parts)
            folder = stack.enter_context(_gguf_source(gguf_parts, spec, options))
        else:
            weights = usable_weights(spec.model, spec.settings, subfolder, options.get("variant"))
            extra_files = getattr(config, "extra_files", ())
            folder = stack.enter_context(fetched_weights(spec.model, subfolder, weights, extra_files, skipped_weights))
            files = [folder / name for name in weights.names]
            if quantization:
                stack.enter_context(_quantized_source(config, stored_config, spec, options))
        model, report = model_class.from_pretrained(str(folder), **options)
        if quantization:
            settle_weights(model)
            vars(model)["stored_as"] = (quantization, sum(each.stat().st_size for each in files if each.exists()))

    missing = sorted(name for name in report["missing_keys"] if not name.startswith(optional_weights))
    if missing:
        raise SetupError(f"{spec.model} lacks {len(missing)} weights, which would be random; the first is {missing[0]}")
    return model.requires_grad_(False)


def stored_method(spec: RunnerSpec, subfolder: str = "") -> str | None:
    """How the checkpoint is quantised, if it is."""
    if find_gguf(spec.model, spec.settings.variant):
        return "gguf"
    return stored_quantization(spec.model, read_json(spec.model, path_in(subfolder, "config.json")))


@contextmanager
def _gguf_source(parts: tuple[Path, ...], spec: RunnerSpec, options: dict[str, Any]) -> Iterator[Path]:
    """Add what `from_pretrained` needs for a GGUF file to its options, and give the folder."""
    from omni_transformers.quantized.gguf_weights import keeping_blocks  # it needs the package gguf

    with whole_gguf(parts) as path, keeping_blocks(path) if stays_quantized(spec) else nullcontext():
        options.pop("variant", None)
        # Otherwise transformers would download kernels for the blocks.
        options.update(
            gguf_file=path.name, use_safetensors=None, quantization_config=transformers.GgufConfig(dequantize=True)
        )
        yield path.parent


def _quantized_source(
    config: PreTrainedConfig, stored_config: dict[str, Any], spec: RunnerSpec, options: dict[str, Any]
) -> AbstractContextManager[object]:
    """Add what `from_pretrained` needs for any other quantised checkpoint to its options, and return its context."""
    stored = quantization_options(stored_config)
    if has_reader(stored):
        options["config"] = config
        return reading_stored_weights(config, stored, stays_quantized(spec))
    if stored.get("quant_method") == "compressed-tensors":
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    return nullcontext()


def deploy(model: PreTrainedModel, spec: RunnerSpec, component: str = COMPONENT) -> PreTrainedModel:
    """Apply the transforms on the host, move the model to its device and tune it. Use the model that this returns."""
    method, file_bytes = vars(model).pop("stored_as", (None, None))
    if spec.transforms:
        model = _transform(model, spec, component)
    elif not spec.platform.is_host and all(weight.is_cpu for weight in model.parameters()):
        require_fit(weight_bytes(model), spec, _max_stages(model))
    torch.nn.Module.to(model, spec.platform.device(spec.device_index))  # transformers' own refuses quantised models
    if spec.settings.tuned:
        spec.platform.kernels().tune(model)
    use_experts_kernels(model, spec)
    if method:
        warn_if_expanded(spec.model, method, model, file_bytes)
    if stays_quantized(spec) and any(type(weight) is QuantizedWeight for weight in model.parameters()):
        record_fast_path(
            "quantised weights", "some have no kernel here, so they save only memory; set dequantize for speed"
        )
    return model


def _transform(model: PreTrainedModel, spec: RunnerSpec, component: str) -> PreTrainedModel:
    """Apply the transforms. They may shrink the weights, so only then is it known whether these fit the device."""
    max_stages = _max_stages(model)
    with spec.platform.host_context():
        model = Transforms(spec.transforms).apply(component, model)
    if not hasattr(model, "config"):
        raise SetupError(
            f"a transform returned a {type(model).__name__}, which cannot stand in for a transformers model; "
            "change the model in place, or return a wrapper that passes its attributes on"
        )
    model.eval()  # a module that a transform has added starts in training mode
    is_on_host = all(weight.is_cpu for weight in model.parameters())  # a transform's options may have placed them
    if is_on_host and not spec.platform.is_host:
        require_fit(weight_bytes(model), spec, max_stages)
    return model


def _max_stages(model: PreTrainedModel) -> int:
    """Return the most pipeline stages that the model could have. An embedding model cannot be split."""
    if not model.can_generate():
        return 1
    return getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)


def _source_options(settings: Settings, subfolder: str) -> dict[str, Any]:
    """Return the keywords of `from_pretrained` that say which files to read."""
    return {"subfolder": subfolder, "trust_remote_code": settings.trust_remote_code}


def _model_options(spec: RunnerSpec, subfolder: str) -> dict[str, Any]:
    """Return the keywords of a model's `from_pretrained`, with those of the transforms."""
    settings = spec.settings
    options = _source_options(settings, subfolder)
    options["dtype"] = getattr(torch, settings.dtype)
    options["use_safetensors"] = None if settings.allow_pickle else True  # None takes either format
    options["output_loading_info"] = True
    if settings.variant:
        options["variant"] = settings.variant
    options.update(_transform_options(spec, reserved={*options, "revision", "torch_dtype"}))
    # By default, transformers downloads compiled kernels from the hub. That is remote code, and other arithmetic.
    options.setdefault("use_kernels", False)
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
