"""Keeps the paths of the server's machine out of what clients read."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def public_name(source: str) -> str:
    """The name under which a model is served by default: its hub name, or the base name of its folder or file."""
    if _HUB_NAME.fullmatch(source) and not os.path.exists(source):
        return source
    return os.path.basename(os.path.abspath(source))


class PathFilter:
    """Shortens each local path in a message to its base name. Libraries put paths into their errors.

    A local path is one that begins with a top-level folder of this machine, which a route such as /v1/models does not.
    Where a path has spaces or is relative, it is recognised if it is in quotes or begins with one of the known ones.
    """

    def __init__(self, settings: Iterable[object]) -> None:
        """The known paths are those among these values, also inside lists and dicts, and the home folder."""
        known = set()
        for path in _paths_in([*settings, os.path.expanduser("~")]):
            known |= {path.rstrip("/"), os.path.abspath(path), os.path.realpath(path)}
        starts = [re.escape(path) + r"(?![\w-])" for path in sorted(known, key=len, reverse=True) if "/" in path[1:]]
        starts += [re.escape(f"/{name}/") for name in os.listdir("/")]
        start = "|".join(starts)
        self._pattern = re.compile(rf"""(?<=['"])(?:{start})[^'"]*(?=['"])|(?<![\w.~#-])(?:{start})[^\s'",;:)]*""")

    def __call__(self, message: str) -> str:
        return self._pattern.sub(lambda match: os.path.basename(match[0].rstrip("/")), message)


def _paths_in(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Mapping):
            yield from _paths_in(value.values())
        elif isinstance(value, list | tuple):
            yield from _paths_in(value)
        elif isinstance(value, str | Path) and os.path.exists(value):
            yield str(value)
