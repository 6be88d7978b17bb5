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
    expected_failures: Mapping[str, str] = {}  # the reason for each known failure, by a check's name or a pattern

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            kit = Conformance(self.platform, **self.settings)
            marks: dict[str, list[pytest.MarkDecorator]] = {name: [] for name in kit.names}
            for pattern, reason in self.expected_failures.items():
                for name in kit.select([pattern]):
                    marks[name] = [pytest.mark.xfail(reason=reason, strict=True, raises=pytest.fail.Exception)]
            metafunc.parametrize("check", [pytest.param(name, marks=marks[name]) for name in kit.names])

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
        if result.is_host_failure:  # it is never an expected failure
            raise RuntimeError(f"{result.detail}\n{result.traceback}")
        if not result.passed:
            pytest.fail("\n\n".join(filter(None, [result.detail, result.traceback])), pytrace=False)
