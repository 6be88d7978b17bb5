"""Finds the GGUF file that a model's name stands for. Such a file holds the config and the tokenizer too."""

import re
from pathlib import Path

from omni_core import SetupError
from omni_core.sdk import fetch_model_files, find_weights, require_quantization_method

_PART_NUMBER = re.compile(r"-\d{5}-of-(?!00001)\d{5}(?=\.gguf$)")


def gguf_names(model: str, variant: str | None = None) -> list[str]:
    """The model's GGUF files, if it has weights in no other form. Those that match the `variant` are preferred."""
    if Path(model).is_file():
        names = [Path(model).name]
    else:
        weights = find_weights(model, variant=variant)
        names = weights.names if weights else []
    return [name for name in names if name.endswith(".gguf")]


def find_gguf(model: str, variant: str | None) -> Path | None:
    """Fetch the model's only GGUF file, or the one that has the `variant` in its name. None if it has no such files."""
    chosen = gguf_names(model, variant)
    if not chosen:
        return None
    require_quantization_method(model, "gguf")
    has_variant = not variant or variant.lower() in Path(chosen[0]).name.lower()
    if not has_variant or len({_PART_NUMBER.sub("", name).lower() for name in chosen}) > 1:
        names = ", ".join(gguf_names(model))
        raise SetupError(f"set variant to the end of one of {model}'s files, such as Q8_0: {names}")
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
