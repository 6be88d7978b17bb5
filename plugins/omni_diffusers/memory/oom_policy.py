"""What to try when a request runs out of memory, and what has fitted before. Plain data."""

import math
from copy import copy
from dataclasses import dataclass, replace

from omni_core import DeviceOutOfMemoryError, Prepared, Settings, SetupError
from omni_diffusers.memory.offload import Offload
from omni_diffusers.settings import PipelineSettings


@dataclass(frozen=True)
class Measures:
    offload: Offload = Offload.NONE
    tiling: bool = False
    crowd: float = math.inf  # requests that may be under way with it, itself included
    alone: bool = False  # for this try only

    @property
    def room(self) -> float:
        return 1 if self.alone or self.offload else self.crowd

    def names(self) -> list[str]:
        return [*(f"{self.offload.name.lower()} offload",) * bool(self.offload), *("VAE tiling",) * self.tiling]


class Fitting:
    def __init__(self, settings: Settings, can_offload: bool, can_tile: bool) -> None:
        self._settings, own = settings, settings.section(PipelineSettings)
        offload = Offload.GROUP if own.enable_layerwise_offload else Offload(own.enable_cpu_offload)
        if offload and not can_offload:
            raise SetupError("offload moves weights to the host's memory, and this platform computes there already")
        if own.vae_use_tiling and not can_tile:
            raise SetupError("vae_use_tiling is set, and this pipeline has no VAE that works in tiles")
        self.usual = Measures(offload, own.vae_use_tiling)
        self._can_offload, self._can_tile, self._may_tile = can_offload, can_tile, own.allow_vae_tiling
        self._fitted: dict[tuple[str, int], Measures] = {}

    def recall(self, prepared: Prepared) -> Measures:
        """A request needs at least what a smaller one needed."""
        task, pixels = _size(prepared)
        known = [self.usual, *(m for (kind, size), m in self._fitted.items() if kind == task and size <= pixels)]
        return Measures(max(m.offload for m in known), any(m.tiling for m in known), min(m.crowd for m in known))

    def remember(self, prepared: Prepared, measures: Measures) -> None:
        if (measures := replace(measures, alone=False)) != self.recall(prepared):
            self._fitted[_size(prepared)] = measures

    def next_try(self, measures: Measures, crowd: int, error: DeviceOutOfMemoryError) -> Measures | None:
        room_would_help = (error.requested_bytes or 0) <= (error.total_bytes or math.inf)
        if room_would_help and crowd > 1:
            return replace(measures, alone=True, crowd=crowd // 2)
        if room_would_help and self._can_offload and measures.offload < Offload.GROUP:
            return replace(measures, offload=Offload(measures.offload + 1))
        if self._can_tile and self._may_tile and not measures.tiling:
            return replace(measures, tiling=True, crowd=1)
        return None

    def explain(
        self, error: DeviceOutOfMemoryError, prepared: Prepared, measures: Measures, weight_bytes: int
    ) -> DeviceOutOfMemoryError:
        request, frames = prepared.request, getattr(prepared.request, "num_frames", None)
        size = f"{request.width}x{request.height}" if request.width else "the request"
        helps = ["a smaller size" + " or fewer frames" * bool(frames)]
        helps += ["dtype='bfloat16'"] * (self._settings.dtype == "float32")
        helps += ["allow_vae_tiling"] * (self._can_tile and not measures.tiling)
        explained = copy(error)
        explained.args = (
            f"{size}{f' with {frames} frames' if frames else ''} does not fit, even "
            f"{' and with '.join(['alone', *measures.names()])} (the weights take {weight_bytes / 2**20:.1f} MiB). "
            f"What would help: {', '.join(helps)}. The device said: {error}",
        )
        return explained


def _size(prepared: Prepared) -> tuple[str, int]:
    request = prepared.request
    sides = (request.width, request.height, getattr(request, "num_frames", 1), len(request.image or ()))
    return prepared.payload.task, math.prod(side or 1 for side in sides)
