"""The names in must_match.toml."""

import tomllib
from pathlib import Path

_LISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
# The path that each type must take, by its name.
LANGUAGE_MODELS = {name: path for path, names in _LISTS["language_models"].items() for name in names.split()}
ENCODERS = {name: path for path, names in _LISTS["encoders"].items() for name in names.split()}
PIPELINES = set(_LISTS["pipelines"]["matching"].split())
