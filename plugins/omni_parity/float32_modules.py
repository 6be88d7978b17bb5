"""The transform behind `float32_modules`, which keeps some modules of a half-precision model in float32."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from omni_core import ModelSpec, ModelTransform, SetupError
from omni_core.sdk import loaded_weight_files, subclass_with


class Float32Modules(ModelTransform):
    """A chosen module gets its inputs in float32, and hands on its outputs in the model's dtype."""

    name = "float32_modules"
    lossy = False

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = patterns
        self._matched: set[str] = set()
        self._spec: ModelSpec | None = None

    def describe(self) -> str:
        return f"{', '.join(self._patterns)} in float32"

    def before_loading(self, spec: ModelSpec) -> None:
        self._spec = spec

    def apply(self, component: str, module: nn.Module) -> None:
        assert self._spec is not None
        dtype = getattr(torch, self._spec.settings.dtype)
        chosen = list(self._outermost_matches(component, module))
        if not chosen or dtype == torch.float32:
            return
        configs = {component: getattr(module, "config", None)}
        files = loaded_weight_files(self._spec.model, self._spec.settings, configs).get(component, [])
        with _StoredWeights(files) as stored:
            for part in chosen:
                _keep_in_float32(part, dtype, stored)
        # The libraries take a model's dtype from its first weight, and cast its inputs to that.
        module.__class__ = subclass_with(type(module), dtype=property(lambda _: dtype))

    def after_loading(self) -> None:
        assert self._spec is not None
        unmatched = [pattern for pattern in self._patterns if pattern not in self._matched]
        if unmatched and self._spec.layout.stages == 1:  # a stage lacks the layers of the others
            raise SetupError(
                f"float32_modules has {unmatched[0]!r}, which is no module; name it as a parity report does"
            )

    def _outermost_matches(self, name: str, module: nn.Module, is_covered: bool = False) -> Iterator[nn.Module]:
        """A pattern may leave out the start of a name. A list stands for its members, as it is never called itself."""
        matches = [each for each in self._patterns if fnmatchcase(name, each) or fnmatchcase(name, f"*.{each}")]
        self._matched.update(matches)
        if matches and not is_covered:
            yield from _called_modules(module)
        for child_name, child in module.named_children():
            yield from self._outermost_matches(f"{name}.{child_name}", child, is_covered or bool(matches))


def _called_modules(module: nn.Module) -> list[nn.Module]:
    """The module or, if it is used through its parts, as a list or an autoencoder is, those."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict) or hasattr(module, "decode")
    return [part for child in module.children() for part in _called_modules(child)] if is_container else [module]


class _StoredWeights(ExitStack):
    """The float32 weights of a checkpoint. Loading may rename a weight, so each is found by its rounded values."""

    def __init__(self, files: list[Path]) -> None:
        super().__init__()
        self._by_shape: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        for path in files:
            if path.suffix == ".safetensors":
                file = self.enter_context(safe_open(path, "pt"))
                for stored in map(file.get_slice, file.keys()):
                    if stored.get_dtype() == "F32" and stored.get_shape():
                        self._by_shape[tuple(stored.get_shape())].append(stored)

    def unrounded(self, weight: Tensor) -> Tensor:
        """The weight in float32, with the digits that loading has rounded away if the checkpoint has them."""
        if type(weight.data) is Tensor and weight.is_cpu:
            likely = [
                each for each in self._by_shape[tuple(weight.shape)] if each[:1].to(weight.dtype).equal(weight[:1])
            ]
            found = [whole for each in likely if (whole := each[:]).to(weight.dtype).equal(weight)]
            if found and all(found[0].equal(other) for other in found):
                return found[0].clone()
        return weight.detach().float()


def _keep_in_float32(part: nn.Module, dtype: torch.dtype, stored: _StoredWeights) -> None:
    # A weight is replaced and not cast in place, since a module outside may share it.
    for module in part.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.dtype == dtype:
                module._parameters[name] = nn.Parameter(stored.unrounded(weight), requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.dtype == dtype:
                module._buffers[name] = stored.unrounded(buffer)
    part.register_forward_pre_hook(partial(_widen_arguments, dtype), with_kwargs=True)
    part.register_forward_hook(partial(_narrow_outputs, dtype))


def _widen_arguments(dtype: torch.dtype, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> tuple:
    def widen(value: object) -> object:
        if type(value) is tuple:  # a list or a dict is left alone, as it may be a cache that the module fills
            return tuple(map(widen, value))
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    return widen(args), {name: widen(value) for name, value in kwargs.items()}


def _narrow_outputs(dtype: torch.dtype, module: nn.Module, args: tuple, output: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.dtype == torch.float32 else tensor, output)
