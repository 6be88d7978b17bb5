"""The transform behind `compile`. Repeated blocks share their compiled code, so a deep model compiles one block."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from omni_core import ModelSpec, ModelTransform, SetupError
from omni_core.sdk import compile_blocks
from omni_speedups.components import TEXT_MODEL, is_denoiser


class Compilation(ModelTransform):
    """Applies `torch.compile` to the repeated blocks of a text model or a denoiser. The runners warm them up."""

    name = "compile"
    lossy = False

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def describe(self) -> str:
        return "torch.compile of the repeated blocks"

    def before_loading(self, spec: ModelSpec) -> None:
        if spec.settings.enforce_eager:
            raise SetupError("compile asks for the compiler, which enforce_eager turns off; set only one")

    def apply(self, component: str, module: nn.Module) -> None:
        if component != TEXT_MODEL and not is_denoiser(component):
            return
        # A size becomes variable once a second one is seen. An encoder is warmed up with only one, so it must be told.
        is_encoder = component == TEXT_MODEL and not module.can_generate()  # type: ignore[operator]
        if not compile_blocks(module, dynamic=True if is_encoder else None):
            raise SetupError(f"{type(module).__name__} names no repeated blocks to compile; leave compile unset")

    def context(self) -> AbstractContextManager[object]:
        return torch._dynamo.config.patch(recompile_limit=self._limit)
