"""One call of a torch op: what sort of op it is, and how to repeat it on the host."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from omni_core.sdk import PLATFORM_OPS
from omni_parity.ops.backend import (
    HOST,
    current_backend,
    has_values,
    on_host,
    plain_torch,
    to_device,
    to_host,
    unwatched,
)

T = TypeVar("T")
Convert = Callable[[torch.Tensor], torch.Tensor]

# Ops are told apart by their names.
_DRAWS = re.compile(r"rand\w*|\w*normal_?|uniform_|bernoulli_?|multinomial|poisson|exponential_|cauchy_|geometric_")
_UNREPEATABLE = rf"{_DRAWS.pattern}|\w*dropout\w*|(new_)?empty\w*"
_QUERIES = (
    r"is_\w+|__(get|set|len|bool|int|float|index|iter|array|format|repr|hash|deepcopy)__|"
    r"size|dim|numel|stride|data_ptr|element_size|untyped_storage|item|tolist|numpy|device"
)
_VIEWS = r"view\w*|reshape|transpose|t|permute|movedim|expand\w*|(un)?squeeze|(un)?flatten|split|chunk|unbind|narrow"
_BOOKKEEPING = r"_[a-z]\w*|detach|backward|requires_grad_|resize\w*|cpu|cuda|npu|tensor|as_tensor|from_numpy"
_COMPUTES_NOTHING = re.compile("|".join([_UNREPEATABLE, _QUERIES, _VIEWS, _BOOKKEEPING]))
_IN_PLACE = re.compile(r"\w*[a-z]_|__(i(add|sub|mul|truediv|div|pow|and|or)|setitem)__")
_PREFIXED_OPS = [getattr(torch._C, name) for name in ("_linalg", "_fft", "_special")]  # such as linalg_vector_norm
# The host's kernels for these are slow in half precision, or lose digits on some layouts.
_WIDENED_ON_HOST = re.compile(r"linear|conv\w+|\w*mm|(__r?)?matmul(__)?|einsum|\w+_attention|(group|layer|rms)_norm")


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in a value, which may be nested in tuples, lists, dicts and dataclasses."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (tuple, list):  # most arguments are these or numbers, for which torch's own walk is slow
        return [tensor for item in cast(list[object], value) for tensor in tensors_in(item)]
    if value is None or isinstance(value, int | float | str):
        return []
    tensors = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            tensors += tensors_in([getattr(leaf, field.name, None) for field in fields(leaf)])
    return tensors


def with_replacements(value: T, tensors: list[torch.Tensor], replacements: list[torch.Tensor]) -> T:
    """The value with other tensors in the place of some of its own. If they are the same, it is the value itself."""
    changes = {id(old): new for old, new in zip(tensors, replacements, strict=False) if new is not old}
    if not changes:
        return value
    return tree_map(lambda leaf: changes.get(id(leaf), leaf), value)


def higher_precision(tensor: torch.Tensor) -> torch.Tensor:
    """A half-precision tensor in float32, or any other in float64."""
    if tensor.element_size() < 4:
        return tensor.float()
    return tensor.double()


def dtype_name(dtype: torch.dtype) -> str:
    """The name that settings and recordings use for a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def is_op_name(name: str) -> bool:
    """Whether this is the name of a torch op that computes values, or of a platform's tuned kernel."""
    if name in PLATFORM_OPS:
        return True
    if _computes_nothing(name):
        return False
    owners = (torch.nn.functional, torch, torch.Tensor, *_PREFIXED_OPS)
    return any(inspect.isroutine(getattr(owner, name, None)) for owner in owners)


def name_of(op: Callable[..., object]) -> str:
    """An op's name. That of an overload, such as `torch.ops.npu.npu_geglu.default`, is the name of its op."""
    return getattr(op, "__name__", "").partition(".")[0]


@cache
def _computes_nothing(name: str) -> bool:
    return bool(_COMPUTES_NOTHING.fullmatch(name))


@dataclass
class OpCall:
    """An op with its arguments."""

    op: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def is_draw(self) -> bool:
        """Whether the op draws random numbers."""
        return bool(_DRAWS.fullmatch(self.name))

    @property
    def is_view(self) -> bool:
        """Whether the op only gives another view of a tensor's elements."""
        is_slice = self.name == "__getitem__" and not tensors_in(self.args[1:])
        return is_slice or bool(re.fullmatch(_VIEWS, self.name))

    @property
    def computes(self) -> bool:
        """Whether the op computes values that its inputs determine. Only such an op can be checked."""
        return not (_computes_nothing(self.name) or self.is_view or "out" in self.kwargs)

    @property
    def is_in_place(self) -> bool:
        """Whether the op is meant to write into its first argument."""
        return bool(self.kwargs.get("inplace") or _IN_PLACE.fullmatch(self.name))

    @property
    def replaced_function(self) -> str | None:
        """The dotted name of the torch function whose place this op has taken, if it is some library's patch."""
        return getattr(self.op, "replaces", None)

    def inputs(self) -> list[torch.Tensor]:
        """The tensors among the arguments."""
        return tensors_in((*self.args, *self.kwargs.values()))

    def outputs(self, result: object) -> list[torch.Tensor]:
        """The tensors that the call made, given what it returned. An in-place op may return nothing."""
        if result is None and self.is_in_place:
            return tensors_in(self.args[0])
        return tensors_in(result)

    def run(self) -> object:
        return self.op(*self.args, **self.kwargs)

    def compute_outputs(self) -> list[torch.Tensor]:
        """Run a call on the host, with the backend off, and return the tensors that it makes."""
        with plain_torch():
            result = self.run()
        return self.outputs(result)

    def map_tensors(self, convert: Convert) -> "OpCall":
        """The same call on converted tensors."""
        args, kwargs = tree_map_only(torch.Tensor, convert, (self.args, self.kwargs))
        return OpCall(self.op, args, kwargs)

    def with_floats(self, convert: Convert) -> "OpCall":
        """A call on the host, with each float tensor converted. An op in place gets copies of its tensors."""

        def convert_floats(tensor: torch.Tensor) -> torch.Tensor:
            converted = convert(tensor) if tensor.is_floating_point() else tensor
            return converted.clone() if self.is_in_place else converted

        with plain_torch():
            return self.map_tensors(convert_floats)

    def host_copy(self, copy: Convert = to_host) -> "OpCall":
        """The same call on the host. A tuned, patched or vendor's op becomes its reference in plain torch."""
        call = self.map_tensors(copy)
        args = tuple(HOST if isinstance(value, torch.device) else value for value in call.args)
        if "device" in call.kwargs:
            call.kwargs["device"] = HOST
        return OpCall(self._reference(), args, call.kwargs)

    def _reference(self) -> Callable[..., object]:
        """The function that computes the op on the host, under the op's own name."""
        reference = current_backend().references.get(self.name) or getattr(self.op, "reference", self.op)
        if name_of(reference) == self.name:
            return reference

        def renamed(*args: object, **kwargs: object) -> object:
            return reference(*args, **kwargs)

        renamed.__name__ = self.name
        return renamed

    def run_stably(self) -> object:
        """Run a call on the host, in higher precision where the host's own kernel is slow or unstable."""
        with plain_torch():
            dtypes = {tensor.dtype for tensor in self.inputs() if tensor.is_floating_point()}
            if len(dtypes) != 1 or not _WIDENED_ON_HOST.fullmatch(self.name):
                return self.run()
            [dtype] = dtypes
            if dtype.itemsize >= 4 and not self.name.endswith("_norm"):
                return self.run()
            return tree_map_only(torch.Tensor, lambda wide: wide.to(dtype), self.with_floats(higher_precision).run())

    def run_on_host(self) -> object:
        """Compute the op on the host, and put the result where the op itself would have put it."""
        if not self.computes or self.involves_meta_device():
            return self.run()
        return self.deliver(self.host_copy(to_host if self.is_in_place else on_host))

    def deliver(self, host_call: "OpCall") -> object:
        """Run this call's copy on the host, and put the result where this call would have put it."""
        result = host_call.run_stably()
        with unwatched():
            device = self.result_device()
            if not self.is_in_place:
                return tree_map_only(torch.Tensor, lambda tensor: to_device(tensor, device), result)
            self.args[0].copy_(to_device(host_call.args[0], self.args[0].device))
        if result is None:
            return None
        return self.args[0]

    def involves_meta_device(self) -> bool:
        """Whether the call has no values to compute. Libraries build a model on the meta device before they load it."""
        with unwatched():
            return not all(map(has_values, self.inputs())) or str(self.result_device()) == "meta"

    def result_device(self) -> torch.device | str:
        """The device that the arguments name, or else the first device among the tensors that is not the host."""
        for value in self.args:
            if isinstance(value, torch.device):
                return value
        if self.kwargs.get("device"):
            return self.kwargs["device"]
        for tensor in self.inputs():
            if tensor.device != HOST:
                return tensor.device
        return HOST
