"""Makes the checks into tests in a vendor's own pytest suite."""

from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from omni_core.testing.kit import Conformance


class ConformanceTests:
    """Subclass this under a name that starts with `Test`, and set `platform`. Each check then becomes a test."""

    platform: str  # NAME or NAME:INDEX
    settings: Mapping[str, Any] = {}  # further keywords of `Conformance`
    require_device = False  # whether a machine without the device fails the tests; otherwise they are skipped

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            metafunc.parametrize("check", Conformance(self.platform, **self.settings).names)

    @pytest.fixture(scope="class")
    @classmethod
    def conformance(cls) -> Iterator[Conformance]:
        kit = Conformance(cls.platform, **cls.settings)
        if not cls.require_device:
            reason = kit.why_unusable()
            if reason:
                pytest.skip(reason)
        yield kit
        kit.close()

    def test_conformance(self, conformance: Conformance, check: str) -> None:
        result = conformance.run(check)
        if not result.passed:
            pytest.fail(result.detail, pytrace=False)
