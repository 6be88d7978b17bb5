"""Checks each runner on a tiny model, by comparing its outputs with the plain CPU's."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from omni_core.kind import RequestKind
from omni_core.omni import Omni
from omni_core.result import Output
from omni_core.testing.subject import Subject, require
from omni_core.testing.tiny_model import TinyModel

_FIX = "the ops that fail above; if none does, `omni parity run` finds the place"


def check_runner(model: TinyModel, subject: Subject) -> None:
    on_device = {**subject.keywords, "dtype": "float32"}
    on_cpu = {"plugins": subject.keywords["plugins"], "platform": "cpu", "tuned": False}
    with TemporaryDirectory() as folder:
        model.save(Path(folder))
        kind, outputs = _generate(folder, model, on_device)
        _, expected_outputs = _generate(folder, model, on_cpu)
    for number, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        _compare(kind, f"output {number}", output, expected)
        require(output.warnings == expected.warnings, f"it warns: {output.warnings}", "the global generators")


def _generate(folder: str, model: TinyModel, keywords: dict[str, Any]) -> tuple[RequestKind, list[Output]]:
    with Omni(folder, **keywords) as omni:
        results = omni.generate(model.requests)
        return omni.engine.kind, [output for result in results for output in result.outputs]


def _compare(kind: RequestKind, label: str, output: Output, expected: Output) -> None:
    require(output.text == expected.text, f"{label} reads {output.text!r}, and the CPU's reads {expected.text!r}", _FIX)
    arrays = kind.arrays(output)
    expected_arrays = kind.arrays(expected)
    if not expected_arrays and expected.text is None:
        require(False, f"{label} has nothing to compare", f"`arrays` of the kind {kind.name!r}")

    for name, expected_array in expected_arrays.items():
        require(name in arrays, f"{label} has no {name}, and the CPU's has", _FIX)
        array = arrays[name]
        seen = f"{label} has {name} of shape {array.shape}, and the CPU's is {expected_array.shape}"
        require(array.shape == expected_array.shape, seen, _FIX)

        # Unsigned and boolean values cannot be subtracted as they are.
        wide = np.promote_types(array.dtype, np.float64)
        is_equal = (array == expected_array) | (np.isnan(array) & np.isnan(expected_array))
        gap = np.abs(array[~is_equal].astype(wide) - expected_array[~is_equal]).max(initial=0)
        tolerance = kind.tolerance(name, expected_array)
        require(gap <= tolerance, f"{label} is {gap:.3g} from the CPU's in its {name}; {tolerance:g} is allowed", _FIX)
