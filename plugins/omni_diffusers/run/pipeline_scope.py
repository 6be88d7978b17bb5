"""The torch function mode that a pipeline runs under."""

from collections.abc import Callable
from typing import Any

import torch

from omni_core import NoiseSource, RunnerSpec
from omni_core.sdk import NoiseScope, not_finite

_CASTS = (torch.Tensor.to, torch.Tensor.byte, torch.Tensor.type)


class PipelineScope(NoiseScope):
    """Supplies a job's noise, and watches the pipeline turn its decoded tensor into 8-bit pixels.

    Left alone, pipelines turn NaN into black, and some fail in bfloat16, which NumPy lacks. One mode does both tasks,
    because each further mode would add to the cost of every op.
    """

    def __init__(
        self, source: NoiseSource, seed: int, spec: RunnerSpec, on_draw: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__(source, seed, spec.platform, spec.device_index, on_draw)
        self._dtype = spec.settings.dtype

    def __torch_function__(self, op: Any, types: object, args: Any = (), kwargs: object = None) -> object:
        if op is torch.Tensor.numpy and _may_be_a_picture(args[0]):
            self._check_finite(args[0])
            if args[0].element_size() < 4:  # it is in half precision
                args = (args[0].float(), *args[1:])
        result = super().__torch_function__(op, types, args, kwargs)
        if op in _CASTS and getattr(result, "dtype", None) is torch.uint8 and _may_be_a_picture(args[0]):
            self._check_finite(args[0])
        return result

    def _check_finite(self, picture: torch.Tensor) -> None:
        # A sum is finite only if every term is, and it needs no second tensor of a video's size.
        if not picture.sum(dtype=torch.float32).isfinite():
            raise not_finite("the decoded picture", self._dtype)


def _may_be_a_picture(tensor: torch.Tensor) -> bool:
    """Whether a tensor could hold pixels. Schedulers convert tensors too, but theirs have one dimension."""
    return tensor.dim() >= 3 and tensor.is_floating_point()
