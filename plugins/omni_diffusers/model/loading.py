"""Loads a pipeline, with or without its weights. The model's own code and pickles stay out unless allowed."""

import copy
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from omni_core import Settings, SetupError, switched
from omni_core.sdk import hub_revision, model_file

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_GROUPS = {"MultiControlNetModel": "ControlNetModel", "MultiAdapter": "T2IAdapter"}  # and the class of their members


def load_pipeline(model: str, settings: Settings) -> Any:
    folder, _ = _fetch(model, settings)
    return _from_folder(folder, settings, dtype=getattr(torch, settings.dtype))


def load_skeleton(model: str, settings: Settings) -> Any:
    """The pipeline with its tokenizers and scheduler, and its models on the meta device."""
    folder, components = _fetch(model, settings)
    empty = {}
    for name, (library, class_name) in components.items():
        kind: Any = getattr(_library(library), class_name, object)
        reads_video = issubclass(kind, transformers.ProcessorMixin) and "video_processor" in kind.get_attributes()
        if reads_video and not transformers.utils.is_torchvision_available():
            raise SetupError(f"the {name} of {model}, {class_name}, needs torchvision: pip install torchvision")
        place = folder / name if (folder / name).is_dir() else folder
        with init_empty_weights():
            if class_name in _GROUPS:
                empty[name] = _empty_group(kind, place)
            elif diffusers.ModelMixin in kind.__mro__:
                empty[name] = kind.from_config(kind.load_config(place))
            elif transformers.PreTrainedModel in kind.__mro__:
                empty[name] = kind._from_config(kind.config_class.from_pretrained(place))
    return _from_folder(folder, settings, **empty)


def _empty_group(kind: Any, first_place: Path) -> Any:
    """Several ControlNets or adapters, which diffusers saves in the folders NAME, NAME_1, NAME_2 and so on."""
    member = getattr(diffusers, _GROUPS[kind.__name__])
    members: list[Any] = []
    place = first_place
    while place.is_dir():
        members.append(member.from_config(member.load_config(place)))
        place = first_place.with_name(f"{first_place.name}_{len(members)}")
    return kind(members)


def modules_of(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def denoisers_of(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in modules_of(pipeline).items() if name.startswith(("unet", "transformer"))}


def private_copy(pipeline: Any) -> Any:
    """Shares the weights and tokenizers. Schedulers and guiders hold the state of one run, so each gets its own."""
    duplicate = copy.copy(pipeline)
    for name, value in vars(pipeline).items():
        if isinstance(value, diffusers.DiffusionPipeline):
            vars(duplicate)[name] = copy.copy(value)
    for name, part in pipeline.components.items():
        holds_state = isinstance(part, diffusers.SchedulerMixin) or "scheduler" in name or "guider" in name
        if holds_state and part is not None:
            replace_component(duplicate, name, copy.deepcopy(part))
    return duplicate


def with_inner_pipelines(pipeline: Any) -> list[Any]:
    """The pipeline, and those that it hands its work to, as Kandinsky's do to a prior and a decoder."""
    return [pipeline, *(value for value in vars(pipeline).values() if isinstance(value, diffusers.DiffusionPipeline))]


def replace_component(pipeline: Any, name: str, replacement: Any) -> None:
    """Replace a component of a private copy, also in its inner pipelines, which may have another name for it."""
    replaced = vars(pipeline)[name]
    vars(pipeline)[name] = replacement
    for inner in with_inner_pipelines(pipeline)[1:]:
        for inner_name, value in vars(inner).items():
            if value is replaced:
                vars(inner)[inner_name] = replacement


def _library(name: str) -> Any:
    return _LIBRARIES.get(name) or getattr(diffusers.pipelines, name, None)


def _fetch(model: str, settings: Settings) -> tuple[Path, dict[str, list[str]]]:
    """The local folder, and the library and class of each component."""
    path = model_file(model, "model_index.json")
    assert path is not None
    try:
        index = json.loads(path.read_text(encoding="utf-8"))
        pipeline_class = index["_class_name"]
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is not a pipeline's index: {error!r}") from None
    components = {
        name: entry
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
    }
    own_code = [name for name, (library, _) in components.items() if _library(library) is None]
    own_code += [] if isinstance(pipeline_class, str) else ["the pipeline"]
    if own_code and not settings.trust_remote_code:
        raise SetupError(f"{model} brings its own code for {own_code[0]}; set trust_remote_code if you trust it")
    if Path(model).is_dir():
        return Path(model), components
    folder = diffusers.DiffusionPipeline.download(model, revision=hub_revision(model), **_permissions(settings))
    return Path(folder), components


def _permissions(settings: Settings) -> dict[str, Any]:
    return {"use_safetensors": None if settings.allow_pickle else True, "trust_remote_code": settings.trust_remote_code}


def _from_folder(folder: Path, settings: Settings, **arguments: Any) -> Any:
    index = json.loads((folder / "model_index.json").read_bytes())
    arguments |= {name: None for name, entry in index.items() if entry == [None, None]}  # such as SD3 without T5
    if not settings.allow_pickle:
        for weights in (*folder.glob("*.bin"), *folder.glob("*/*.bin")):
            if (weights.parent / "config.json").exists() and not any(weights.parent.glob("*.safetensors")):
                raise SetupError(f"{weights} is a pickle, which can run code; set allow_pickle if you trust it")
    # Their public switch would also hide the hub's download bars, for good.
    with (
        switched(diffusers.utils.logging, _tqdm_active=False),
        switched(transformers.utils.logging, _tqdm_active=False),
    ):
        return diffusers.DiffusionPipeline.from_pretrained(folder, **_permissions(settings), **arguments)
