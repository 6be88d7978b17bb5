"""Reads the sizes in the out-of-memory messages of torch-style allocators, such as CUDA's and Ascend's."""

import re

_SIZE = r"(\d+\.?\d*)\s*(bytes|[KMGTPE]i?B)"
# Each pattern has two groups: a number, and its unit if it has one.
_PATTERNS = {
    "requested_bytes": [rf"(?:to allocate|Requested(?: size)?\s*:)\s+{_SIZE}", r"to allocate size: (\d+)()"],
    "free_bytes": [rf"{_SIZE} (?:is )?free", rf"Free \(.*?\)\s*: {_SIZE}"],
    "total_bytes": [rf"(?:total capaci?ty of|Device limit\s*:) {_SIZE}", rf"{_SIZE} total capacity"],
}
_UNIT_INITIALS = "bKMGTPE"  # in rising powers of 1024


def read_sizes(text: str) -> dict[str, int]:
    """Those of `requested_bytes`, `free_bytes` and `total_bytes` that a message gives."""
    sizes = {}
    for name, patterns in _PATTERNS.items():
        for pattern in patterns:
            match = re.search(pattern, text)
            if match:
                number, unit = match.groups()
                power = _UNIT_INITIALS.index((unit or "bytes")[0])
                sizes[name] = round(float(number) * 1024**power)
                break
    return sizes
