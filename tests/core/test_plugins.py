import json
import os

import pytest

from omni_core import Engine, SetupError
from support.helpers import omni

CARD = """
import omni_core
OMNI_INTERFACE = 2

class Card(omni_core.Platform):
    name, auto_priority = "card", None
    discover = memory = translate_error = lambda *arguments: ["one"]

@omni_core.hookimpl
def omni_platforms():
    return [Card()]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module on the path as a distribution with an entry point."""

    def install(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        (metadata := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[omni_core]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return {**os.environ, "PYTHONPATH": str(tmp_path)}

    return install


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({"acme": CARD, "zenith": CARD}, "plugins acme and zenith each claim the platform 'card'; uninstall one"),
        ({"raises": "import libcard"}, "plugin raises failed to load: ModuleNotFoundError: No module named 'libcard'"),
        ({"exits": "raise SystemExit('no licence')"}, "plugin exits failed to load: SystemExit: no licence"),
        ({"newer": CARD.replace("= 1", "= 2")}, "OMNI_INTERFACE = 2, and this omni-core has interface 1"),
        ({"typo": CARD.replace("omni_platforms", "omni_platform")}, "unknown hook 'omni_platform'"),
        ({"partial": CARD.replace("memory = ", "")}, "partial failed in omni_platforms: TypeError"),
    ],
)
def test_a_bad_plugin_is_named_and_the_others_carry_on(install, plugins, message):
    env = [install(name, code) for name, code in plugins.items()][-1]
    listing = json.loads(omni("platforms", "--json", env=env).stdout)
    assert [message in problem for problem in listing["problems"]] == [True]
    assert "cpu" in [row["name"] for row in listing["platforms"] if row["usable"]]
    with pytest.raises(SetupError) as caught:
        Engine("toy", platform="card")
    assert message in str(caught.value)
