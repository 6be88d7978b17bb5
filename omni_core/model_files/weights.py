"""Decides which files are a model's weights, by the rules of transformers and diffusers.

`find_weights` is the one answer: its files are those that are measured, downloaded, loaded, checked for damage and
fingerprinted. It reads configs and shard indexes, and downloads no weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from omni_core.errors import SetupError
from omni_core.model_files.hub import list_model_files, read_model_json

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")

# The files that hold a folder's weights or list their shards. Each library takes the first of its own that exists.
_TRANSFORMERS_FILES = (
    "model{variant}.safetensors",
    "model.safetensors.index{variant}.json",
    "pytorch_model{variant}.bin",
    "pytorch_model.bin.index{variant}.json",
)
_DIFFUSERS_FILES = (
    "diffusion_pytorch_model.safetensors.index{variant}.json",
    "diffusion_pytorch_model.safetensors{variant}.index.json",  # as old versions of diffusers wrote it
    "diffusion_pytorch_model{variant}.safetensors",
    "diffusion_pytorch_model.bin.index{variant}.json",
    "diffusion_pytorch_model.bin{variant}.index.json",
    "diffusion_pytorch_model{variant}.bin",
)
# The libraries' own names for weights, such as model.safetensors, model.fp16-00001-of-00002.safetensors and the older
# model-00001-of-00002.fp16.safetensors. Some of Qwen's shards are named model.safetensors-00001-of-00002.safetensors.
_USUAL_NAME = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.safetensors)?"
    r"(?:-\d+-of-\d+)?(?:\.(?P<variant>[^.]+?))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)"
)


@dataclass(frozen=True)
class WeightFiles:
    """The files that hold one module's weights. Their names start from the model's top folder."""

    names: list[str]
    variant: str | None = None  # None for the plain files, which stand in for a variant that the folder lacks
    index: str | None = None  # the file that lists the shards, if the weights are sharded
    shard_of: dict[str, str] = field(default_factory=dict)  # what the index says: the shard of each weight
    adapter: str | None = None  # the weights of a PEFT adapter in the same folder, which transformers adds

    @property
    def is_pickled(self) -> bool:
        return not self.names[0].endswith((".safetensors", ".gguf"))


def find_weights(model: str, folder: str = "", variant: str | None = None) -> WeightFiles | None:
    """Return the files that transformers or diffusers would load from a folder of a model, or None if it has none.

    A model that has only GGUF files gives all of those that match the variant, so there may be several to choose from.
    """
    files = list_model_files(model)
    if "model_index.json" in files:  # a pipeline can name files that are not to be used
        ignored = read_model_json(model, "model_index.json").get("_ignore_files", ())
        files = [name for name in files if name not in ignored]

    def existing(*names: str) -> str | None:
        paths = [PurePosixPath(folder, name).as_posix() for name in names]
        return next((path for path in paths if path in files), None)

    config_file = existing("config.json")
    config = read_model_json(model, config_file) if config_file else {}
    adapter = existing("adapter_config.json") and existing("adapter_model.safetensors", "adapter_model.bin")
    for name, its_variant in _candidates(config, variant):
        path = existing(name)
        if path:
            return replace(_weights_in(model, folder, path), variant=its_variant, adapter=adapter)
    if folder or any(_USUAL_NAME.fullmatch(PurePosixPath(name).name) for name in files):
        return None
    return _gguf_weights(files, variant)


def _candidates(config: dict[str, str], variant: str | None) -> list[tuple[str, str | None]]:
    """The names to look for in a folder that has this config, in order, each with the variant that it belongs to."""
    if config.get("transformers_weights"):
        return [(config["transformers_weights"], None)]
    is_of_diffusers = "_class_name" in config
    patterns = _DIFFUSERS_FILES + _TRANSFORMERS_FILES if is_of_diffusers else _TRANSFORMERS_FILES + _DIFFUSERS_FILES
    candidates: list[tuple[str, str | None]] = [(pattern.format(variant=""), None) for pattern in patterns]
    if variant:
        candidates[:0] = [(pattern.format(variant=f".{variant}"), variant) for pattern in patterns]
    return candidates


def _weights_in(model: str, folder: str, path: str) -> WeightFiles:
    """The weights that are in a file, or in the shards that it lists if it is an index."""
    if not path.endswith(".json"):
        return WeightFiles([path])
    shard_of = read_model_json(model, path).get("weight_map")
    if not shard_of:
        raise SetupError(f"{path} of {model} lists no weights; download or copy the model again")
    shards = [PurePosixPath(folder, shard).as_posix() for shard in sorted(set(shard_of.values()))]
    return WeightFiles(shards, index=path, shard_of=shard_of)


def gguf_parts(name: str) -> list[str]:
    """The names of all the parts of a GGUF file, given that of any one. A file that is not split is its only part."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)
    if split is None:
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, max(int(split[2]), 1) + 1)]


def _gguf_weights(files: list[str], variant: str | None) -> WeightFiles | None:
    """The GGUF files whose names end in the variant, or else those whose names contain it, or else all of them."""
    names = [name for name in files if name.endswith(".gguf") and "mmproj" not in name]  # those are vision encoders
    if variant:
        for ending in (".gguf", ""):
            matching = [name for name in names if variant.lower() + ending in PurePosixPath(name).name.lower()]
            if matching:
                return WeightFiles(matching, variant)
    return WeightFiles(names) if names else None


def choose_variant(model: str, files: Iterable[str], wanted: str | None) -> str | None:
    """The variant of a model's weights to load, such as "fp16", or None for the plain files.

    `files` are the names of the files of the components that will be loaded. Without a `wanted` variant, the plain
    files are chosen. If a component has none, the variant that it has is chosen, provided there is only one.
    """
    by_folder: dict[PurePosixPath, set[str | None]] = defaultdict(set)
    for path in map(PurePosixPath, files):
        match = _USUAL_NAME.fullmatch(path.name)
        if match:
            by_folder[path.parent].add(match["variant"])
    all_variants = sorted({variant for variants in by_folder.values() for variant in variants if variant})

    if wanted is not None:
        if wanted not in all_variants:
            raise SetupError(f"{model} has no variant {wanted!r}; it has: {', '.join(all_variants) or 'none'}")
        return wanted

    without_plain_files = [variants for variants in by_folder.values() if None not in variants]
    if not without_plain_files:
        return None
    choices = set.intersection(*without_plain_files)
    if len(choices) != 1:
        raise SetupError(f"{model} has weights only in variants; set variant to one of: {', '.join(all_variants)}")
    return choices.pop()


def weight_files(files: Iterable[str], variant: str | None) -> list[str]:
    """Those of a list of files that have the libraries' usual names for the weights of a variant, in any folder.

    A folder that lacks the variant gives its plain files, and one that has safetensors gives no pickles. Unlike
    `find_weights`, this reads no config and no index. Version 1 of the bit-exact digests is defined by this rule.
    """
    groups: dict[PurePosixPath, dict[tuple[str | None, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in files:
        path = PurePosixPath(name)
        match = _USUAL_NAME.fullmatch(path.name)
        if match:
            groups[path.parent][match["variant"], match["format"]].append(name)

    chosen = []
    for folder in groups.values():
        for choice in ((variant, "safetensors"), (variant, "bin"), (None, "safetensors"), (None, "bin")):
            if choice in folder:
                chosen += folder[choice]
                break
    return sorted(chosen)
