"""Catches torch ops as they are called, and computes them again on the host."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from omni_parity.ops.patches import patches_as_ops

HOST = torch.device("cpu")
DRAWS = re.compile(r"rand\w*|\w*normal_?|uniform_|bernoulli_?|multinomial|poisson|exponential_|cauchy_|geometric_")
# These only describe a tensor or look at it another way, or their result is not fixed by their input.
_NO_VALUES = re.compile(
    rf"{DRAWS.pattern}|\w*dropout\w*|(new_)?empty\w*|is_\w+|_[a-z]\w*|__(get|set|len|bool|int|float|index|iter|array|format|repr|"
    r"hash|deepcopy)__|size|dim|numel|stride|data_ptr|element_size|untyped_storage|item|tolist|numpy|detach|backward|"
    r"view\w*|reshape|transpose|t|permute|movedim|expand\w*|(un)?squeeze|(un)?flatten|split|chunk|unbind|narrow|"
    r"requires_grad_|resize\w*|cpu|cuda|npu|tensor|as_tensor|from_numpy|device"
)
_WRITES = re.compile(r"\w*[a-z]_|__(i(add|sub|mul|truediv|div|pow|and|or)|setitem)__")
_RUNTIME_OPS = ("packed_attention", "cached_attention")


@dataclass
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.op, "__name__", "")

    @property
    def computes(self) -> bool:
        is_slice = self.name == "__getitem__" and not tensors_in(self.args[1:])
        return not (is_slice or "out" in self.kwargs or _NO_VALUES.fullmatch(self.name))

    @property
    def writes(self) -> bool:
        """Into its first argument."""
        return bool(self.kwargs.get("inplace") or _WRITES.fullmatch(self.name))

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def on_host(self, convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> "Call":
        """With copies of its tensors, whose floats `convert` may change, and with torch's own function."""

        def move(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                copy = value.detach().to(HOST, copy=True)
                return convert(copy) if copy.is_floating_point() else copy
            return HOST if isinstance(value, torch.device) else value

        with plain_torch():
            args, kwargs = tree_map(move, (self.args, self.kwargs))
        return Call(
            getattr(self.op, "reference", self.op), args, kwargs | ({"device": HOST} if "device" in kwargs else {})
        )

    def results(self) -> list[torch.Tensor]:
        with plain_torch():
            result = self.run()
        return tensors_in(self.args[0] if result is None and self.writes else result)


class Interceptor(TorchFunctionMode):
    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __enter__(self) -> "Interceptor":
        self._patches = patches_as_ops()
        self._patches.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._patches.__exit__(*exception)

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.Tensor.to:  # it also takes a device by its name or number
            args = [torch.device(value) if type(value) in (str, int) else value for value in args]
        return self._handle(Call(op, tuple(args), kwargs or {}))


@contextmanager
def plain_torch() -> Iterator[None]:
    """For our own arithmetic, which no mode should see or cast."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_op(name: str) -> bool:
    found = any(inspect.isroutine(getattr(owner, name, None)) for owner in (torch.nn.functional, torch, torch.Tensor))
    return name in _RUNTIME_OPS or (found and not _NO_VALUES.fullmatch(name))


def run_on_host(call: Call) -> Any:
    """In the call's place: the result is put where the op would have put it."""
    if not call.computes:
        return call.run()
    with plain_torch():
        devices = [tensor.device for tensor in tensors_in((call.args, call.kwargs))]
        named = [value for value in (*call.args, call.kwargs.get("device")) if isinstance(value, torch.device)]
        device = next(iter(named), None) or call.kwargs.get("device") or next((d for d in devices if d != HOST), HOST)
        host = call.on_host()
        result = host.run()
        if call.writes:
            call.args[0].copy_(host.args[0])
            return None if result is None else call.args[0]
        return tree_map(lambda value: value.to(device) if isinstance(value, torch.Tensor) else value, result)
