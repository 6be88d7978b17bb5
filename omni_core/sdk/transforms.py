"""Applies a spec's transforms, for a runner that loads a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from omni_core.errors import SetupError
from omni_core.transform import ModelTransform

if TYPE_CHECKING:
    import torch

ModuleT = TypeVar("ModuleT", bound="torch.nn.Module")


class Transforms:
    """All the transforms of a runner, used as one. Its family must set `applies_transforms`."""

    def __init__(self, transforms: Sequence[ModelTransform]) -> None:
        self._transforms = transforms

    def __bool__(self) -> bool:
        """Whether there are any."""
        return bool(self._transforms)

    def load_options(self, component: str) -> dict[str, object]:
        """The keywords to add to the component's `from_pretrained`. Two transforms may not set the same one."""
        options: dict[str, object] = {}
        owners: dict[str, str] = {}
        for transform in self._transforms:
            for name, value in transform.load_options(component).items():
                if name in options:
                    raise SetupError(
                        f"the transforms {owners[name]} and {transform.name} both set {name} for {component}; use one"
                    )
                options[name] = value
                owners[name] = transform.name
        return options

    def apply(self, component: str, module: ModuleT) -> ModuleT:
        """Apply each transform in order, and return the module to use. Call it before placing and tuning the module."""
        for transform in self._transforms:
            replacement = transform.apply(component, module)
            if replacement is not None:
                module = cast(ModuleT, replacement)
        return module
