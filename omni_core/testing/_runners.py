"""Each runner on a tiny model, against the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from omni_core.omni import Omni
from omni_core.result import Output
from omni_core.testing._subject import Subject, require

_FIX = "the ops that fail above; if none does, `omni parity run` finds the place"


@dataclass(frozen=True)
class TinyModel:
    """What a runner's plugin returns from `omni_tiny_models`."""

    name: str
    save: Callable[[Path], object]  # writes the model into a folder, with no network
    requests: Sequence[dict[str, Any]]  # with their seeds; they run together


def check_runner(model: TinyModel, subject: Subject) -> None:
    with TemporaryDirectory() as folder:
        model.save(Path(folder))
        ours = _outputs(folder, model, {**subject.keywords, "dtype": "float32"})
        theirs = _outputs(folder, model, {"plugins": subject.keywords["plugins"], "platform": "cpu", "tuned": False})
    for number, (output, expected) in enumerate(zip(ours, theirs, strict=True)):
        if expected.image or expected.frames:
            gap = np.abs(
                np.asarray(output.image or output.frames, int) - np.asarray(expected.image or expected.frames)
            ).max()
            require(gap <= 1, f"picture {number} is {gap} grey levels from the CPU's", _FIX)
        seen = f"reply {number} has the tokens {output.token_ids}, and the CPU's has {expected.token_ids}"
        require(output.token_ids == expected.token_ids, seen, _FIX)
        if expected.embedding is not None:
            gap = np.abs(output.embedding - expected.embedding).max()
            require(gap <= 1e-4, f"vector {number} is {gap:.1e} from the CPU's", _FIX)
        require(output.warnings == expected.warnings, f"it warns: {output.warnings}", "the global generators")


def _outputs(folder: str, model: TinyModel, keywords: dict[str, Any]) -> list[Output]:
    with Omni(folder, **keywords) as omni:
        return [output for result in omni.generate(model.requests) for output in result.outputs]
