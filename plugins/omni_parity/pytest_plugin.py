"""The fixture `parity`, for a user's own tests. To use it, put `pytest_plugins = ["omni_parity.pytest_plugin"]` in
`conftest.py`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path

import pytest

import omni_parity


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("omni-parity")
    group.addoption("--parity-record", action="store_true", help="Record on this machine, which is the reference.")
    group.addoption("--parity-dir", default="parity", help="Where the recordings and reports are. Default: parity.")


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Callable[..., AbstractContextManager[None]]:
    """`with parity(model, budget=...)` checks its block against the test's recording, or makes that recording.

    A check writes its page beside the recording, and the figures of every call into pytest's own JUnit file.
    """
    folder = request.config.rootpath / request.config.getoption("--parity-dir")
    name = re.sub(r"[^\w.-]", lambda sign: f"%{ord(sign[0]):02x}", request.node.nodeid.replace("::", "."))
    numbers = count(1)

    @contextmanager
    def block(model: object, budget: str | None = None) -> Iterator[None]:
        path = Path(folder, f"{name}.{next(numbers)}.parity")
        if request.config.getoption("--parity-record"):
            folder.mkdir(parents=True, exist_ok=True)
            with omni_parity.record(path, model):
                yield
            return
        if not path.exists():
            pytest.fail(f"{path} is missing; make it on the reference with --parity-record", pytrace=False)
        with omni_parity.check(path, model, budget=budget) as report:
            yield
        report.save_html(path.with_suffix(".html"))
        for call in report["cases"][0].get("calls", ()):
            for measure, value in call["accuracy"].items():
                request.node.user_properties.append((f"{call['module']}, call {call['number']}: {measure}", value))
        if not report.has_passed:
            pytest.fail(str(report), pytrace=False)

    return block
