"""Reads a checkpoint that is one file in its authors' key layout, as diffusers' `from_single_file` does.

Such a file has only weights. The configs, the tokenizers and any module that it lacks, such as a safety checker, come
from a *base pipeline*, which is the setting `base_pipeline` or else the hub model that diffusers names for the file's
keys.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub
import safetensors.torch
import torch
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file import load_single_file_sub_model
from torch import nn

from omni_core import Checkpoint, Settings, SetupError
from omni_core.sdk import describe, require_quantization_method
from omni_diffusers.model.components import is_denoiser
from omni_diffusers.model.files import PipelineFiles, fetch_configs
from omni_diffusers.settings import PipelineSettings

StateDict = dict[str, torch.Tensor]

_CHECKER = "safety_checker"  # no such file holds it, so it comes from the base pipeline
_LORA_MARKS = (".lora_A.", ".lora_down.", ".lora.down.", "_lora.down.", ".hada_w1_a", ".lokr_w1")
# The keys that ComfyUI and bitsandbytes add for a weight's scale. diffusers would drop them, and load wrong weights.
_QUANTIZATION_MARKS = ("scaled_fp8", ".scale_weight", ".weight_scale", ".comfy_quant", ".quant_state.", ".absmax")
# Parts of diffusers' names for the kinds of file that hold no denoiser.
_OTHER_KINDS = {"controlnet": "a ControlNet", "animatediff": "a motion adapter", "autoencoder": "a VAE"}
_VAE_KEYS = ("decoder.conv_in.weight", single_file_utils.CHECKPOINT_KEY_NAMES["wan_vae"])
_DTYPES = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "bfloat16",  # which holds every float8 value exactly
    torch.float8_e5m2: "bfloat16",
}


class SingleFile:
    """One checkpoint file, and the base pipeline that goes with it."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path
        self.quantization = "gguf" if path.suffix == ".gguf" else None
        if self.quantization:
            require_quantization_method(str(path), self.quantization)
        if path.suffix not in (".safetensors", ".gguf") and not settings.allow_pickle:
            raise SetupError(
                f"{path} is a pickle, which can run code; set allow_pickle if you trust it, or use its .safetensors"
            )
        tensors = self._open()
        _refuse_other_contents(path, tensors)
        if any(tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) for tensor in tensors.values()):
            self.quantization = "fp8"

        chosen_base = settings.section(PipelineSettings).base_pipeline
        self.files = _fetch_base(path, chosen_base or _default_base(path, tensors), settings)
        self.warnings: list[str] = []  # for every output
        if _CHECKER in self.files.classes and not _has_weights(self.files, _CHECKER):
            self.files = _without_checker(self.files)
            self.warnings.append("no safety checker was run: the base pipeline names one, and lacks its weights")
        denoisers = [name for name in self.files.module_names if is_denoiser(name)]
        if len(denoisers) > 1:
            raise SetupError(
                f"{path} holds one denoiser, and {self.files.model} has {' and '.join(denoisers)}; "
                "use the model in diffusers' folder layout"
            )
        # The modules whose weights are in the file.
        self.module_names = [name for name in self.files.module_names if self._holds(name, tensors)]
        lacking = [name for name in self.files.module_names if name not in (*self.module_names, _CHECKER)]
        if lacking and not chosen_base:
            raise _lacks_error(path, " or ".join(lacking), self.files.model)

    def measure(self) -> Checkpoint:
        """Count the file's parameters, and find the dtype that most of them have."""
        counts: Counter[torch.dtype] = Counter()
        for key, tensor in self._open().items():
            if not key.startswith("model_ema."):  # a second copy of the denoiser, which is not loaded
                counts[tensor.dtype] += tensor.numel()
        [(commonest, _)] = counts.most_common(1)
        return Checkpoint(dtype=_DTYPES.get(commonest), num_parameters=counts.total())

    def load_module(self, name: str, dtype: torch.dtype, options: dict[str, object]) -> nn.Module:
        """Convert one module on the host, with the function that `from_single_file` calls for each component."""
        if options:
            raise SetupError(f"a transform has load options for {name}, and a checkpoint in one file takes none")
        try:
            module = self._load_gguf(name, dtype) if self.quantization == "gguf" else self._convert(name, dtype)
        except (ValueError, LookupError, NotImplementedError, single_file_utils.SingleFileComponentError) as error:
            raise self._mismatch_error(name, describe(error)) from None
        for key, weight in module.named_parameters():
            if weight.is_meta:
                raise self._mismatch_error(name, f"it has no weights for {key}")
        return module

    def _convert(self, name: str, dtype: torch.dtype) -> nn.Module:
        library, class_name = self.files.entries[name]
        return load_single_file_sub_model(
            library,
            class_name,
            name,
            self._open(),
            diffusers.pipelines,
            is_pipeline_module=hasattr(diffusers.pipelines, library),
            cached_model_config_path=str(self.files.folder),
            torch_dtype=dtype,
        )

    def _load_gguf(self, name: str, dtype: torch.dtype) -> nn.Module:
        """The weights stay as they are stored, and each layer expands its own when it is called."""
        module_class: type[diffusers.ModelMixin] = self.files.classes[name]
        return module_class.from_single_file(
            str(self._path),
            config=str(self.files.folder),
            subfolder=name,
            quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=dtype),
            torch_dtype=dtype,
        )

    def _open(self) -> StateDict:
        """Map the file into memory. A page is read when it is used, and given back with the last tensor."""
        if self._path.suffix == ".safetensors":
            try:
                return safetensors.torch.load_file(self._path)
            except safetensors.SafetensorError as error:
                raise SetupError(
                    f"{self._path} is cut short or damaged; download or copy it again. The cause: {describe(error)}"
                ) from None
        try:
            contents = single_file_utils.load_single_file_checkpoint(str(self._path))
        except OSError:
            raise SetupError(
                f"{self._path} is damaged, or holds objects other than tensors, which are never unpickled; "
                "use its .safetensors"
            ) from None
        return {key: value for key, value in contents.items() if isinstance(value, torch.Tensor)}

    def _holds(self, name: str, tensors: StateDict) -> bool:
        """Whether the file has the weights of one of the base pipeline's modules."""
        module_class = self.files.classes[name]
        if is_denoiser(name):
            if not issubclass(module_class, diffusers.FromOriginalModelMixin):
                raise SetupError(f"diffusers cannot read a {module_class.__name__} from one file, such as {self._path}")
            return True
        if name == _CHECKER:
            return False
        if name == "vae":
            return _has_vae(tensors)
        if module_class.__name__ == "T5EncoderModel":
            return single_file_utils.is_t5_in_single_file(tensors)
        return single_file_utils.is_clip_model_in_single_file(module_class, tensors)

    def _mismatch_error(self, name: str, cause: str) -> SetupError:
        return SetupError(
            f"the {name} in {self._path} does not fit the config in {self.files.model}; set base_pipeline to the "
            f"pipeline that the file was made for. The cause: {cause:.300}"
        )


def _refuse_other_contents(path: Path, tensors: StateDict) -> None:
    """Raise if the file is an adapter, is quantised, or holds no denoiser."""
    if not tensors:
        raise SetupError(f"{path} holds no weights")
    if any(mark in key for key in tensors for mark in _LORA_MARKS):
        raise SetupError(
            f"{path} is a LoRA adapter, not a whole model; load its base model, and name this file in lora_modules"
        )
    for key in tensors:
        if any(mark in key for mark in _QUANTIZATION_MARKS):
            raise SetupError(
                f"{path} is quantised, as its key {key} shows, in a form that diffusers cannot read; "
                "use its GGUF file, or the model that it was made from"
            )
    kind = single_file_utils.infer_diffusers_model_type(tensors)
    contents = [description for word, description in _OTHER_KINDS.items() if word in kind]
    if any(key in tensors for key in _VAE_KEYS):
        contents.append("a VAE")
    if contents:
        raise SetupError(
            f"{path} holds only {contents[0]}; put it in a pipeline with diffusers, save that with save_pretrained, "
            "and load the folder"
        )


def _default_base(path: Path, tensors: StateDict) -> str:
    """The hub model that diffusers takes the configs from, for a file with these keys and shapes."""
    # diffusers takes every file that it does not know for Stable Diffusion 1.
    is_taken_for_v1 = single_file_utils.infer_diffusers_model_type(tensors) == "v1"
    if is_taken_for_v1 and single_file_utils.CHECKPOINT_KEY_NAMES["inpainting"] not in tensors:
        raise SetupError(
            f"{path} is a single file of a model that diffusers does not recognise; give the folder that holds the "
            "model's config, tokenizer and weights or, for a pipeline's denoiser, set base_pipeline to that pipeline"
        )
    base = single_file_utils.fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    if not _has_vae(tensors):  # there is no need to ask the hub, which may refuse a gated model
        raise _lacks_error(path, "VAE, so it seems to hold only a denoiser", base)
    return base


def _has_vae(tensors: StateDict) -> bool:
    return any(key.startswith(tuple(single_file_utils.LDM_VAE_KEYS)) for key in tensors)


def _lacks_error(path: Path, lacking: str, base: str) -> SetupError:
    return SetupError(
        f"{path} has no {lacking}; set base_pipeline to a folder or a hub name to load the rest from, such as {base}"
    )


def _fetch_base(path: Path, base: str, settings: Settings) -> PipelineFiles:
    """Fetch the base pipeline's configs and tokenizers."""
    try:
        return fetch_configs(base, settings)
    except SetupError as error:
        raise SetupError(
            f"{path} takes its configs and tokenizers from {base}, and base_pipeline can name another folder or hub "
            f"model for them. They could not be had: {error}"
        ) from None


def _has_weights(files: PipelineFiles, component: str) -> bool:
    """Whether a component's weights can be had. A copy of the configs lacks them, and so may the cache, offline."""
    names = [name for name in files.file_names[component] if name.startswith(f"{component}/")]
    if huggingface_hub.is_offline_mode():
        names = [name for name in names if (files.folder / name).exists()]
    return any(name.endswith((".safetensors", ".bin")) for name in names)


def _without_checker(files: PipelineFiles) -> PipelineFiles:
    classes = {name: component_class for name, component_class in files.classes.items() if name != _CHECKER}
    return replace(files, classes=classes, absent_components=[*files.absent_components, _CHECKER])
