"""Decides whether a model's decoding steps run as graphs, and captures those that are due at start-up."""

import logging

from torch import nn

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import Probes, compiled_modules, record_fast_path
from omni_transformers.attention.backends import Backends
from omni_transformers.decoding.graphs import DECODING_GRAPHS, StepGraphs
from omni_transformers.decoding.step_buffers import StepModel
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.settings import TextSettings
from omni_transformers.trials import exact_kernels_of

_log = logging.getLogger("omni_transformers")


def wants_graphs(model: nn.Module, spec: RunnerSpec, obstacle: str | None = None) -> bool:
    """Whether to try graphs. If `device_graphs` asks for them and something rules them out, raise `SetupError`."""
    is_asked = spec.settings.section(TextSettings).device_graphs
    obstacle = obstacle or why_no_graphs(model, spec)
    if obstacle and is_asked:
        raise SetupError(f"device_graphs cannot be used, as {obstacle}")
    if obstacle:
        record_fast_path(DECODING_GRAPHS, obstacle, logging.INFO)
    return obstacle is None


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


def why_no_graphs(model: nn.Module, spec: RunnerSpec) -> str | None:
    """Return what rules graphs out before they are tried, if anything does."""
    settings = spec.settings.section(TextSettings)
    platform = spec.platform
    if settings.enforce_eager:
        return "enforce_eager is set"
    if settings.device_graphs is False:
        return "device_graphs is off"
    if not platform.kernels().has_graphs:
        return f"{platform.name} has no device graphs"
    if not (settings.device_graphs or platform.kernels().graphs_by_default):
        return f"graphs are off by default on {platform.name}"
    if spec.is_bit_exact and not (platform.is_host and exact_kernels_of(spec)):
        return "bit_exact has no fused kernels here"
    if not (platform.is_host or spec.settings.tuned):
        return "a graph needs the platform's attention kernel, and tuned is off"
    if platform.is_host and compiled_modules(model):
        return "part of the model is compiled"
    return None
