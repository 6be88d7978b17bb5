"""Makes the libraries read safetensors a tensor at a time, for weights that go straight to a device.

Left alone, both map a whole file into memory, and each page that they have read counts as the process's own until the
file is closed. The host would then need room for a whole component, which may be 40 GB.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import transformers.modeling_utils
from diffusers.models import model_loading_utils, modeling_utils
from diffusers.models.model_loading_utils import load_state_dict

from omni_core.sdk import open_without_mapping, streaming_weights, switched


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """In this block, `from_pretrained` with a `device_map` holds only the tensors on their way in host memory."""
    with (
        switched(modeling_utils, load_state_dict=_open_state_dict),
        switched(model_loading_utils, load_state_dict=_open_state_dict),  # this one reads shards
        streaming_weights(transformers.modeling_utils),
    ):
        yield


class _UnreadStateDict(dict[str, Callable[[], torch.Tensor]]):
    """Holds a function that reads each tensor. diffusers may rename the keys, and then goes through `items` once."""

    def items(self) -> Iterator[tuple[str, torch.Tensor]]:  # type: ignore[override]
        for key, read in super().items():
            yield key, read()


def _open_state_dict(checkpoint_file: object, **options: object) -> object:
    """Stands in for diffusers' `load_state_dict`, which also takes a pickle, or a state dict that it has opened."""
    if isinstance(checkpoint_file, dict) or not str(checkpoint_file).endswith(".safetensors"):
        return load_state_dict(checkpoint_file, **options)
    file = open_without_mapping(str(checkpoint_file), "pt")
    return _UnreadStateDict({key: partial(file.get_tensor, key) for key in file.offset_keys()})
