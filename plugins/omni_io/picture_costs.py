"""Refuses picture files that would cost far more to decode than the size in their header suggests."""

import io
import math
import re
from itertools import islice

from PIL import ExifTags, Image

from omni_core import InvalidRequestError
from omni_core.sdk import report_preparation_cost

_MOST_READS = 250_000  # a PNG of 200 MB in the usual chunks takes 100,000
_READS_PER_REPORT = 1000
_JPEG_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MOST_JPEG_SCANS = 100  # each goes over the whole picture, and a progressive JPEG has about 10
_SPARE_PIXELS = 2**22
_MOST_BMP_RUN_PIXELS = 2**22  # Pillow expands a BMP's runs in Python, a pixel at a time


class LimitedReads(io.BytesIO):
    """A file that cannot be read in countless pieces. Pillow runs Python code for each chunk, marker or run."""

    num_reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.num_reads += 1
        if self.num_reads % _READS_PER_REPORT == 0:
            report_preparation_cost()
        if self.num_reads > _MOST_READS:
            raise _too_costly("is made of too many small pieces")
        return super().read(size)


def check_decoding_cost(header: Image.Image, file: bytes) -> None:
    """Raise `InvalidRequestError` if decoding would go over many more pixels than the picture has."""
    pixels = header.width * header.height
    if header.format in ("JPEG", "MPO") and any(islice(_JPEG_SCAN.finditer(file), _MOST_JPEG_SCANS, None)):
        raise _too_costly(f"has over {_MOST_JPEG_SCANS} scans")
    if header.format == "BMP" and header.info.get("compression") in (1, 2) and pixels > _MOST_BMP_RUN_PIXELS:
        raise _too_costly(f"is a run-length BMP of over {_MOST_BMP_RUN_PIXELS} pixels")
    if header.format == "TIFF" and _tiled_pixels(header) > 2 * pixels + _SPARE_PIXELS:
        raise _too_costly("has tiles that are far larger than itself")


def check_avif_frames(header: Image.Image, file: bytes) -> None:
    """Raise `InvalidRequestError` if an AVIF's frames are far larger than its header says. This decodes them.

    Pillow would decode a frame of any size, and then scale it. FFmpeg can be given a limit.
    """
    import av

    # A file may also hold padded tiles, transparency and a thumbnail.
    num_pixels_left = 4 * header.width * header.height + _SPARE_PIXELS
    options = {"max_pixels": str(num_pixels_left)}
    without_tracks = file.replace(b"moov", b"free")  # FFmpeg trusts the sizes of their tables
    try:
        with av.open(io.BytesIO(without_tracks), "r", "mov", options={"max_pixels": "1"}) as container:
            for stream in container.streams.video:
                stream.codec_context.options = dict(options)
            for frame in container.decode(container.streams.video):
                assert isinstance(frame, av.VideoFrame)
                num_pixels_left -= frame.width * frame.height
                if num_pixels_left < 0:
                    raise OverflowError
    except OverflowError:
        raise _too_costly("has frames that are far larger than itself") from None


def _tiled_pixels(header: Image.Image) -> int:
    """The pixels of all of a TIFF's tiles, which are decoded whole even where they reach past the picture."""
    tags = header.tag_v2  # type: ignore[attr-defined]
    sides = [(ExifTags.Base.ImageWidth, ExifTags.Base.TileWidth), (ExifTags.Base.ImageLength, ExifTags.Base.TileLength)]
    pixels = 1
    for side, tile_side in sides:
        tile = tags.get(tile_side) or 1
        pixels *= math.ceil(tags[side] / tile) * tile
    return pixels


def _too_costly(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"a picture {problem}, and would take too long to decode; save it again as PNG or JPEG")
