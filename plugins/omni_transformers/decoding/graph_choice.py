"""Decides whether a model's decoding steps run as graphs, and captures those that are due at start-up."""

import logging

from torch import nn

from omni_core import RunnerSpec
from omni_core.sdk import Probes, compiled_modules, wants_graphs, why_no_graphs
from omni_transformers.attention.backends import Backends
from omni_transformers.decoding.graphs import DECODING_GRAPHS, StepGraphs
from omni_transformers.decoding.step_buffers import StepModel
from omni_transformers.sampling.batch_sampler import BatchSampler

_log = logging.getLogger("omni_transformers")


def wants_step_graphs(model: nn.Module, spec: RunnerSpec, obstacle: str | None = None) -> bool:
    """Whether to try graphs. If `device_graphs` asks for them and something rules them out, raise `SetupError`."""
    return wants_graphs(DECODING_GRAPHS, spec, obstacle or _own_obstacle(model, spec), suits_host=True)


def may_have_step_graphs(model: nn.Module, spec: RunnerSpec) -> bool:
    """Whether nothing rules graphs out before they are tried."""
    return not (why_no_graphs(spec) or _own_obstacle(model, spec))


def start_step_graphs(
    model: StepModel, max_rows: int, backends: Backends, spec: RunnerSpec, sampler: BatchSampler | None = None
) -> StepGraphs:
    """Make the graphs of a model, for steps of up to `max_rows` tokens."""
    if spec.settings.deterministic:  # each sequence has a pass of its own
        max_rows = 1
    graphs = StepGraphs(model, max_rows, backends, spec, sampler)
    if Probes(spec.probes).need_every_pass():
        _log.info("while a probe needs every pass, no graph runs and no cached prompt is reused")
    else:
        graphs.capture_at_start()
    return graphs


def _own_obstacle(model: nn.Module, spec: RunnerSpec) -> str | None:
    if spec.platform.is_host:
        return "part of the model is compiled" if compiled_modules(model) else None
    if not (spec.settings.tuned or spec.is_bit_exact):
        return "a graph needs the platform's attention kernel, and tuned is off"
    return None
