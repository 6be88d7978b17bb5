from types import SimpleNamespace

import pytest

from omni_core.executors import supervisor, worker_loop


@pytest.fixture
def workers_as_threads(monkeypatch):
    """Keeps the worker loop from tuning the test process's collector, and has the supervisor look often."""
    monkeypatch.setattr(
        worker_loop, "gc", SimpleNamespace(**dict.fromkeys(["disable", "enable", "freeze"], lambda: None))
    )
    monkeypatch.setattr(worker_loop, "Registry", lambda: None)
    monkeypatch.setattr(supervisor, "_TICK_SECONDS", 0.01)
