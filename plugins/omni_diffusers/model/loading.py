"""Loads a pipeline: with its weights for a worker, or without them for the preparer."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.pipelines import pipeline_utils
from torch import nn

from omni_core import Settings, SetupError
from omni_core.sdk import Transforms, private_draws, switched, wants_loading_bars, warn_if_expanded
from omni_diffusers.model.checkpoint import PipelineCheckpoint
from omni_diffusers.model.components import replace_component
from omni_diffusers.model.files import MEMBER_CLASSES, PipelineFiles
from omni_diffusers.model.streaming import one_tensor_at_a_time

_HOST = torch.device("cpu")
_log = logging.getLogger("omni_core")


@private_draws()
def load_pipeline(
    checkpoint: PipelineCheckpoint,
    settings: Settings,
    transforms: Transforms,
    *,
    devices: Mapping[str, torch.device] | None = None,
) -> DiffusionPipeline:
    """Load and transform the pipeline. The components in `devices` go to their devices, and the others to the host.

    Each module is loaded by its own class and then handed to the pipeline, whose `from_pretrained` could give it
    neither a device of its own nor a transform's load options. Transforms see a module on the host, before the next is
    loaded. So if they quantise, the host never holds more than one module in full precision.
    """
    checkpoint.fetch_weights()
    names = checkpoint.files.module_names
    modules = {}
    for number, name in enumerate(names, start=1):
        device = (devices or {}).get(name, _HOST)
        _log.info("loading %s (%d of %d) onto %s", name, number, len(names), device)
        options = transforms.load_options(name)
        module = _load_module(checkpoint, name, settings, options, _HOST if transforms else device)
        if name in checkpoint.quantization:
            warn_if_expanded(f"the {name}", checkpoint.quantization[name], module)
        modules[name] = transforms.apply(name, module)
        if transforms and device != _HOST:
            modules[name].to(device)
    if transforms:
        return _assemble_transformed(checkpoint.files, settings, modules)
    return _assemble(checkpoint.files, settings, modules)


@private_draws()
def load_without_weights(files: PipelineFiles, settings: Settings) -> DiffusionPipeline:
    """Load the pipeline with its tokenizers and its scheduler, and with its models on the meta device."""
    for name, component_class in files.classes.items():
        if _needs_missing_torchvision(component_class):
            raise SetupError(f"the {name} of {files.model}, {component_class.__name__}, {_torchvision_advice()}")
    return _assemble(files, settings, {name: _build_empty(files, name) for name in files.module_names})


def _load_module(
    checkpoint: PipelineCheckpoint, name: str, settings: Settings, options: dict[str, object], device: torch.device
) -> nn.Module:
    """Load one module as its pipeline would, but onto a device, and with `options` as further keywords."""
    dtype = getattr(torch, settings.dtype)
    if name not in checkpoint.weights:
        assert checkpoint.single_file is not None
        return checkpoint.single_file.load_module(name, dtype, options).to(device)

    module_class: type[ModelMixin] = checkpoint.files.classes[name]
    members = checkpoint.weights[name]
    keywords: dict[str, object] = {
        "use_safetensors": not any(weights.is_pickled for weights in members),
        "variant": checkpoint.variant if any(weights.variant for weights in members) else None,
    }
    if "dtype" not in options and "torch_dtype" not in options:
        keywords["dtype"] = dtype
    if issubclass(module_class, transformers.PreTrainedModel):
        keywords["use_kernels"] = False  # they are binaries from the hub, and have other arithmetic
        if checkpoint.quantization.get(name) == "fp8":
            keywords["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    if name in checkpoint.quantization:  # its library would choose a device itself
        keywords["device_map"] = device

    with ExitStack() as stack:
        if not wants_loading_bars():
            stack.enter_context(_without_progress_bars())
        if device != _HOST:
            keywords["device_map"] = device
            stack.enter_context(one_tensor_at_a_time())
        folder = str(checkpoint.files.folder_of(name))  # a MultiControlNetModel takes no Path
        return module_class.from_pretrained(folder, **keywords | options)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the libraries' loading bars. Their public switch would also hide the hub's download bars, for good."""
    with (
        switched(diffusers.utils.logging, _tqdm_active=False),
        switched(transformers.utils.logging, _tqdm_active=False),
    ):
        yield


def _assemble(files: PipelineFiles, settings: Settings, modules: Mapping[str, nn.Module]) -> DiffusionPipeline:
    """Build the pipeline from its modules, and from the files of its tokenizers and its other components."""
    absent = dict.fromkeys(files.absent_components)
    # The modules have the classes that the index names. diffusers' check of that fails on a model's own code.
    with _without_progress_bars(), switched(pipeline_utils, maybe_raise_or_warn=lambda *arguments: None):
        # `DiffusionPipeline.from_pretrained` would drop an optional module that it is given, such as Wan's
        # transformers, and load it again in float32.
        return files.pipeline_class.from_pretrained(
            files.folder, use_safetensors=True, trust_remote_code=settings.trust_remote_code, **absent, **modules
        )


def _assemble_transformed(
    files: PipelineFiles, settings: Settings, modules: Mapping[str, nn.Module]
) -> DiffusionPipeline:
    """Build the pipeline from modules that transforms have changed or replaced.

    Its constructor may read any attribute of a stock class. So it gets an empty stand-in for a module of another class.
    """
    given = dict(modules)
    for name, module in modules.items():
        if not isinstance(module, files.classes[name]):
            given[name] = _build_empty(files, name)
    pipeline = _assemble(files, settings, given)
    for name, module in modules.items():
        if getattr(pipeline, name) is not given[name]:  # as AnimateDiff does with a UNet for pictures
            raise SetupError(
                f"{type(pipeline).__name__} builds a new {name} from that of {files.model}, which would undo the "
                "transforms; load the model with diffusers, save it with save_pretrained, and use that folder"
            )
        replace_component(pipeline, name, module)
    return pipeline


def _needs_missing_torchvision(component_class: type[transformers.ProcessorMixin]) -> bool:
    """Whether the class is a processor with a video part, and torchvision is not installed."""
    if not issubclass(component_class, transformers.ProcessorMixin):
        return False
    return "video_processor" in component_class.get_attributes() and not transformers.utils.is_torchvision_available()


def _torchvision_advice() -> str:
    """How to install torchvision. Each release needs one version of torch, so pip may replace an unnamed torch."""
    torch_version = torch.__version__.split("+")[0]
    torch_minor = int(torch_version.split(".")[1])
    torchvision_version = f"0.{torch_minor + 15}.*"  # torchvision 0.26 goes with torch 2.11, and so on
    return (
        "needs torchvision; to add it and keep your torch, run this in the checkout, with the index that torch came "
        f"from: pip install '.[vision]' 'torch=={torch_version}' 'torchvision=={torchvision_version}'"
    )


def _build_empty(files: PipelineFiles, name: str) -> nn.Module:
    """Build a module from its configuration alone, with its weights on the meta device."""
    module_class: type[ModelMixin] = files.classes[name]
    folder = files.folder_of(name)
    with init_empty_weights():
        if module_class.__name__ in MEMBER_CLASSES:
            return _build_group(module_class, folder)
        if issubclass(module_class, transformers.PreTrainedModel):
            return module_class._from_config(module_class.config_class.from_pretrained(folder))
        return module_class.from_config(module_class.load_config(folder))


def _build_group(group_class: type[ModelMixin], first_folder: Path) -> nn.Module:
    """Build several ControlNets or adapters from their configurations."""
    member_class = getattr(diffusers, MEMBER_CLASSES[group_class.__name__])
    members: list[nn.Module] = []
    folder = first_folder
    while folder.is_dir():
        members.append(member_class.from_config(member_class.load_config(folder)))
        folder = first_folder.with_name(f"{first_folder.name}_{len(members)}")
    return group_class(members)
