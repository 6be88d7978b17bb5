import sys

import pytest

from omni_core.cli import main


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
