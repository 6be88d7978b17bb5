"""Finds the GGUF file that a model's name stands for. Such a file holds the config and the tokenizer too.

transformers reads only whole files, so the parts of a split one are joined for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from omni_core import SetupError
from omni_core.sdk import code_cache_folder, fetch_model_files, find_weights, gguf_parts, require_quantization_method

_HEADER_BYTES = 24  # the mark, the version, and the numbers of tensors and of fields


def gguf_names(model: str, variant: str | None = None) -> list[str]:
    """The model's GGUF files, if it has weights in no other form. Those that match the `variant` are preferred."""
    if Path(model).is_file():
        names = [Path(model).name]
    else:
        weights = find_weights(model, variant=variant)
        names = weights.names if weights else []
    return [name for name in names if name.endswith(".gguf")]


def find_gguf(model: str, variant: str | None) -> tuple[Path, ...]:
    """Fetch the parts of the model's only GGUF file, or of the one with the `variant` in its name. It may have none."""
    chosen = gguf_names(model, variant)
    if not chosen:
        return ()
    require_quantization_method(model, "gguf")
    has_variant = not variant or variant.lower() in Path(chosen[0]).name.lower()
    if not has_variant or len({gguf_parts(name)[0].lower() for name in chosen}) > 1:
        names = ", ".join(gguf_names(model))
        raise SetupError(f"set variant to the end of one of {model}'s files, such as Q8_0: {names}")
    folder = Path(model).parent if Path(model).is_file() else fetch_model_files(model, chosen)
    paths = tuple(folder / name for name in gguf_parts(chosen[0]))
    for path in paths:
        if not path.is_file():
            raise SetupError(f"{model} is a split GGUF model, and lacks the part {path.name}; download it too")
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if len(header) < _HEADER_BYTES or not header.startswith(b"GGUF"):
                raise SetupError(f"{path} is not a GGUF file, or is damaged; download or copy it again")
    return paths


def gguf_header(parts: tuple[Path, ...]) -> Path:
    """A file from which the config and the tokenizer can be read."""
    if len(parts) == 1:
        return parts[0]
    return Path(_joined_header(parts, tuple(path.stat().st_mtime_ns for path in parts)).name, parts[0].name)


@contextmanager
def whole_gguf(parts: tuple[Path, ...]) -> Iterator[Path]:
    """A file from which the weights can be read. If it must be joined, that is on disk, as /tmp may be in memory."""
    if len(parts) == 1:
        yield parts[0]
        return
    with TemporaryDirectory(dir=code_cache_folder()) as folder:
        _join(parts, Path(folder, parts[0].name), with_values=True)
        yield Path(folder, parts[0].name)


@cache
def _joined_header(parts: tuple[Path, ...], times: tuple[int, ...]) -> TemporaryDirectory:
    folder = TemporaryDirectory()
    _join(parts, Path(folder.name, parts[0].name), with_values=False)
    return folder


def _join(parts: tuple[Path, ...], target: Path, with_values: bool) -> None:
    import gguf

    readers = [gguf.GGUFReader(path) for path in parts]
    fields = dict(readers[0].fields)
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture").contents())
    for name, field in fields.items():
        if not name.startswith(("GGUF.", "split.", "general.alignment")) and field.data:
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors if with_values else ():
        writer.write_tensor_data(tensor.data)
    writer.close()
    if not with_values:  # readers want the file to have its whole length, which takes no room as a hole
        with target.open("r+b") as file:
            file.truncate(target.stat().st_size + sum(path.stat().st_size for path in parts))
