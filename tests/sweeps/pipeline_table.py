"""Sweeps every pipeline class that has a tiny builder, and writes docs/supported-pipelines.md.

Run it as `PYTHONPATH=tests python -m sweeps.pipeline_table`. With names of classes, it renews only their rows.
"""

import re
import sys
import tempfile
import textwrap
from pathlib import Path

import diffusers

from sweeps.pipeline_check import check_class
from sweeps.pipeline_classes import buildable_names, installed_names

TABLE = Path(__file__).parents[2] / "docs/supported-pipelines.md"
MATCHES, REFUSED, FAULTY = "matches", "refused", "faulty"
UNUSABLE = "each request refused"

_PAGE = """\
# Supported pipelines

diffusers {version} has {installed} pipeline classes, and {tried} of them were tried. Of those, {matching} match stock
diffusers, {refused} are refused at load, and {unusable} load and refuse each request, on which stock fails too.
`PYTHONPATH=tests python -m sweeps.pipeline_table` writes this page, and `make test-all` fails if it is out of date.

Each class is built with tiny random weights and real text encoders, saved, and loaded by path. It then gets all of
the inputs below that apply to it at once, so that they share batches. Each output must be within one grey level of
stock's, in float32 on the CPU. An input may be refused before queueing only if stock fails on it, ignores it, or
makes another size or length than was asked for.

| Kind | Inputs |
|---|---|
| Sizes | Square, wide, off the pipeline's grid, odd, and its own default where that is small. |
| Pictures | Of the output's size, of another size, and missing. |
| Frames | A usual count, one frame, one frame more, twice as long, and its own default where that is small. |
| Schedules | A step count, explicit `timesteps`, and explicit `sigmas`. |
| Prompts | Two prompts, two seeds, a negative prompt, an empty negative prompt, and a guidance scale of 1. |

The grid of a tiny model is finer than that of a trained one, so the sizes that yours refuses may differ.
A pipeline that makes sound gets one prompt, and must be within 1e-4.

| Class | Outcome | Inputs that match | Refused, or why |
|---|---|---|---|
{rows}

## Not tried

These classes have no tiny builder. They go through the same checks at load as any other.

{not_tried}
"""


def row_for(name, verdict):
    if verdict.refused_at_load:
        reason = verdict.refused_at_load.replace(name, "It")
        return f"| `{name}` | {REFUSED} | | {reason} |"
    if not verdict.matched and not verdict.faults:
        return f"| `{name}` | {UNUSABLE} | | |"
    outcome = FAULTY if verdict.faults else MATCHES
    return f"| `{name}` | {outcome} | {len(verdict.matched)} | {', '.join(verdict.refused)} |"


def rows_in(page):
    """The table's rows, by the name of their class."""
    return {match[1]: match[0] for match in re.finditer(r"^\| `(\w+)` \|.*", page, re.MULTILINE)}


def count(rows, outcome):
    return sum(f"| {outcome} |" in row for row in rows.values())


def render(rows):
    not_tried = ", ".join(f"`{name}`" for name in installed_names() if name not in rows)
    return _PAGE.format(
        version=diffusers.__version__,
        installed=len(installed_names()),
        tried=len(rows),
        matching=count(rows, MATCHES),
        refused=count(rows, REFUSED),
        unusable=count(rows, UNUSABLE),
        rows="\n".join(rows[name] for name in sorted(rows)),
        not_tried=textwrap.fill(not_tried + ".", width=120),
    )


def main(names):
    rows = rows_in(TABLE.read_text()) if names else {}
    for name in names or buildable_names():
        with tempfile.TemporaryDirectory() as folder:
            verdict = check_class(name, Path(folder))
        rows[name] = row_for(name, verdict)
        print(rows[name], flush=True)
        for case, fault in verdict.faults.items():
            print(f"    {case}: {fault}", flush=True)
    TABLE.write_text(render(rows))
    if count(rows, FAULTY):
        sys.exit(f"{count(rows, FAULTY)} classes are faulty")


if __name__ == "__main__":
    main(sys.argv[1:])
