"""What the reports of parity, conformance and hardware share: one HTML frame, and a way to show fast paths."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2

# The folders of an absolute path in a message. A path in quotes may have spaces.
_FOLDERS = re.compile(r"""(?<=['"])~?/[^'"]*/|(?<![\w/.])~?/(?!/)\S*/""")


def render_report(template: Path, /, **values: object) -> str:
    """Render a Jinja template, with every value escaped. The page has no scripts and fetches nothing.

    The template extends `report_frame.html`, which has the shared styles, and fills the blocks `title`, `style` and
    `body`.
    """
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return templates.get_template(template.name).render(values)


def shareable_fast_paths(fast_paths: Mapping[str, str]) -> dict[str, str]:
    """A result's record of fast paths, with each local path in its reasons cut to the last part."""
    return {name: _FOLDERS.sub("", state) for name, state in fast_paths.items()}
