import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="package")
def _probes_reach_workers():
    """Ray's workers do not get the test run's import path, and they need it for `support.saboteur`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield
