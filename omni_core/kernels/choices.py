"""Decides whether a model runs under device graphs, and whether it is compiled without being asked."""

import logging

from torch import nn

from omni_core.errors import SetupError
from omni_core.kernels.fast_paths import record_fast_path
from omni_core.runner import RunnerSpec
from omni_core.sdk.modes import DISPATCH_MODES, FUNCTION_MODES
from omni_core.sdk.modules import compiled_modules
from omni_core.sdk.probes import Probes


def wants_graphs(name: str, spec: RunnerSpec, obstacle: str | None = None, suits_host: bool = False) -> bool:
    """Whether to try the graphs of this name. `obstacle` is the runner's own reason against them, if it has one.

    If `device_graphs` asks for graphs and something rules them out, this raises `SetupError`.
    """
    if spec.platform.is_host and not suits_host:
        if not spec.settings.device_graphs:
            return False
        obstacle = "a host gains by graphs only in decoding"
    obstacle = why_no_graphs(spec) or obstacle
    if obstacle and spec.settings.device_graphs:
        raise SetupError(f"device_graphs cannot be used, as {obstacle}")
    if obstacle:
        record_fast_path(name, obstacle, logging.INFO)
    return obstacle is None


def why_no_graphs(spec: RunnerSpec) -> str | None:
    """Return what in the settings or the platform rules graphs out, if anything does."""
    settings = spec.settings
    kernels = spec.platform.kernels()
    if settings.enforce_eager:
        return "enforce_eager is set"
    if settings.device_graphs is False:
        return "device_graphs is off"
    if not kernels.has_graphs:
        return f"{spec.platform.name} has no device graphs"
    if not (settings.device_graphs or kernels.graphs_by_default):
        return f"graphs are off by default on {spec.platform.name}"
    if spec.is_bit_exact and not spec.exact_kernels:
        return "bit_exact has no fused kernels here"
    return None


def is_watched(spec: RunnerSpec) -> bool:
    """Whether a probe or a torch mode of this thread must see the model's own calls now, which a graph would hide.

    The two modes of `bit_exact` do not count, since a graph holds the kernels that they launch.
    """
    num_modes = FUNCTION_MODES.count() + DISPATCH_MODES.count()
    return num_modes != (2 if spec.is_bit_exact else 0) or Probes(spec.probes).need_every_pass()


def compiles_by_default(model: nn.Module, spec: RunnerSpec) -> bool:
    """Whether `compile` is unset, the platform gains by the compiler, and nothing needs the model's own code."""
    settings = spec.settings
    is_unset = settings.affecting_numbers().get("compile") is None and not settings.enforce_eager
    # Compiled code hides its ops from a probe, and would reorder the arithmetic that these two settings fix.
    needs_own_code = spec.is_bit_exact or settings.deterministic or Probes(spec.probes).need_every_pass()
    return is_unset and spec.platform.kernels().compile_by_default and not (needs_own_code or compiled_modules(model))
