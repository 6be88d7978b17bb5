"""The folder in which compiled code is kept between starts."""

import logging
import os
import stat
from functools import cache
from pathlib import Path


def code_cache_folder() -> Path | None:
    """Make the user's cache folder if need be, and return it. If others can write to it, warn and return None."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omni-core").resolve()
    return folder if _make_private(folder) else None


@cache
def _make_private(folder: Path) -> bool:
    for each in (folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    for each in (folder, *folder.parents):
        if others_can_change(each, is_above_cache=each != folder):
            logging.getLogger("omni_core").warning("compiled code is not kept, since other users can write to %s", each)
            return False
    return True


def others_can_change(path: Path, is_above_cache: bool = False) -> bool:
    """Whether other users can replace a file. In a sticky folder such as /tmp, they can only add files."""
    status = path.lstat()
    is_writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_sticky = status.st_mode & stat.S_ISVTX
    return status.st_uid not in (0, os.geteuid()) or bool(is_writable and not (is_above_cache and is_sticky))
