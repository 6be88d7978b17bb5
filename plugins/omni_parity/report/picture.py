"""Draws the reference's picture, the candidate's and their difference side by side."""

import base64
import io
import math

from PIL import Image, ImageDraw

from omni_parity.report.schema import Report
from omni_parity.report.text import picture_captions

# In pixels.
_MIN_PANEL_WIDTH = 256
_MARGIN = 8
_CAPTION_HEIGHT = 22


def side_by_side(report: Report) -> Image.Image | None:
    """One sheet with the pictures of the worst case, or None if it has none."""
    case = report.cases[0]
    if not case.output.pictures:
        return None
    panels = [Image.open(io.BytesIO(base64.b64decode(png))) for png in case.output.pictures]
    zoom = math.ceil(_MIN_PANEL_WIDTH / panels[0].width)
    width = panels[0].width * zoom
    height = panels[0].height * zoom

    sheet_size = (len(panels) * (width + _MARGIN) + _MARGIN, height + _CAPTION_HEIGHT + 2 * _MARGIN)
    sheet = Image.new("RGB", sheet_size, "white")
    for index, (caption, panel) in enumerate(zip(picture_captions(report, case), panels, strict=True)):
        left = _MARGIN + index * (width + _MARGIN)
        sheet.paste(panel.resize((width, height), Image.Resampling.NEAREST), (left, _MARGIN + _CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left, _MARGIN), caption, fill="black", font_size=14)
    return sheet
