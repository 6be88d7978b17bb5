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
    """A chosen module gets its inputs in float32, and hands on its outputs in the model's dtype.

    `NAME.forward` chooses only a module's own code, such as a denoiser's scaling of its timestep. Its parts stay in
    the model's dtype, unless they are chosen too.
    """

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
        callers = [
            part
            for name, part in module.named_modules(prefix=component)
            if self._matches(f"{name}.forward", ".forward")
        ]
        if not (chosen or callers) or dtype == torch.float32:
            return
        configs = {component: getattr(module, "config", None)}
        files = loaded_weight_files(self._spec.model, self._spec.settings, configs).get(component, [])
        wide = {*callers, *(inner for part in chosen for inner in part.modules())}
        with _StoredWeights(files) as stored:
            for part in wide:
                _widen_weights(part, dtype, stored)
        _cast_at_the_borders(module, wide, dtype)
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
        is_match = self._matches(name)
        if is_match and not is_covered:
            yield module
        for child_name, child in module.named_children():
            yield from self._outermost_matches(f"{name}.{child_name}", child, is_covered or is_match)

    def _matches(self, name: str, ending: str = "") -> bool:
        """A pattern may leave out the start of a name."""
        patterns = [each for each in self._patterns if each.endswith(ending)]
        matches = [each for each in patterns if fnmatchcase(name, each) or fnmatchcase(name, f"*.{each}")]
        self._matched.update(matches)
        return bool(matches)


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


def _widen_weights(module: nn.Module, dtype: torch.dtype, stored: _StoredWeights) -> None:
    # A weight is replaced and not cast in place, since another module may share it.
    for name, weight in module._parameters.items():
        if weight is not None and weight.dtype == dtype:
            module._parameters[name] = nn.Parameter(stored.unrounded(weight), requires_grad=False)
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.dtype == dtype:
            module._buffers[name] = stored.unrounded(buffer)


def _cast_at_the_borders(
    module: nn.Module, wide: set[nn.Module], dtype: torch.dtype, is_caller_wide: bool = False
) -> None:
    """Hook each module that computes in another dtype than its caller. Those in `wide` compute in float32."""
    # A list is never called, and an autoencoder is used through its parts.
    is_called = not (isinstance(module, nn.ModuleList | nn.ModuleDict) or hasattr(module, "decode"))
    is_wide = module in wide if is_called else is_caller_wide
    if is_wide != is_caller_wide:
        outer, inner = (dtype, torch.float32) if is_wide else (torch.float32, dtype)
        module.register_forward_pre_hook(partial(_cast_arguments, outer, inner), with_kwargs=True)
        module.register_forward_hook(partial(_cast_outputs, inner, outer))
    for child in module.children():
        _cast_at_the_borders(child, wide, dtype, is_wide)


def _cast_arguments(old: torch.dtype, new: torch.dtype, module: nn.Module, args: tuple, kwargs: dict) -> tuple:
    """A list or a dict is left alone, as it may be a cache that the module fills."""

    def cast(value: object) -> object:
        # A tuple in float32 is most likely a rotary table, which the model keeps so on purpose.
        if type(value) is tuple and new == torch.float32:
            return tuple(map(cast, value))
        return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _cast_outputs(old: torch.dtype, new: torch.dtype, module: nn.Module, args: tuple, output: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, output)
