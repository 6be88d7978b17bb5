"""Loads a pipeline: with its weights for a worker, or without them for the preparer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.pipelines.pipeline_loading_utils import ALL_IMPORTABLE_CLASSES, get_class_obj_and_candidates
from torch import nn

from omni_core import Settings, SetupError
from omni_core.sdk import Transforms, switched
from omni_diffusers.model.files import PipelineFiles, fetch_pipeline, find_library, safety_options, use_safetensors

# The classes that hold several models, and the class of their members.
_MEMBER_CLASSES = {"MultiControlNetModel": "ControlNetModel", "MultiAdapter": "T2IAdapter"}


def load_pipeline(
    model: str, settings: Settings, transforms: Transforms, *, devices: Mapping[str, torch.device] | None = None
) -> DiffusionPipeline:
    """Load the pipeline and its weights. The components in `devices` go to their devices, and the others to the host.

    A pipeline's `from_pretrained` passes no unknown keyword on to a component. So a module for which a transform has
    load options is loaded first, by its own class, and handed to the pipeline.
    """
    files = fetch_pipeline(model, settings)
    with _without_progress_bars():
        preloaded = {}
        for name in files.components:
            options = transforms.load_options(name)
            if not options:
                continue
            component_class = _class_of(name, files, settings)
            if issubclass(component_class, nn.Module):
                preloaded[name] = _load_module(component_class, files.folder_of(name), settings, options)
        pipeline = _assemble(files, settings, preloaded, dtype=getattr(torch, settings.dtype))
    for name, device in (devices or {}).items():
        pipeline.components[name].to(device)
    return pipeline


def load_without_weights(model: str, settings: Settings) -> DiffusionPipeline:
    """Load the pipeline with its tokenizers and its scheduler, and with its models on the meta device."""
    files = fetch_pipeline(model, settings)
    empty_modules = {}
    for name, component in files.components.items():
        component_class = getattr(find_library(component.library), component.name, object)
        if _needs_missing_torchvision(component_class):
            raise SetupError(f"the {name} of {model}, {component.name}, needs torchvision: pip install torchvision")
        with init_empty_weights():
            module = _build_from_config(component_class, files.folder_of(name))
        if module is not None:
            empty_modules[name] = module
    with _without_progress_bars():
        return _assemble(files, settings, empty_modules)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the libraries' loading bars. Their public switch would also hide the hub's download bars, for good."""
    with (
        switched(diffusers.utils.logging, _tqdm_active=False),
        switched(transformers.utils.logging, _tqdm_active=False),
    ):
        yield


def _assemble(
    files: PipelineFiles, settings: Settings, ready: Mapping[str, nn.Module], **options: object
) -> DiffusionPipeline:
    """Build the pipeline from the modules that are `ready`, and from the files of its other components."""
    absent = dict.fromkeys(files.absent_components)
    return DiffusionPipeline.from_pretrained(files.folder, **safety_options(settings), **absent, **ready, **options)


def _class_of(name: str, files: PipelineFiles, settings: Settings) -> type:
    """The class that diffusers would load a component with. It may be the model's own code, if that is trusted."""
    component = files.components[name]
    component_class, _ = get_class_obj_and_candidates(
        component.library,
        component.name,
        ALL_IMPORTABLE_CLASSES,
        diffusers.pipelines,
        is_pipeline_module=hasattr(diffusers.pipelines, component.library),
        component_name=name,
        cache_dir=files.folder,
        trust_remote_code=settings.trust_remote_code,
    )
    return component_class


def _load_module(
    module_class: type[ModelMixin], folder: Path, settings: Settings, options: dict[str, object]
) -> nn.Module:
    """Load one module as its pipeline would, but with further keywords. Those may choose another dtype."""
    keywords: dict[str, object] = {"use_safetensors": use_safetensors(settings)}
    if "dtype" not in options and "torch_dtype" not in options:
        keywords["dtype"] = getattr(torch, settings.dtype)
    return module_class.from_pretrained(str(folder), **keywords | options)  # a MultiControlNetModel takes no Path


def _needs_missing_torchvision(component_class: type[transformers.ProcessorMixin]) -> bool:
    """Whether the class is a processor with a video part, and torchvision is not installed."""
    if not issubclass(component_class, transformers.ProcessorMixin):
        return False
    return "video_processor" in component_class.get_attributes() and not transformers.utils.is_torchvision_available()


def _build_from_config(component_class: type[ModelMixin], folder: Path) -> nn.Module | None:
    """Build a model from its configuration alone. This returns None for a component that is no model."""
    if component_class.__name__ in _MEMBER_CLASSES:
        return _build_group_from_configs(component_class, folder)
    if issubclass(component_class, ModelMixin):
        return component_class.from_config(component_class.load_config(folder))
    if issubclass(component_class, transformers.PreTrainedModel):
        return component_class._from_config(component_class.config_class.from_pretrained(folder))
    return None


def _build_group_from_configs(group_class: type[ModelMixin], first_folder: Path) -> nn.Module:
    """Build several ControlNets or adapters, which diffusers saves in the folders NAME, NAME_1, NAME_2 and so on."""
    member_class = getattr(diffusers, _MEMBER_CLASSES[group_class.__name__])
    members: list[nn.Module] = []
    folder = first_folder
    while folder.is_dir():
        members.append(member_class.from_config(member_class.load_config(folder)))
        folder = first_folder.with_name(f"{first_folder.name}_{len(members)}")
    return group_class(members)
