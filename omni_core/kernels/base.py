"""A platform's optional kernels, as one object. Importing this module loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

    from omni_core.kernels.attention import AttentionBackend
    from omni_core.kernels.exact import ExactKernels
    from omni_core.kernels.recurrence import RecurrentKernels
    from omni_core.settings import Settings


class Kernels:
    """A platform's faster ways to compute. Override those that it has; plain torch does the rest.

    The engine builds one too, so neither the constructor nor `attention_backend` may touch a device.
    """

    # What a model gets when the settings leave it to the platform.
    graphs_by_default = False  # its steps are captured with `capture_graph`, as under `device_graphs`
    compile_by_default = False  # a language model's repeated blocks are compiled; under `auto_compile`, any model's

    def tune(self, module: nn.Module) -> None:
        """Give a module and its children faster kernels. Their names and the state dict must not change."""

    def untune(self, module: nn.Module) -> None:
        """Undo `tune` for a module and its children."""

    def linear_kernel(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
        """What a language model's linear layers call in place of `F.linear`, or None to leave them as they are.

        If there is one, layers that read the same input are merged, and call it once. It may be `F.linear` itself.
        """
        return None

    def experts_kernel(self, weight: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """A product for this weight of shape [experts, outputs, inputs], which may be quantised, or None for none.

        It takes rows that are sorted by expert, the weight, and the int32 index at which each expert's rows end. It
        must not wait for the device, so that a graph can hold it.
        """
        return None

    def attention_backend(self, settings: Settings) -> AttentionBackend | None:
        """The text runners' attention, or None for plain torch."""
        return None

    def recurrent_kernels(self) -> RecurrentKernels | None:
        """The kernels of gated delta, Mamba and short convolution layers, or None for plain torch."""
        return None

    @property
    def has_graphs(self) -> bool:
        """Whether `capture_graph` has been written."""
        return type(self).capture_graph is not Kernels.capture_graph

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        """Capture work as a device graph, and return a function that launches it and keeps the work alive.

        The work may be run here any number of times. It leaves its results in tensors that were made before, so the
        graphs of one thread may share all other memory. If the work cannot be captured, raise an error that says why.
        """
        raise NotImplementedError("this platform has no device graphs")

    def exact_kernels(self) -> ExactKernels | None:
        """Faster ways to the bits that `bit_exact` defines. With none, it uses only adds, products and integer ops."""
        return None

    def host_references(self) -> Mapping[str, Callable[..., Any]]:
        """Plain torch functions that compute the vendor's own ops on the host, by the name of the op.

        Parity checks those ops against them, and the setting `host_ops` can use them.
        """
        return {}
