import sys

import pytest

from omni_core.cli import main
from omni_sim.platform import SimPlatform


@pytest.fixture(autouse=True)
def _the_cpu_runs_beside_sim(monkeypatch):
    """Conformance would start a process for the CPU's outputs in each test. sim's own suite lets it do that once."""
    monkeypatch.setattr(SimPlatform, "torch_extension", None)


@pytest.fixture
def exit_status_of(monkeypatch, tmp_path):
    """Runs an `omni` command in this process and in `tmp_path`, which saves importing torch again."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["omni", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0

    return run
