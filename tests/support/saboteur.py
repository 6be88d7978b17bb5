"""Probes that are sent to workers in other processes, and act there."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from omni_core import Probe

KILLS, HANGS, RAISES = 250, 251, 252  # tokens


class Saboteur(Probe):
    """Kills or stalls the worker, or raises, when one of those tokens enters a stage's model."""

    def __init__(self, stage=0):
        self.stage = stage

    def attach(self, modules):
        layers = modules["model"].model.layers
        if hasattr(layers[0 if self.stage == 0 else -1], "self_attn"):
            modules["model"].register_forward_pre_hook(self._act)

    def _act(self, module, args):
        tokens = args[0].flatten().tolist()
        if tokens.count(KILLS) >= 3:
            os._exit(9)
        if tokens.count(HANGS) >= 3:
            time.sleep(600)
        if tokens.count(RAISES) >= 3:
            args[0].new_empty(2**48)


class Diary(Probe):
    """Writes down each worker's weights, the times of its passes, and the tickets that it is told to forget."""

    def __init__(self, folder):
        self.folder = folder

    def attach(self, modules):
        model = modules["model"]
        self._note("weights", [sum(weight.numel() for weight in model.parameters()), str(model.device)])
        model.register_forward_pre_hook(lambda *_: self._note("start", time.time()))
        model.register_forward_hook(lambda *_: self._note("end", time.time()))

    def finish(self, ticket):
        self._note("freed", ticket)

    def _note(self, kind, value):
        with Path(self.folder, f"{os.getpid()}.{kind}").open("a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self, kind):
        """By process."""
        paths = sorted(Path(self.folder).glob(f"*.{kind}"))
        return {int(path.stem): [json.loads(line) for line in path.read_text().splitlines()] for path in paths}


@contextmanager
def importable_in_workers():
    """Ray's workers do not get the test run's import path."""
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), before]))
    yield
    os.environ.pop("PYTHONPATH") if before is None else os.environ.update(PYTHONPATH=before)
