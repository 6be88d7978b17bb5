"""Checks each runner on a tiny model, by comparing its outputs on the device with those on the untuned CPU."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from omni_core.errors import describe
from omni_core.kind import RequestKind
from omni_core.omni import Omni
from omni_core.result import Output
from omni_core.startup.family_settings import usable_keywords
from omni_core.testing.fixed_weights import fix_weights
from omni_core.testing.reference import generate
from omni_core.testing.subject import CheckFailure, HostFailure, Subject
from omni_core.testing.tiny_model import TinyModel

_FIX = "the ops that fail above; if none does, `omni parity run` finds the place"


def check_runner(model: TinyModel, subject: Subject) -> str:
    """The model's outputs agree with the CPU's, in float32. The kind of request says what to compare, and how closely.

    The detail names the arrays that were compared. An output that has none passes, since the model did run.
    """
    keywords = {**subject.keywords, "dtype": "float32"}
    with TemporaryDirectory() as folder:
        with subject.on_host():
            model.save(Path(folder))
        # The engine's worker enters the platform's context itself.
        with subject.platform.host_context(), _open(folder, subject, keywords) as on_device:
            kind = on_device.engine.kind
            outputs = generate(on_device, model.requests)
        try:
            with subject.platform.host_context():
                expected_outputs, remark = subject.reference.generate(folder, model.requests)
        except Exception as error:
            fix = "the runner or the installation, since the device had no part in this"
            raise HostFailure(f"the model failed on the CPU: {describe(error)}", fix) from error

    compared: set[str] = set()
    texts_differ = False
    for number, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        compared.update(_compare_outputs(kind, f"output {number}", output, expected))
        if output.text != expected.text:
            texts_differ = True

    if compared:
        detail = f"compared {', '.join(sorted(compared))}"
    else:
        detail = "it runs, but its outputs have nothing to compare; `RequestKind.arrays` says what to compare"
    if texts_differ:  # it may only print a number that differs by rounding, so the kind's arrays decide
        detail += "; its text is not the CPU's, which counts only if `RequestKind.arrays` includes it"
    if remark:
        detail += f"; {remark}"
    return detail


def check_digests(model: TinyModel, subject: Subject) -> None:
    """Under `bit_exact`, the model's outputs have their stored digests. It needs no tolerance and no other device."""
    keywords = {**subject.keywords, "dtype": "float32", "bit_exact": True}
    with TemporaryDirectory() as folder:
        with subject.on_host():
            model.save(Path(folder))
            fix_weights(Path(folder))
        with subject.platform.host_context(), _open(folder, subject, keywords) as on_device:
            outputs = generate(on_device, model.requests)
    for number, (output, expected) in enumerate(zip(outputs, model.digests, strict=True)):
        if not str(output.digest).endswith(expected):
            fix = "the op that `omni parity run --bit-exact` names; if it names none, the model's library has changed"
            raise CheckFailure(f"output {number} has the digest {output.digest}, which should end in {expected}", fix)


def _open(folder: str, subject: Subject, keywords: dict[str, object]) -> Omni:
    """The kit's settings are for all its models, so each takes those that it can use."""
    return Omni(folder, plugins=subject.plugins, **usable_keywords(folder, keywords, subject.plugins))


def _compare_outputs(kind: RequestKind, label: str, output: Output, expected: Output) -> list[str]:
    """Fail unless an output agrees with the CPU's. Return the names of the arrays that had values to compare."""
    arrays = kind.arrays(output)
    expected_arrays = kind.arrays(expected)
    if arrays.keys() != expected_arrays.keys():
        raise CheckFailure(f"{label} has {sorted(arrays)}, and the CPU's has {sorted(expected_arrays)}", _FIX)

    for name, array in arrays.items():
        expected_array = expected_arrays[name]
        if array.shape != expected_array.shape:
            seen = f"{label} has {name} of shape {array.shape}, and the CPU's is {expected_array.shape}"
            raise CheckFailure(seen, _FIX)
        gap = _largest_gap(array, expected_array)
        tolerance = kind.tolerance(name, expected_array)
        if not gap <= tolerance:  # written so that NaN fails too
            raise CheckFailure(f"{label} is {gap:.3g} from the CPU's in its {name}; {tolerance:g} is allowed", _FIX)

    if output.warnings != expected.warnings:
        raise CheckFailure(f"it warns: {output.warnings}", fix="the global generators")
    return [name for name, array in arrays.items() if array.size]


def _largest_gap(array: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between two arrays. A NaN or an infinity that both have in one place is no difference."""
    both_nan = np.isnan(array) & np.isnan(expected)
    differs = (array != expected) & ~both_nan
    wide = np.promote_types(array.dtype, np.float64)  # unsigned and boolean values cannot be subtracted as they are
    gaps = np.abs(array[differs].astype(wide) - expected[differs])
    return float(gaps.max(initial=0))
