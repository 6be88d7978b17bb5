"""Finds the GGUF file that a model's name stands for. Such a file holds the config and the tokenizer too."""

import re
from pathlib import Path, PurePosixPath

from omni_core import SetupError
from omni_core.sdk import fetch_model_files, list_model_files, require_quantization_method

_PART_NUMBER = re.compile(r"-\d{5}-of-(?!00001)\d{5}(?=\.gguf$)")


def gguf_names(model: str) -> list[str]:
    """The model's GGUF files, if it has weights in no other form."""
    if Path(model).is_file():
        return [Path(model).name] if model.endswith(".gguf") else []
    names = list_model_files(model)
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        return []
    return [name for name in names if name.endswith(".gguf") and "mmproj" not in name]  # those are vision encoders


def find_gguf(model: str, variant: str | None) -> Path | None:
    """Fetch the model's only GGUF file, or the one that has the `variant` in its name. None if it has no such files."""
    names = gguf_names(model)
    if not names:
        return None
    require_quantization_method(model, "gguf")
    chosen = [name for name in names if not variant or variant.lower() in PurePosixPath(name).name.lower()]
    endings = {name: _PART_NUMBER.sub("", name).lower() for name in chosen}
    chosen = [name for name in chosen if variant and endings[name].endswith(f"{variant.lower()}.gguf")] or chosen
    if len({endings[name] for name in chosen}) != 1:
        raise SetupError(f"set variant to the end of one of {model}'s files, such as Q8_0: {', '.join(names)}")
    chosen = [name for name in chosen if not _PART_NUMBER.search(name)] or chosen
    if _PART_NUMBER.search(chosen[0]):
        raise SetupError(
            f"{chosen[0]} is one part of a split GGUF model, and transformers reads only whole files; "
            "join the parts with llama.cpp's `llama-gguf-split --merge`"
        )
    path = Path(model) if Path(model).is_file() else fetch_model_files(model, chosen) / chosen[0]
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(f"{path} is not a GGUF file, or is damaged; download or copy it again")
    return path
