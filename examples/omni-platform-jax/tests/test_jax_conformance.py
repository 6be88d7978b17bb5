"""torchax passes conformance, but for its own bugs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from omni_core.testing import Conformance, ConformanceTests

FOLDER = Path(__file__).parents[1]
_LINES = (FOLDER / "expected-failures.txt").read_text().splitlines()
EXPECTED_FAILURES = dict(map(str.strip, line.split("#")) for line in _LINES if not line.startswith("#"))
# The last line of the error that each script must end with.
BUGS = {
    "index_of_slice.py": "AttributeError: 'View' object has no attribute '_elem'",
    "write_through_view.py": "AssertionError: [[1.0, 1.0], [1.0, 1.0]]",
    "stale_view.py": "AssertionError: [[1.0], [1.0]]",
    "type_as_in_place.py": "AssertionError: torch.int32",
}


@pytest.mark.slow
class TestJax(ConformanceTests):
    platform = "jax"
    require_device = True
    expected_failures = EXPECTED_FAILURES


def test_a_quick_part_of_conformance():
    kit = Conformance("jax")
    quick = ["devices", "transfers", "reading values", "health probe", "noise", "generators", "op: silu", "in place"]
    results = kit.run_all(kit.select([*quick, "runner: ddpm", "out of memory", *EXPECTED_FAILURES]))
    failures = {result.name: result for result in results if not result.passed}
    assert failures.keys() == EXPECTED_FAILURES.keys(), failures
    assert not any(result.is_host_failure for result in failures.values())


def test_each_expected_failure_has_a_reproducer():
    assert {reason.split()[-1] for reason in EXPECTED_FAILURES.values()} == BUGS.keys()


@pytest.mark.parametrize("script", BUGS)
def test_a_bug_shows_with_torchax_alone(script):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
    process = subprocess.run(
        [sys.executable, FOLDER / "bugs" / script], env=environment, capture_output=True, text=True
    )
    assert process.stderr.splitlines()[-1] == BUGS[script]
