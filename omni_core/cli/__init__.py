"""The `omni` command."""

from omni_core.cli.app import main

__all__ = ["main"]
