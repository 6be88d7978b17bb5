import pytest

from omni_core import Omni


@pytest.fixture
def platform():
    """Most of these tests have nothing to do with a device. The others are marked `on_both_platforms`."""
    return "cpu"


@pytest.fixture(scope="module")
def shared(tiny):
    """An `Omni` on the CPU for each tiny pipeline, by name, which the tests of a file share."""

    class Engines(dict):
        def __missing__(self, name):
            self[name] = Omni(tiny[name], platform="cpu")
            return self[name]

    engines = Engines()
    yield engines
    for omni in engines.values():
        omni.close()
