"""Finds the size and the dtype of a model's weights from their files' headers, without downloading the weights."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, SafetensorsParsingError
from huggingface_hub.utils import SafetensorsFileMetadata
from safetensors import SafetensorError, safe_open

from omni_core.errors import SetupError, describe
from omni_core.model_files.hub import hub_failure, hub_revision
from omni_core.runner import Checkpoint

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_HEADERS_AT_ONCE = 8  # a large model on the hub has dozens of shards
_RETRY_WAITS = (1, 2, 4, 8)  # in seconds
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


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
    """Fetch a file's header, with retries. The hub's library has none for this request."""
    fetch = partial(huggingface_hub.parse_safetensors_file_metadata, model, name, revision=commit)
    for seconds in _RETRY_WAITS:
        try:
            return fetch()
        except (SafetensorsParsingError, OfflineModeIsEnabled):
            raise
        except Exception as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in _TRANSIENT_STATUSES:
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
