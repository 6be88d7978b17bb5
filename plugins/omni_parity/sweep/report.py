"""Puts a sweep into a table for the terminal, and into one HTML file, which has no scripts and fetches nothing."""

import math
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from omni_io import render_report
from omni_parity.budget import MEASURES, measures_of
from omni_parity.sweep.schema import Row, Sweep

# The plot's area, in SVG units.
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 880, 14, 250
_ERROR_TITLES = {"kl": "KL", "cosine": "1 - cosine", "psnr": "Root mean square error", "error": "Relative error"}
_SMALLEST_ERROR = 1e-6  # the axis begins here, and smaller errors are drawn on its edge


def as_table(sweep: Sweep) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in headings(sweep):
        table.add_column(title, overflow="fold")
    for row in sweep.rows:
        table.add_row(*(Text(cell) for cell in cells(sweep, row)))
    return table


def headings(sweep: Sweep) -> list[str]:
    titles = [f"{MEASURES[name].title} (worst)" for name in measures_of(sweep.kind)]
    return ["Target", "Speed", "Peak memory", *titles, *(["Budget"] if sweep.budget else [])]


def cells(sweep: Sweep, row: Row) -> list[str]:
    """A row's figures in words. Each measure has its mean, its standard deviation and its worst case."""
    texts = [short_name(row), "fails" if row.failure else "", ""]
    if row.speedup and row.memory_bytes:
        middle = row.speedup * sorted(row.seconds)[len(row.seconds) // 2]
        texts[1] = f"{row.speedup:.2f}x ({middle / max(row.seconds):.2f} to {middle / min(row.seconds):.2f})"
        texts[2] = f"{row.memory_bytes / 2**20:,.0f} MiB"
    for name in measures_of(sweep.kind):
        spread = row.accuracy.get(name)
        digits = 5 if name == "cosine" else 3
        texts.append(f"{spread.mean:.{digits}g} ± {spread.deviation:.1g} ({spread.worst:.{digits}g})" if spread else "")
    if sweep.budget:
        is_judged = row.role == "candidate" and not row.failure
        texts.append(("over" if row.over_budget else "fits") if is_judged else "")
    return texts


def short_name(row: Row) -> str:
    """The row's name, with a long list of exempt modules cut to its length."""

    def shorten(match: re.Match[str]) -> str:
        count = len(match[1].split(","))
        return match[0] if count == 1 else f"quantization_exempt=({count} modules)"

    return re.sub(r"quantization_exempt=([^=]*)$", shorten, row.name)


def conclusions(sweep: Sweep) -> list[str]:
    """The sentences that follow the table."""
    lines = []
    for row in sweep.rows:
        if row.failure:
            lines.append(f"{short_name(row)} could not run: {row.failure}")
        elif row.exempt_patterns and "exempt" not in row.flags and (row.over_budget or not sweep.budget):
            patterns = shlex.quote(",".join(row.exempt_patterns))
            lines.append(f"{row.name} harms these layers most: --quantization-exempt {patterns}")
    lines += sweep.notes
    chosen = next((row for row in sweep.rows if row.name == sweep.choice), None)
    if chosen and chosen.role == "reference":
        lines.append("no candidate that fits the budget is faster than the reference")
    elif chosen:
        confirmed = f", also on {sweep.num_held_out} inputs that were held back" if sweep.num_held_out else ""
        lines.append(f"the fastest that fits the budget{confirmed}, is {short_name(chosen)}; use: {chosen.flags}")
    return lines


class _Plot(NamedTuple):
    """Speed against error. The error's axis is logarithmic."""

    points: list[tuple[float, float, int, Row]]  # with each row's number
    baselines: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_title: str


def _make_plot(sweep: Sweep) -> _Plot:
    measure = measures_of(sweep.kind)[0]
    top_speed = math.ceil(max(row.speedup or 0 for row in sweep.rows) * 2.2) / 2
    lowest = round(math.log10(_SMALLEST_ERROR))

    def x_of(error: float) -> float:
        exponent = math.log10(min(max(error, _SMALLEST_ERROR), 10))
        return _LEFT + (_RIGHT - _LEFT) * (exponent - lowest) / (1 - lowest)

    def y_of(speedup: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * speedup / top_speed

    points = []
    baselines = []
    for number, row in enumerate(sweep.rows, start=1):
        error = _as_error(measure, row.accuracy[measure].mean) if row.accuracy else 0
        if row.speedup:
            points.append((x_of(error), y_of(row.speedup), number, row))
        elif row.accuracy:
            baselines.append((x_of(error), row.name))
    x_ticks = [(x_of(10.0**exponent), f"{10.0**exponent:g}") for exponent in range(lowest, 1)]
    y_ticks = [(y_of(top_speed * part / 4), f"{top_speed * part / 4:.2g}x") for part in range(5)]
    return _Plot(points, baselines, x_ticks, y_ticks, _ERROR_TITLES[measure])


def _as_error(measure: str, value: float) -> float:
    if measure == "psnr":
        return 10 ** (-value / 20)
    return 1 - value if MEASURES[measure].is_better_high else value


def as_html(sweep: Sweep) -> str:
    template = Path(__file__).with_name("sweep.html")
    shown = [row for row in sweep.rows if any(sample.text or sample.picture for sample in row.samples)]
    words = {"headings": headings, "cells": cells, "conclusions": conclusions, "short_name": short_name}
    return render_report(template, sweep=sweep, plot=_make_plot(sweep), shown=shown, **words)
