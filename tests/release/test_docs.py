"""The docs are what is promised: each name, flag and link in them exists, and each name for plugins is in the guide."""

import pkgutil
import re
from pathlib import Path

import pytest

import omni_core.sdk
import omni_io
from support.helpers import omni_in_process

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(path for path in ROOT.glob("docs/*.md") if not path.name.startswith("supported-"))]
SHORT_FORMS = {"oc": "omni_core", "sdk": "omni_core.sdk", "testing": "omni_core.testing"}
COMMANDS = "generate chat embed rerank classify transcribe speak run verify serve platforms conformance".split()  # noqa: SIM905
COMMANDS += ["parity run", "parity record", "parity check", "parity sweep"]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def qualified_names(text):
    """The names that a page imports, or writes with their package."""
    names = set()
    for package, name in re.findall(r"(?<![\w./-])(omni_core|omni_io|omni_parity|oc|sdk|testing)((?:\.\w+)+)", text):
        names.add(SHORT_FORMS.get(package, package) + name)
    for package, imported in re.findall(r"from (omni_(?:core|io|parity)[\w.]*) import ([\w, ]+)", text):
        names |= {f"{package}.{name.strip()}" for name in imported.split(",")}
    return names


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except AttributeError:
        return False
    return True


@each_page
def test_each_qualified_name_can_be_imported(page):
    assert [name for name in qualified_names(page.read_text()) if not exists(name)] == []


@pytest.fixture(scope="module")
def flags():
    """Those of each command."""
    found = {}
    for command in COMMANDS:
        text = omni_in_process(*command.split(), "--help").stdout
        if "--help-all" in text:
            text = omni_in_process(*command.split(), "--help-all").stdout
        found[command] = set(re.findall(r"--[\w-]+", text))
    return found


@each_page
def test_each_command_line_has_only_flags_that_its_command_takes(page, flags):
    """The model `life` is an example plugin's, which adds flags of its own."""
    lines = re.findall(rf"\bomni ({'|'.join(COMMANDS)})\b([^`\n|#]*)", page.read_text().replace("\\\n", " "))
    used = [
        (command, flag) for command, rest in lines if " life " not in rest for flag in re.findall(r" (--[\w-]+)", rest)
    ]
    assert [(command, flag) for command, flag in used if flag not in flags[command]] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]),
    ids=lambda page: page.stem,
)
def test_each_link_leads_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("package", [omni_core.sdk, omni_io], ids=["sdk", "io"])
def test_the_plugin_guide_lists_what_is_exported_and_no_more(package):
    section = (
        (ROOT / "docs/plugins.md").read_text().partition(f"## Helpers in `{package.__name__}`")[2].partition("\n#")[0]
    )
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == set(package.__all__)
