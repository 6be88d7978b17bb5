"""Checks an MP4 or M4A file before FFmpeg opens it, as that builds an index of as many packets as the file claims."""

import re
from collections.abc import Iterator

# The counts of the boxes that can claim many packets in a few bytes. "cmov" is a compressed header, which hides them.
_PACKET_COUNT = re.compile(rb"(?:stsz.{8}|trun.{4})(.{4})|cmov.{4}dcom", re.DOTALL)
_MOST_INDEXED = 2**28  # FFmpeg refuses more, so such a count is a chance match in a cover picture
_MOST_BOXES = 100_000


def overstates_packets(file: bytes) -> bool:
    """Whether the file, if it is an MP4, claims more packets than it has bytes."""
    total = 0
    for start, end in _outside_media_data(file):
        for match in _PACKET_COUNT.finditer(file, start, end):
            if match[1] is None:
                return True
            count = int.from_bytes(match[1])
            total += count if count < _MOST_INDEXED else 0
    return total > len(file)


def _outside_media_data(file: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of the file that is not in an "mdat" box, where any bytes may occur."""
    part_start = box_start = 0
    for _ in range(_MOST_BOXES):
        size = int.from_bytes(file[box_start : box_start + 4])
        if size == 1:
            size = int.from_bytes(file[box_start + 8 : box_start + 16])
        if size < 8:
            break
        if file[box_start + 4 : box_start + 8] == b"mdat":
            yield part_start, box_start
            part_start = min(box_start + size, len(file))
        box_start += size
    yield part_start, len(file)
