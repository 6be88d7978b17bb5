"""`omni platforms`."""

import json
from typing import Annotated

import typer

from omni_core.startup.registry import Registry


def platforms(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    registry = Registry()
    statuses = {name: platform.status() for name, platform in registry.platforms.items()}
    # Asking for everything else that plugins supply finds their problems too.
    for what in ("runner", "kind", "scheduler", "executor", "command"):
        registry.named(what)
    registry.sections()
    problems = list(registry.problems.values())

    if as_json:
        rows = [
            {"name": name, "usable": not reason, "devices": devices, "reason": reason}
            for name, (devices, reason) in statuses.items()
        ]
        print(json.dumps({"platforms": rows, "problems": problems}, indent=2))
        return
    for name, (devices, reason) in statuses.items():
        if reason:
            print(f"{name:<6} not usable: {reason}")
        else:
            print(f"{name:<6} usable: {', '.join(devices)}")
    for problem in problems:
        print(problem)
