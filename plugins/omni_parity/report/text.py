"""A report for the terminal: one screen, conclusion first."""

import base64
import io
from typing import Any

from PIL import Image, ImageDraw

_MEANINGS = {
    "identical": "every step is equal to the bit",
    "rounding": "they differ by no more than harmless rounding",
    "differs": "they differ by more than rounding",
    "inconclusive": "no cause was found, and rounding does not explain it",
}
_MOST_LINES = 4  # of causes, cases and setup, each
_PANEL_PIXELS, _MARGIN, _CAPTION = 256, 8, 22


def headline(report: dict[str, Any]) -> str:
    return f"{report['candidate']} against {report['reference']}: {_MEANINGS[report['verdict']]}"


def place(cause: dict[str, Any]) -> str:
    parts = [cause["op"], cause["module"] and f"in {cause['module']}", cause["step"] and f"from step {cause['step']}"]
    repeats = f" ({cause['calls']} calls in {len(cause['modules'])} modules)" if cause.get("calls", 0) > 1 else ""
    return " ".join(filter(None, parts)) + repeats


def follow_ups(cause: dict[str, Any]) -> list[str]:
    lines = []
    if "gap_closed" in cause:
        action = f"{cause['op']} on the host" if cause["op"] else "the recorded noise"
        change = f"{cause['gap_before']:.1e} to {cause['gap_after']:.1e}"
        lines.append(f"proof: {action} closes {cause['gap_closed']:.1%} of the gap, from {change}")
        lines += [f"until it is fixed: --host-ops {cause['op']}"] if cause["op"] else []
    if "reproducer" in cause:
        outcome = "fails in a fresh process" if cause["reproduces"] else "does not fail with torch alone"
        lines.append(f"reproducer: {cause['reproducer']} ({outcome})")
    return lines


def outcome(case: dict[str, Any]) -> str:
    output = case["output"]
    if "ssim" in output:
        return f"PSNR {output['psnr']:.1f} dB, SSIM {output['ssim']:.4f}" if output["psnr"] else "equal pictures"
    if "cosine" in output:
        return f"cosine {output['cosine']:.6f}, largest difference {output['largest_difference']:.1e}"
    if "texts" not in output:
        return "no output to compare"
    moved = max((position["moved"] for position in output.get("positions", ())), default=0)
    tie = {True: ", a near-tie", False: ", not a near-tie", None: ""}[output.get("near_tie")]
    parted = f"the replies part at token {output['first_other_token']}{tie}" if "first_other_token" in output else None
    replies = "equal replies" if output["texts"][0] == output["texts"][1] else parted or "other replies"
    return f"{replies}; at most {moved:.2%} of a token's probability moves"


def label(case: dict[str, Any]) -> str:
    request = case["request"]
    text = request.get("prompt") or request.get("input") or request.get("messages", [{}])[-1].get("content")
    return ", ".join(filter(None, [None if case["seed"] is None else f"seed {case['seed']}", text and f"{text!r:.40}"]))


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"  and {more} more, in --json and --html"] * (more > 0)


def as_text(report: dict[str, Any]) -> str:
    worst, causes = report["cases"][0], []
    for number, cause in enumerate(report["causes"], 1):
        title = f"{number}. {cause['kind']}: {place(cause)}".rstrip(": ")
        causes.append("\n   ".join([title, cause["evidence"], *follow_ups(cause)]))
    lines = [
        f"{report['verdict']}: {headline(report)}",
        *_few(causes),
        *(f"note: {note}" for note in worst["notes"]),
        "",
    ]
    if report["kind"] != "script":
        lines += _few([f"{case['verdict']:<12} {label(case)}: {outcome(case)}" for case in report["cases"]])
    lines += _few(
        [f"setup: {row['name']}: {row['reference']!s:.40} -> {row['candidate']!s:.40}" for row in worst["setup"]]
    )
    if checked := worst.get("checked"):
        lines.append(f"checked: {checked['ops']} op calls and {checked['module_outputs']} module outputs")
    lines.append(f"not checked: {'; '.join(report['not_checked'])}")
    return "\n".join(lines)


def captions(report: dict[str, Any], case: dict[str, Any]) -> list[str]:
    largest = case["output"]["largest_difference"]
    return [
        report["reference"],
        report["candidate"],
        f"difference (white = {largest} of 255)" if largest else "no difference",
    ]


def side_by_side(report: dict[str, Any]) -> Image.Image:
    case = report["cases"][0]
    panels = [Image.open(io.BytesIO(base64.b64decode(png))) for png in case["output"]["pictures"]]
    zoom = -(-_PANEL_PIXELS // panels[0].width)
    width, height = (side * zoom for side in panels[0].size)
    sheet = Image.new("RGB", (3 * width + 4 * _MARGIN, height + _CAPTION + 2 * _MARGIN), "white")
    for index, (caption, panel) in enumerate(zip(captions(report, case), panels, strict=True)):
        left = _MARGIN + index * (width + _MARGIN)
        sheet.paste(panel.resize((width, height), Image.Resampling.NEAREST), (left, _MARGIN + _CAPTION))
        ImageDraw.Draw(sheet).text((left, _MARGIN), caption, fill="black", font_size=14)
    return sheet
