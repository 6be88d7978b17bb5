"""The probe that records a run, and can force it along another run's path."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from omni_core import Probe
from omni_parity._trace import Arrays, Trace


class Recorder(Probe):
    """With `guide` set, each value is recorded and then replaced by the guide's, so that no error carries over."""

    name = "parity"

    def __init__(self) -> None:
        self.guide: Trace | None = None
        self._traces: dict[int, Trace] = {}

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        draws = self._traces.setdefault(ticket, Trace()).draws
        draws.append(_to_array(noise))
        return _replace(noise, _at(self.guide.draws, len(draws) - 1)) if self.guide else noise

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._exchange(inputs, self._traces.setdefault(ticket, Trace()).inputs, (self.guide or Trace()).inputs)

    def on_step_output(self, ticket: int, output: Any) -> Any:
        return self._exchange({"output": output}, self._traces[ticket].outputs, (self.guide or Trace()).outputs)[
            "output"
        ]

    def finish(self, ticket: int) -> Trace | None:
        return self._traces.pop(ticket, None)

    def _exchange(self, values: dict[str, Any], steps: list[Arrays], guide: list[Arrays]) -> dict[str, Any]:
        previous, forced = steps[-1] if steps else {}, _at(guide, len(steps)) or {}
        steps.append({})

        def visit(name: str, tensor: torch.Tensor) -> torch.Tensor:
            name, array = f"{len(steps[-1])}:{name}", _to_array(tensor)
            unchanged = name in previous and np.array_equal(previous[name], array)  # prompts are kept once
            steps[-1][name] = previous[name] if unchanged else array
            return _replace(tensor, forced.get(name))

        return {name: tree_map_only(torch.Tensor, partial(visit, name), value) for name, value in values.items()}


def _at(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else None


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()


def _replace(tensor: torch.Tensor, array: np.ndarray | None) -> torch.Tensor:
    if array is None or array.shape != tuple(tensor.shape):
        return tensor
    return torch.tensor(array).to(tensor.device, tensor.dtype)
