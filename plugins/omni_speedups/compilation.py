"""The transform behind `compile`. Repeated blocks share their compiled code, so a deep model compiles one block."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from omni_core import ModelTransform, SetupError
from omni_speedups.components import TEXT_MODEL, is_denoiser


class Compilation(ModelTransform):
    """Applies `torch.compile` to the repeated blocks of a text model or a denoiser. The runners warm them up."""

    name = "compile"
    lossy = False

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def describe(self) -> str:
        return "torch.compile of the repeated blocks"

    def apply(self, component: str, module: nn.Module) -> None:
        if component != TEXT_MODEL and not is_denoiser(component):
            return
        blocks = _repeated_blocks(module)
        if not blocks:
            raise SetupError(f"{type(module).__name__} names no repeated blocks to compile; leave compile unset")
        # A text model's shapes change with every step. A denoiser's become variable only once a second one is seen.
        dynamic = True if component == TEXT_MODEL else None
        for block in blocks:
            # Hooks, such as those of offload and of step caches, stay outside a compiled `forward`.
            block.forward = torch.compile(block.forward, dynamic=dynamic)

    def context(self) -> AbstractContextManager[object]:
        return torch._dynamo.config.patch(recompile_limit=self._limit)


def _repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of lists whose classes the model names as its blocks."""
    class_names = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ()
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [block for members in lists for block in members if type(block).__name__ in class_names]
