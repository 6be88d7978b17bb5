"""Keeps the imports of earlier releases working. Each module here stands for one that has moved to a folder."""

import pkgutil
from collections.abc import Callable
from typing import Any

# For each module that is still in its place: the names that have left it, and the modules that hold them now.
_NEW_HOMES = {
    "omni_core.errors": dict.fromkeys(["describe", "list_problems", "not_finite"], "sdk.error_text"),
    "omni_core.executor": {"InlineExecutor": "executors.inline"},
    "omni_core.platform": {"switched": "sdk.overrides"},
    "omni_core.probe": dict.fromkeys(["Probes", "as_one_op"], "sdk.probes"),
    "omni_core.request": {
        "ChatRequest": "kinds.chat",
        "EmbedRequest": "kinds.embedding",
        **dict.fromkeys(["ImageRequest", "VideoRequest", "Lora", "Prompt"], "kinds.visual"),
    },
    "omni_core.scheduler": {"Scheduler": "schedulers.fcfs"},
    "omni_core.settings": {"load_settings": "startup.settings_sources"},
}


def moved_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module, which finds the names that have left it."""

    def find(name: str) -> Any:
        if name not in _NEW_HOMES[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"omni_core.{_NEW_HOMES[module][name]}:{name}")

    return find
