from types import SimpleNamespace

import pytest

from omni_core import remote, stage


@pytest.fixture
def workers_as_threads(monkeypatch):
    """Keeps the worker loop from tuning the test process's collector, and has the supervisor look often."""
    monkeypatch.setattr(stage, "gc", SimpleNamespace(**dict.fromkeys(["disable", "enable", "freeze"], lambda: None)))
    monkeypatch.setattr(stage, "Registry", lambda: None)
    monkeypatch.setattr(remote, "_TICK_SECONDS", 0.01)
