"""Decides what to try when a job runs out of memory, and remembers what has fitted. It holds only plain data.

The plan that a job needed is kept for its size and all larger ones, until the worker restarts.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from omni_core import DeviceOutOfMemoryError, Settings, SetupError
from omni_diffusers.memory.placement import Offload, Placement
from omni_diffusers.payload import PreparedRequest, Task, num_frames_of
from omni_diffusers.settings import PipelineSettings


@dataclass(frozen=True)
class MemoryPlan:
    """The measures that are taken to fit one job in memory."""

    offload: Offload = Offload.NONE
    tiling: bool = False  # whether the VAE works in tiles
    prefetch: bool = True  # whether group offload may have the next block on the device too
    graphs: bool = True  # whether the denoiser's graphs may keep memory
    max_jobs: int | None = None  # how many jobs may run at once with this one, itself included
    alone: bool = False  # whether it runs alone this time; later jobs of its size only keep within `max_jobs`

    @property
    def max_concurrency(self) -> int | None:
        """How many jobs may run while this plan is in effect. None means any number."""
        if self.alone or self.offload:  # jobs that took turns under offload would move the weights at every step
            return 1
        return self.max_jobs

    def combined_with(self, other: "MemoryPlan") -> "MemoryPlan":
        """The plan that takes the stricter of the two plans' choices for each measure."""
        limits = [plan.max_jobs for plan in (self, other) if plan.max_jobs is not None]
        return MemoryPlan(
            offload=max(self.offload, other.offload),
            tiling=self.tiling or other.tiling,
            prefetch=self.prefetch and other.prefetch,
            graphs=self.graphs and other.graphs,
            max_jobs=min(limits, default=None),
            alone=self.alone or other.alone,
        )

    def measures(self) -> list[str]:
        """The words for this plan in `Output.measures`."""
        measures = []
        if self.offload:
            measures.append(self.offload.describe())
        if self.tiling:
            measures.append("VAE tiling")
        return measures


class _Workload(NamedTuple):
    """What decides how much memory a job needs."""

    task: Task
    pixels: int  # of the output, times its frames, times the number of input pictures


class OomPolicy:
    """Gives each job its first memory plan, and a stricter one each time that it runs out of memory."""

    def __init__(self, settings: Settings, placement: Placement, device_bytes: int, can_tile: bool) -> None:
        section = settings.section(PipelineSettings)
        if section.vae_use_tiling and not can_tile:
            raise SetupError("vae_use_tiling is set, and this pipeline has no VAE that works in tiles")

        self.default_plan = MemoryPlan(placement.offload, section.vae_use_tiling, placement.can_prefetch)
        self._dtype = settings.dtype
        self.can_offload = placement.can_offload
        self._device_bytes = device_bytes
        self._can_tile = can_tile
        self._allows_tiling = section.allow_vae_tiling
        self._fitted: dict[_Workload, MemoryPlan] = {}

    def offload_by_default(self) -> None:
        """Give every job model offload from now on, because the weights did not fit on the device after all."""
        self.default_plan = replace(self.default_plan, offload=Offload.MODEL)

    def first_plan(self, prepared: PreparedRequest) -> MemoryPlan:
        """The plan to start a job with. It takes every measure that a job of its size, or a smaller one, has needed."""
        workload = _workload_of(prepared)
        plan = self.default_plan
        for earlier, fitted in self._fitted.items():
            if earlier.task == workload.task and earlier.pixels <= workload.pixels:
                plan = plan.combined_with(fitted)
        return plan

    def remember(self, prepared: PreparedRequest, plan: MemoryPlan) -> None:
        """Note that a job has finished under this plan."""
        plan = replace(plan, alone=False)
        if plan != self.first_plan(prepared):
            self._fitted[_workload_of(prepared)] = plan

    def next_plan(
        self, plan: MemoryPlan, num_running: int, error: DeviceOutOfMemoryError, is_prefetching: bool
    ) -> MemoryPlan | None:
        """The plan to try after this one has failed with `num_running` jobs on the device, or None if none is left.

        The order is: alone, model offload, group offload, no prefetching, and last tiling, which changes the output.
        """
        # Only tiling can help with an allocation that is larger than the whole device.
        could_fit = (error.requested_bytes or 0) <= (error.total_bytes or self._device_bytes)
        if could_fit and num_running > 1:
            return replace(plan, alone=True, max_jobs=num_running // 2)
        if could_fit and self.can_offload and plan.offload < Offload.GROUP:
            return replace(plan, offload=Offload(plan.offload + 1))
        if could_fit and is_prefetching:
            return replace(plan, prefetch=False)
        if self._can_tile and self._allows_tiling and not plan.tiling:
            return replace(plan, tiling=True, max_jobs=1)
        return None

    def explain(
        self, error: DeviceOutOfMemoryError, prepared: PreparedRequest, plan: MemoryPlan, weight_bytes: int
    ) -> DeviceOutOfMemoryError:
        """The error of a job that no plan fits. It says what was tried, and what would help."""
        request = prepared.request
        num_frames = num_frames_of(request)
        subject = "the request"
        if request.width:
            subject = f"{request.width}x{request.height}"
        remedies = ["a smaller size"]
        if num_frames:
            subject += f" with {num_frames} frames"
            remedies = ["a smaller size or fewer frames"]
        if self._dtype == "float32":
            remedies.append("dtype='bfloat16'")
        if self._can_tile and not plan.tiling:
            remedies.append("allow_vae_tiling")

        tried = " and with ".join(["alone", *plan.measures()])
        explained = copy(error)
        explained.args = (
            f"{subject} does not fit, even {tried} (the weights take {weight_bytes / 2**20:.1f} MiB). "
            f"What would help: {', '.join(remedies)}. The device said: {error}",
        )
        return explained


def _workload_of(prepared: PreparedRequest) -> _Workload:
    request = prepared.request
    factors = (request.width, request.height, num_frames_of(request), len(request.image or ()))
    return _Workload(prepared.payload.task, math.prod(factor or 1 for factor in factors))
