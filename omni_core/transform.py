"""A transform changes a model as it loads, for example to quantise it or to merge an adapter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from omni_core.ranks.layout import Layout

if TYPE_CHECKING:
    import torch

    from omni_core.kernels.exact import ExactKernels
    from omni_core.platform import Platform
    from omni_core.request import Request
    from omni_core.result import Output
    from omni_core.settings import Settings


@dataclass(frozen=True)
class ModelSpec:
    """Which model a worker loads, where, and with which settings."""

    model: str
    settings: Settings
    platform: Platform
    device_index: int = 0
    stage: tuple[int, int] = (0, 1)  # the index of this pipeline stage, and the number of stages
    extra_files: tuple[Path, ...] = ()  # those of `RunnerFamily.extra_files`
    rank: int = 0  # among the workers of its stage

    @property
    def layout(self) -> Layout:
        """How many replicas, stages and ranks there are."""
        layout = Layout.of(self.settings)
        return layout._replace(stages=max(layout.stages, self.stage[1]))  # an executor may make stages of its own


class ModelTransform(ABC):
    """Changes each component of a model on the host, before it is placed on the device and tuned.

    A component is a top-level module. A text model has one, named "model". A pipeline has those of its
    `model_index.json`, such as "transformer" and "vae". A transform is pickled to reach each worker.

    A transform must keep to these rules:

    - Requests are validated against the stored config, so the shapes that a component takes and returns must stay.
    - LoRA adapters are added afterwards. A replaced linear layer must be of a class that peft can adapt.
    - In a pipeline stage, placeholders stand for the other stages' layers. Do not assume that a certain layer is there.
    - Under `tensor_parallel_size`, a linear layer may have only some of its outputs, and a mixture some of its experts.
    - If the tokens of a pass come to depend on each other, a text model fails its trial and takes the plain path.
    """

    name: str
    lossy = True  # whether the outputs may change by more than rounding
    # Whether its `context` computes every op itself, to the same bits on any device. Tuned kernels are then off.
    defines_arithmetic = False
    exact_kernels: ExactKernels | None = None  # the platform's, if such a transform computes its products with them

    def before_loading(self, spec: ModelSpec) -> None:  # noqa: B027
        """Called in each worker once its device is ready, before any other method."""

    def load_options(self, component: str) -> dict[str, object]:
        """Further keywords for the component's `from_pretrained`, such as a `quantization_config`.

        Those that the runner sets itself, such as `dtype` and `revision`, are refused.
        """
        return {}

    @abstractmethod
    def apply(self, component: str, module: torch.nn.Module) -> torch.nn.Module | None:
        """Change the module in place, or return another that has the same attributes, such as `config` and `dtype`."""

    def after_loading(self) -> None:  # noqa: B027
        """Called in each worker once the model is ready. Raise `SetupError` if there was nothing to change."""

    def request_defaults(self) -> dict[str, object]:
        """Values for the fields that a request leaves unset. The preparer gets them in its spec."""
        return {}

    def context(self) -> AbstractContextManager[object]:
        """A context that is entered while the model loads, and on every thread while it computes."""
        return nullcontext()

    def reference_context(self) -> AbstractContextManager[object]:
        """If it `defines_arithmetic`: a context in which host tensors are computed in the plainest way, for parity."""
        return nullcontext()

    def check_request(self, request: Request) -> None:  # noqa: B027
        """Raise `InvalidRequestError` for a request that cannot be used with this transform. The engine calls it."""

    def finish_output(self, output: Output) -> None:  # noqa: B027
        """Add to an output before it leaves the worker."""

    def describe(self) -> str:
        """What the transform does, with its parameters, in a few words. Results and recordings keep this text."""
        return self.name
