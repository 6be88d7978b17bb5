"""One call of a torch op: what sort of op it is, and how to repeat it on the host."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from omni_core.sdk import PLATFORM_OPS

HOST = torch.device("cpu")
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


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off torch function modes, autocast and gradients, so that parity's own arithmetic is not seen or cast."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in a value, which may be nested in tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def dtype_name(dtype: torch.dtype) -> str:
    """The name that settings and recordings use for a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def is_op_name(name: str) -> bool:
    """Whether this is the name of a torch op that computes values, or of a platform's tuned kernel."""
    if name in PLATFORM_OPS:
        return True
    if _COMPUTES_NOTHING.fullmatch(name):
        return False
    return any(inspect.isroutine(getattr(owner, name, None)) for owner in (torch.nn.functional, torch, torch.Tensor))


@dataclass
class OpCall:
    """An op with its arguments."""

    op: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.op, "__name__", "")

    @property
    def is_draw(self) -> bool:
        """Whether the op draws random numbers."""
        return bool(_DRAWS.fullmatch(self.name))

    @property
    def computes(self) -> bool:
        """Whether the op computes values that its inputs determine. Only such an op can be checked."""
        is_slice = self.name == "__getitem__" and not tensors_in(self.args[1:])
        if is_slice or "out" in self.kwargs:
            return False
        return not _COMPUTES_NOTHING.fullmatch(self.name)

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
        return tensors_in((self.args, self.kwargs))

    def outputs(self, result: object) -> list[torch.Tensor]:
        """The tensors that the call made, given what it returned. An in-place op may return nothing."""
        if result is None and self.is_in_place:
            return tensors_in(self.args[0])
        return tensors_in(result)

    def run(self) -> object:
        return self.op(*self.args, **self.kwargs)

    def compute_outputs(self) -> list[torch.Tensor]:
        """Run the op unseen by any torch function mode, and return the tensors that it makes."""
        with plain_torch():
            result = self.run()
        return self.outputs(result)

    def host_copy(self, convert_floats: Convert | None = None) -> "OpCall":
        """The same call on copies of its tensors on the host. A tuned or patched op becomes plain torch's own."""

        def to_host(value: object) -> object:
            if isinstance(value, torch.device):
                return HOST
            if not isinstance(value, torch.Tensor):
                return value
            copy = value.detach().to(HOST, copy=True)
            if convert_floats and copy.is_floating_point():
                return convert_floats(copy)
            return copy

        with plain_torch():
            args, kwargs = tree_map(to_host, (self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = HOST
        return OpCall(getattr(self.op, "reference", self.op), args, kwargs)

    def run_on_host(self) -> object:
        """Compute the op on the host, and put the result where the op itself would have put it."""
        if not self.computes or self._involves_meta_device():
            return self.run()
        with plain_torch():
            device = self._result_device()
            host_call = self.host_copy()
            result = host_call.run()
            if not self.is_in_place:
                return tree_map(lambda value: value.to(device) if isinstance(value, torch.Tensor) else value, result)
            self.args[0].copy_(host_call.args[0])
        if result is None:
            return None
        return self.args[0]

    def _involves_meta_device(self) -> bool:
        """Whether the call has no values to compute. Libraries build a model on the meta device before they load it."""
        with plain_torch():
            return any(tensor.is_meta for tensor in self.inputs()) or str(self._result_device()) == "meta"

    def _result_device(self) -> torch.device | str:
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
