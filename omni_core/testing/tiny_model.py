"""The small models that runner plugins supply to the conformance kit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TinyModel:
    """A model that is small enough to run anywhere in a moment. `omni_tiny_models` supplies these."""

    name: str
    save: Callable[[Path], object]  # writes the model into a folder, with no network
    requests: Sequence[Mapping[str, object]]  # each with its seed; they run together
    # What the outputs' digests end in under `bit_exact`, once `fix_weights` has replaced the weights. It may be empty.
    digests: Sequence[str] = ()
