import json

import pytest

from omni_core import Engine, SetupError
from support.helpers import omni_in_process

CARD = """
import omni_core
OMNI_INTERFACE = 2

class Card(omni_core.Platform):
    name, auto_priority = "card", None

@omni_core.hookimpl
def omni_platforms(streams):
    return [Card(streams)]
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

    return install


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({"acme": CARD, "zenith": CARD}, "plugins acme and zenith each claim the platform 'card'; uninstall one"),
        ({"raises": "import libcard"}, "plugin raises failed to load: ModuleNotFoundError: No module named 'libcard'"),
        ({"exits": "raise SystemExit('no licence')"}, "plugin exits failed to load: SystemExit: no licence"),
        ({"newer": CARD.replace("= 2", "= 3")}, "OMNI_INTERFACE = 3, and this omni-core has interface 2; install"),
        ({"older": CARD.replace("= 2", "= 1")}, "the steps under 'Interface 2' in omni-core's CHANGELOG.md: write"),
        ({"typo": CARD.replace("omni_platforms", "omni_platform")}, "unknown hook 'omni_platform'"),
        ({"streamless": CARD.replace("(streams)", "()")}, "streamless failed in omni_platforms: TypeError"),
    ],
)
def test_a_bad_plugin_is_named_and_the_others_carry_on(install, plugins, message):
    for name, code in plugins.items():
        install(name, code)
    listing = json.loads(omni_in_process("platforms", "--json").stdout)
    assert [message in problem for problem in listing["problems"]] == [True]
    assert "cpu" in [row["name"] for row in listing["platforms"] if row["usable"]]
    with pytest.raises(SetupError) as caught:
        Engine("toy", platform="card")
    assert message in str(caught.value)
