"""Describes the part of a weight that one rank holds."""

from typing import NamedTuple

from torch import Tensor, nn

from omni_core.kernels.quantized_weight import QuantizedWeight


class Cut(NamedTuple):
    """One of the parts into which a tensor is cut. There may be fewer parts than ranks, which then share them."""

    axis: int
    sizes: tuple[int, ...]  # of all the parts
    part: int

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.part])

    @property
    def size(self) -> int:
        return self.sizes[self.part]

    def of(self, whole: Tensor) -> Tensor:
        """A view of the part. A quantised weight cannot be cut along its inputs."""
        if not isinstance(whole, QuantizedWeight):
            return whole.narrow(self.axis, self.start, self.size)
        codes, scales = self.of(whole.codes), self.of(whole.scales)
        return type(whole)(codes, scales, whole.format, (*codes.shape[:-1], whole.shape[-1]), whole.dtype)

    def note(self, module: nn.Module, name: str) -> None:
        """Say that a module's weight of this name is this part, so that parity can put the whole together."""
        vars(module).setdefault("weight_cuts", {})[name] = self

    @staticmethod
    def noted(module: nn.Module, name: str) -> "Cut | None":
        """The cut of a module's weight, or None if it is whole."""
        return vars(module).get("weight_cuts", {}).get(name)
