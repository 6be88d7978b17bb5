"""Probes that are sent to workers in other processes, and act there. They talk to the test through files."""

import gc
import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from omni_core import Probe
from support.helpers import wait_until

# A prompt that has one of these tokens three times or more makes a probe act.
KILLS = 250
HANGS = 251
RAISES = 252
WAITS = 253
SIGNALS = 254


def _holds_layer(model, index):
    """Whether this stage has the layer. The layers of other stages are stand-ins."""
    return hasattr(model.model.layers[index], "self_attn")


def _has_token(args, token):
    return (args[0] == token).sum() >= 3


class Saboteur(Probe):
    """Kills the worker, stalls it or raises, when a prompt that asks for it enters the last stage."""

    def attach(self, modules):
        if _holds_layer(modules["model"], -1):
            modules["model"].register_forward_pre_hook(self._act)

    def _act(self, module, args):
        if _has_token(args, KILLS):
            os._exit(9)
        if _has_token(args, HANGS):
            time.sleep(600)
        if _has_token(args, RAISES):
            args[0].new_empty(2**48)


class Rendezvous(Probe):
    """Holds a batch of WAITS in the last stage until a batch of SIGNALS has entered the first."""

    def __init__(self, folder):
        self.signal = Path(folder, "signal")
        self.met = Path(folder, "met")

    def attach(self, modules):
        model = modules["model"]
        if _holds_layer(model, 0):
            model.register_forward_pre_hook(self._signal)
        if _holds_layer(model, -1):
            model.register_forward_pre_hook(self._wait)

    def _signal(self, module, args):
        if _has_token(args, SIGNALS):
            self.signal.touch()

    def _wait(self, module, args):
        if _has_token(args, WAITS):
            assert not _has_token(args, SIGNALS), "the two prompts must be in different batches"
            wait_until(self.signal.exists)
            self.met.touch()


class SlowStart(Probe):
    """Keeps a worker from finishing its start for as long as a file exists."""

    def __init__(self, path):
        self.path = path

    def attach(self, modules):
        wait_until(lambda: not self.path.exists())


class Diary(Probe):
    """Writes down each worker's device, threads and size of weights, and the tickets that it is told to forget."""

    def __init__(self, folder):
        self.folder = folder

    def attach(self, modules):
        weights = list(modules["model"].parameters())
        self._note("device", str(weights[0].device))
        self._note("weights", sum(weight.numel() for weight in weights))
        self._note("threads", torch.get_num_threads())

    def finish(self, ticket):
        self._note("freed", ticket)

    def _note(self, topic, value):
        with Path(self.folder, f"{os.getpid()}.{topic}").open("a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self, topic):
        """The notes on a topic, by the id of the process that wrote them."""
        notes = {}
        for path in sorted(Path(self.folder).glob(f"*.{topic}")):
            notes[int(path.stem)] = [json.loads(line) for line in path.read_text().splitlines()]
        return notes

    def pids(self):
        """The process of each worker that has loaded a model so far."""
        return list(self.read("device"))


class WeightCensus(Diary):
    """Also writes down the size of all the parameters that are alive in the worker, in the model or not."""

    def attach(self, modules):
        super().attach(modules)
        gc.collect()
        tensors = [value for value in gc.get_objects() if issubclass(type(value), Tensor)]
        alive = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.is_meta]
        self._note("alive", sum(weight.numel() for weight in alive))
