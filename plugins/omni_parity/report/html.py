"""A report as one HTML file, with no scripts and nothing to fetch."""

import math
from typing import Any

import jinja2

from omni_parity.report import text as _report

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 900, 220, 50, 24
_MOST_ROWS, _MOST_COLUMNS = 48, 60


def as_html(report: dict[str, Any]) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("omni_parity.report", "."), autoescape=True, trim_blocks=True
    )
    return pages.get_template("report.html").render(report=report, words=_report, chart=_chart, grid=_grid)


def _chart(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Points for SVG, on a scale of powers of ten."""
    series = {name: [step[name] for step in steps] for name in ("error", "mended_error", "band")}
    positive = [value for values in series.values() for value in values if value > 0]
    low, high = math.floor(math.log10(min(positive)) - 0.2), math.ceil(math.log10(max(positive)) + 0.2)
    floor = _HEIGHT - _BOTTOM

    def x(index: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT) * (index + 0.5) / len(steps), 1)

    def y(value: float) -> float:
        return round(floor - (floor - 8) * (math.log10(value) - low) / (high - low), 1) if value > 0 else floor

    points = {name: [(x(index), y(value)) for index, value in enumerate(values)] for name, values in series.items()}
    band = points["band"]
    return {
        **points,
        "band": [(_LEFT, floor), (_LEFT, band[0][1]), *band, (_WIDTH, band[-1][1]), (_WIDTH, floor)],
        "is_mended": series["error"] != series["mended_error"],
        "levels": [(y(10.0**power), f"1e{power}") for power in range(low, high + 1)],
        "ticks": [(x(index), index + 1) for index in range(0, len(steps), math.ceil(len(steps) / 25))],
        "size": (_WIDTH, _HEIGHT, _LEFT),
    }


def _grid(table: dict[str, dict[int, float]]) -> dict[str, Any]:
    """Modules are merged into their parents, and steps into ranges, until the map fits. A cell shows its worst."""

    def shortened(name: str, depth: int) -> str:
        return ".".join(name.split(".")[:depth])

    depth = max((d for d in range(1, 12) if len({shortened(name, d) for name in table}) <= _MOST_ROWS), default=1)
    steps = sorted({step for cells in table.values() for step in cells})
    stride = math.ceil(len(steps) / _MOST_COLUMNS)
    columns = {step: steps[index - index % stride] for index, step in enumerate(steps)}
    rows: dict[str, dict[int, tuple[float, str]]] = {}
    for name, cells in table.items():
        row = rows.setdefault(shortened(name, depth), {})
        for step, share in cells.items():
            row[columns[step]] = max(row.get(columns[step], (0, name)), (share, name))
    return {"steps": steps[::stride], "rows": rows}
