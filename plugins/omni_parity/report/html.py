"""Renders a report as one HTML file, which has no scripts and fetches nothing."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from omni_io import render_report
from omni_parity.budget import MEASURES
from omni_parity.report import text
from omni_parity.report.schema import CaseReport, ModuleMap, Report, StepError

# The chart, in SVG units.
_WIDTH = 900
_HEIGHT = 220
_LEFT = 50
_TOP = 8
_FLOOR = _HEIGHT - 24
_MAX_X_TICKS = 25
# The grid of modules by step.
_MAX_ROWS = 48
_MAX_COLUMNS = 60
_MAX_NAME_DEPTH = 11

Point = tuple[float, float]
Tick = tuple[float, str]  # a position on an axis, and its label


def as_html(report: Report) -> str:
    template = Path(__file__).with_name("report.html")
    helpers = {"words": text, "make_chart": _make_chart, "make_grid": _make_grid, "measures": MEASURES}
    return render_report(template, report=report, ranks=_ranks(report), **helpers)


def _ranks(report: Report) -> dict[str, dict[int | None, int]]:
    """For each way to sort the cases, each case's place by its number. The page sorts them with styles alone."""
    orders = {"verdict": report.cases, "number": sorted(report.cases, key=lambda case: case.number or 0)}
    for name in report.summary.measures:
        orders[name] = sorted(report.cases, key=partial(_worst_first, name))
    return {name: {case.number: place for place, case in enumerate(cases)} for name, cases in orders.items()}


def _worst_first(measure: str, case: CaseReport) -> float:
    if measure not in (case.accuracy or {}):
        return -math.inf
    value = (case.accuracy or {})[measure]
    return value if MEASURES[measure].is_better_high else -value


@dataclass(frozen=True)
class _Chart:
    """The error at each step, on a logarithmic scale."""

    errors: list[Point]
    errors_with_host_ops: list[Point]  # empty if they are the same
    tolerance_area: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT


def _make_chart(steps: list[StepError]) -> _Chart:
    errors = [step.error for step in steps]
    errors_with_host_ops = [step.mended_error for step in steps]
    tolerances = [step.band for step in steps]
    positive = [value for value in errors + errors_with_host_ops + tolerances if value > 0]
    lowest_power = math.floor(math.log10(min(positive)) - 0.2)
    highest_power = math.ceil(math.log10(max(positive)) + 0.2)

    def x_of(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT) * (index + 0.5) / len(steps), 1)

    def y_of(value: float) -> float:
        if value <= 0:
            return _FLOOR
        fraction = (math.log10(value) - lowest_power) / (highest_power - lowest_power)
        return round(_FLOOR - (_FLOOR - _TOP) * fraction, 1)

    def points(values: list[float]) -> list[Point]:
        return [(x_of(index), y_of(value)) for index, value in enumerate(values)]

    if errors_with_host_ops == errors:
        errors_with_host_ops = []
    left_edge = [(_LEFT, _FLOOR), (_LEFT, y_of(tolerances[0]))]
    right_edge = [(_WIDTH, y_of(tolerances[-1])), (_WIDTH, _FLOOR)]
    tick_stride = math.ceil(len(steps) / _MAX_X_TICKS)
    return _Chart(
        errors=points(errors),
        errors_with_host_ops=points(errors_with_host_ops),
        tolerance_area=[*left_edge, *points(tolerances), *right_edge],
        x_ticks=[(x_of(index), str(index + 1)) for index in range(0, len(steps), tick_stride)],
        y_ticks=[(y_of(10.0**power), f"1e{power}") for power in range(lowest_power, highest_power + 1)],
    )


class _Cell(NamedTuple):
    """The worst of the modules and steps that were merged into one cell."""

    error_ratio: float
    module: str


@dataclass(frozen=True)
class _Grid:
    steps: list[int]  # the first of each column
    rows: dict[str, dict[int, _Cell]]

    def only(self, over_limit: bool) -> "_Grid":
        """The rows that have a cell over its limit, or the others."""
        rows = {name: row for name, row in self.rows.items() if (max(row.values()).error_ratio > 1) == over_limit}
        return _Grid(self.steps, rows)


def _make_grid(module_map: ModuleMap) -> _Grid:
    """Merge modules into their parents, and steps into ranges, until the map fits on the page."""
    depth = 1
    for deeper in range(2, _MAX_NAME_DEPTH + 1):
        if len({_parent_at(module, deeper) for module in module_map}) <= _MAX_ROWS:
            depth = deeper
    steps = sorted({step for ratios in module_map.values() for step in ratios})
    stride = math.ceil(len(steps) / _MAX_COLUMNS)
    column_of = {step: steps[index - index % stride] for index, step in enumerate(steps)}

    rows: dict[str, dict[int, _Cell]] = {}
    for module, ratios in module_map.items():
        row = rows.setdefault(_parent_at(module, depth), {})
        for step, ratio in ratios.items():
            cell = _Cell(ratio, module)
            column = column_of[step]
            row[column] = max(row.get(column, cell), cell)
    return _Grid(steps[::stride], rows)


def _parent_at(module: str, depth: int) -> str:
    return ".".join(module.split(".")[:depth])
