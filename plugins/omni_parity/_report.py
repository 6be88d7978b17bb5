"""A report for people: text, and a picture."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_PANEL_PIXELS, _MARGIN, _CAPTION = 256, 8, 22
_MOST_ROWS = 20


def as_text(report: dict[str, Any]) -> str:
    picture = "equal" if report["psnr"] is None else f"PSNR {report['psnr']:.1f} dB, SSIM {report['ssim']:.4f}"
    beyond, bound = report["first_beyond_rounding"], f"rounding ({report['rounding_bound']:.1e})"
    lines = [
        f"{report['verdict']}: {report['candidate']} against {report['reference']}, seed {report['seed']}",
        *(f"cause: {cause['kind']}: {cause['evidence']}" for cause in report["causes"]),
        f"noise: {'the same' if report['same_noise'] else 'not the same'}",
        f"picture: {picture}",
        f"given the same noise and inputs: {f'{beyond} is the first beyond' if beyond else 'all is within'} {bound}",
        "",
        "step  error    own error",
    ]
    steps = report["steps"]
    shown = np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _MOST_ROWS)).round().astype(int))
    lines += ["{step:>4}  {error:.1e}  {own_error:.1e}".format(**steps[index]) for index in shown]
    if len(shown) < len(steps):
        lines.append(f"({len(shown)} of {len(steps)} steps; --json has them all)")
    lines += ["", *(f"warning: {warning}" for warning in report["warnings"]), f"not checked: {report['not_checked']}"]
    return "\n".join(lines)


def side_by_side(reference: np.ndarray, candidate: np.ndarray, names: tuple[str, str]) -> Image.Image:
    difference = np.abs(reference.astype(int) - candidate)
    largest = int(difference.max())
    panels = [
        (names[0], reference),
        (names[1], candidate),
        (f"difference (white = {largest} of 255)" if largest else "no difference", difference * 255 // max(largest, 1)),
    ]
    zoom = -(-_PANEL_PIXELS // reference.shape[1])
    height, width = (side * zoom for side in reference.shape[:2])
    sheet = Image.new("RGB", (3 * width + 4 * _MARGIN, height + _CAPTION + 2 * _MARGIN), "white")
    for place, (caption, pixels) in enumerate(panels):
        left = _MARGIN + place * (width + _MARGIN)
        panel = Image.fromarray(pixels.astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(panel, (left, _MARGIN + _CAPTION))
        ImageDraw.Draw(sheet).text((left, _MARGIN), caption, fill="black", font_size=14)
    return sheet
