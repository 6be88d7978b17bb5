import pytest

from support.saboteur import importable_in_workers


@pytest.fixture(autouse=True, scope="package")
def _probes_reach_workers():
    with importable_in_workers():
        yield
