"""Recordings and reports are handed on, so they tell no more of this machine's folders than they must."""

import json
import re
from pathlib import Path
from typing import Any

_FOLDERS = re.compile(r'(?<![^=,"\s])/[^=,"]*/(?=[^=,"/])')  # of an absolute path, alone or in a list or a table


def without_folders(value: Any) -> Any:
    """A text or another JSON value, in which each absolute path is cut to its last part."""
    if isinstance(value, str) and value.startswith(("/", "~/")):
        return Path(value).name
    if isinstance(value, str):
        return _FOLDERS.sub("", value)
    return json.loads(_FOLDERS.sub("", json.dumps(value)))


def recorded_location(model: str) -> str:
    """Where a check finds the model: its hub name, or its whole path with `~` for the home folder."""
    if not Path(model).exists():
        return model
    path = Path(model).resolve()
    if path.is_relative_to(Path.home()):
        return str("~" / path.relative_to(Path.home()))
    return str(path)
