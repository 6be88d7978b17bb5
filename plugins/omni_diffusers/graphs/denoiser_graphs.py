"""Keeps a device graph for each kind of denoiser call that comes again, within limits on their number and memory.

A graph costs a few passes to capture, so a call gets one when it is seen for the second time.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from torch import nn

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import is_watched, record_fast_path, trial_failure, wants_graphs
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.batching.tokens import estimated_flops
from omni_diffusers.graphs.call_key import CallKeys
from omni_diffusers.graphs.captured_call import CapturedCall

DENOISER_GRAPHS = "denoiser graphs"
MAX_GRAPHS = 16
MEMORY_SHARE = 0.1  # of the device, for all the graphs together
# A larger call keeps an H100 busy for a quarter of a second, which is far longer than the host takes to launch it.
_MAX_FLOPS = 1.5e14
_MAX_SEEN_KEYS = 256
_STALE_CALLS = 200  # a graph that so many calls have not used gives way to a new one


@dataclass
class _Graph:
    captured: CapturedCall
    num_bytes: int
    last_call: int  # the number of the last call that used it


class DenoiserGraphs:
    """The graphs of a pipeline's denoisers. They share one pool of memory, which is freed only with the last."""

    def __init__(self, spec: RunnerSpec, obstacle: str | None) -> None:
        self._spec = spec
        self._keys: dict[nn.Module, CallKeys] = {}  # by denoiser
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: dict[Hashable, bool] = {}  # the keys that have no graph, and whether each may yet get one
        self._num_calls = 0
        self._is_allowed = False
        self._is_wanted = wants_graphs(DENOISER_GRAPHS, spec, obstacle)

    @property
    def holds_memory(self) -> bool:
        return bool(self._graphs)

    def allow(self) -> None:
        self._is_allowed = self._is_wanted

    def forbid(self, reason: str) -> None:
        """Free all the graphs, and capture none until `allow`. Call this before any weight moves."""
        self._is_allowed = False
        self.drop()
        if self._is_wanted:
            record_fast_path(DENOISER_GRAPHS, reason, logging.INFO)

    def drop(self) -> None:
        """Free all the graphs."""
        if self._graphs:
            self._spec.platform.synchronize(self._spec.device_index)  # a launch may still be queued
            self._graphs.clear()
            self._spec.platform.empty_cache()

    def forward(self, call: DenoiserCall, adapters: Hashable, run_plain: Callable[[], object]) -> object:
        """Make a call whose arguments are plain, by its graph if it has one.

        Otherwise return what `run_plain` does: the denoiser's own output, or None if it draws random numbers.
        """
        if not self._is_allowed or is_watched(self._spec):
            return run_plain()
        if call.module not in self._keys:
            self._keys[call.module] = CallKeys(call.module)
        keys = self._keys[call.module]
        key = keys.key_of(call, adapters)
        self._num_calls += 1
        if graph := self._graphs.get(key):
            graph.last_call = self._num_calls
            return graph.captured.forward(call)
        if not self._is_due(key, call):
            return run_plain()

        state = keys.state()
        output = run_plain()
        if keys.state() != state:  # it may settle, as a cache does
            record_fast_path(DENOISER_GRAPHS, "the denoiser keeps values from one call for the next", logging.INFO)
        elif output is not None:
            failure = self._try_capture(key, call, output)
            self._seen[key] = failure is None
            record_fast_path(DENOISER_GRAPHS, failure, logging.INFO)
        return output

    def _is_due(self, key: Hashable, call: DenoiserCall) -> bool:
        """Take note of a call that has no graph, and return whether it should get one now."""
        if key in self._seen:
            return self._seen[key] and self._make_room()
        if len(self._seen) >= _MAX_SEEN_KEYS:
            del self._seen[next(iter(self._seen))]
        self._seen[key] = self._spec.settings.device_graphs or estimated_flops(call) <= _MAX_FLOPS
        return False

    def _make_room(self) -> bool:
        """Return whether there is room for another graph. If some that take it are stale, all are dropped."""
        if len(self._graphs) < MAX_GRAPHS and self._bytes_left() > self._bytes_needed():
            return True
        if any(graph.last_call < self._num_calls - _STALE_CALLS for graph in self._graphs.values()):
            self.drop()
        return not self._graphs

    def _bytes_left(self) -> float:
        total = self._spec.platform.memory(self._spec.device_index).total
        return MEMORY_SHARE * total - sum(graph.num_bytes for graph in self._graphs.values())

    def _bytes_needed(self) -> int:
        """A guess at the next graph's memory, from those that there are."""
        return max((graph.num_bytes for graph in self._graphs.values()), default=0)

    def _try_capture(self, key: Hashable, call: DenoiserCall, output: object) -> str | None:
        try:
            failure = trial_failure(partial(self._capture, key, call, output))
        except Exception as error:
            if not isinstance(self._spec.platform.translate_error(error), DeviceOutOfMemoryError):
                raise
            failure = "the device has no room for a graph of this size"
        else:
            if self._bytes_left() >= 0:
                return failure
            failure = f"the graphs would take over {MEMORY_SHARE:.0%} of the device's memory"
        self.drop()
        return failure

    def _capture(self, key: Hashable, call: DenoiserCall, output: object) -> None:
        free_before = self._free_bytes()
        captured = CapturedCall(call, output, self._spec)
        self._graphs[key] = _Graph(captured, max(free_before - self._free_bytes(), 0), self._num_calls)

    def _free_bytes(self) -> int:
        self._spec.platform.empty_cache()
        return self._spec.platform.memory(self._spec.device_index).free
