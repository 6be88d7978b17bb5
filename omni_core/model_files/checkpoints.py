"""Finds out which weights a model has, and how large they are, without reading or downloading them."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, SafetensorsParsingError
from huggingface_hub.utils import SafetensorsFileMetadata
from safetensors import SafetensorError, safe_open

from omni_core.errors import SetupError, describe
from omni_core.model_files.hub import hub_failure, hub_revision
from omni_core.runner import Checkpoint

# The libraries' own names for weights, such as model.safetensors, model.fp16-00001-of-00002.safetensors and the older
# model-00001-of-00002.fp16.safetensors. Some of Qwen's shards are named model.safetensors-00001-of-00002.safetensors.
_WEIGHT_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.safetensors)?"
    r"(?:-\d+-of-\d+)?(?:\.(?P<variant>[^.]+?))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)"
)
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_HEADERS_AT_ONCE = 8  # a large model on the hub has dozens of shards
_RETRY_WAITS = (1, 2, 4, 8)  # in seconds
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def choose_variant(model: str, files: Iterable[str], wanted: str | None) -> str | None:
    """The variant of a model's weights to load, such as "fp16", or None for the plain files.

    `files` are the names of the files of the components that will be loaded. Without a `wanted` variant, the plain
    files are chosen. If a component has none, the variant that it has is chosen, provided there is only one.
    """
    by_folder: dict[PurePosixPath, set[str | None]] = defaultdict(set)
    for path in map(PurePosixPath, files):
        match = _WEIGHT_FILE.fullmatch(path.name)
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
    """Those of a model's files that hold the weights of a variant.

    A folder that lacks the variant gives its plain files. A folder that has safetensors gives no pickles.
    """
    groups: dict[PurePosixPath, dict[tuple[str | None, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in files:
        path = PurePosixPath(name)
        match = _WEIGHT_FILE.fullmatch(path.name)
        if match:
            groups[path.parent][match["variant"], match["format"]].append(name)

    chosen = []
    for folder in groups.values():
        for choice in ((variant, "safetensors"), (variant, "bin"), (None, "safetensors"), (None, "bin")):
            if choice in folder:
                chosen += folder[choice]
                break
    return sorted(chosen)


def measure_weights(model: str, names: Iterable[str], variant: str | None = None) -> Checkpoint:
    """Count the parameters in a model's weight files, and find the dtype that most of them have.

    Only the files' headers are read, on the hub too. If one is a pickle or is damaged, both values are unknown. If
    the hub cannot be reached, this raises `SetupError`, because `dtype="auto"` must not depend on the network.
    """
    names = list(names)
    if not all(name.endswith(".safetensors") for name in names):
        return Checkpoint(variant)
    try:
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            counts = sum(pool.map(partial(_count_parameters, model), names), Counter[str]())
    except (OSError, SafetensorError):  # loading the file will give a better message
        return Checkpoint(variant)
    if not counts:
        return Checkpoint(variant)
    [(commonest, _)] = counts.most_common(1)
    return Checkpoint(variant, _DTYPES.get(commonest), counts.total())


def _count_parameters(model: str, name: str) -> Counter[str]:
    """The number of values in one safetensors file, by that format's names for dtypes."""
    if Path(model).exists():
        return _count_in_file(Path(model, name))
    commit = hub_revision(model).resolved
    cached = huggingface_hub.try_to_load_from_cache(model, name, revision=commit)
    if isinstance(cached, str):
        return _count_in_file(Path(cached))
    try:
        header = _fetch_header(model, name, commit)
    except SafetensorsParsingError as error:
        raise SetupError(f"{name} of {model} is not a safetensors file: {describe(error)}") from None
    except Exception as error:
        raise hub_failure(model, name, error) from None
    return Counter({str(dtype): count for dtype, count in header.parameter_count.items()})


def _fetch_header(model: str, name: str, commit: str) -> SafetensorsFileMetadata:
    """The hub's library retries its other requests, and not this one, of which a large model needs dozens."""
    fetch = partial(huggingface_hub.parse_safetensors_file_metadata, model, name, revision=commit)
    for seconds in _RETRY_WAITS:
        try:
            return fetch()
        except (SafetensorsParsingError, OfflineModeIsEnabled):
            raise
        except Exception as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in _PASSING_STATUSES:
                raise
        time.sleep(seconds)
    return fetch()


def _count_in_file(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    with safe_open(path, "numpy", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118
            tensor = file.get_slice(key)
            counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return counts
