"""Sets torchax up, and switches it on and off for one thread. Importing this registers the device with torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
import torch

os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # importing torchax would turn it on
import torchax
from torchax.ops.mappings import t2j_dtype
from torchax.tensor import XLADispatchMode, XLAFunctionMode
from torchax.view import View

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)
torchax.enable_accuracy_mode()  # otherwise int64 becomes int32
_env = torchax.default_env()
_MADE_ON_THE_HOST = (torch.arange, torch.linspace, torch.rand, torch.randn)
_COMPOSITES = (torch.einsum, torch.argsort, torch.linalg.solve, torch.nn.functional.interpolate)


class _ThreadState(threading.local):
    is_on = False
    has_modes = False


_thread = _ThreadState()


# torchax is two torch modes, which can be left only while no other mode lies on top of them. These can step aside.
class _FunctionMode(XLAFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.Tensor.tolist and isinstance(args[0], View):  # torchax has this only for whole tensors
            return args[0].jax().tolist()
        kwargs = kwargs or {}
        # torchax computes some functions whole, which would hide their ops from a later mode such as `bit_exact`.
        is_watched = _thread.is_on and torch._C._len_torch_dispatch_stack() > 1
        if is_watched and op in _MADE_ON_THE_HOST and str(kwargs.get("device")).startswith("jax"):
            return super().__torch_function__(torch.Tensor.to, (), (op(*args, **kwargs | {"device": "cpu"}), "jax"))
        if _thread.is_on and not (is_watched and op in (*_MADE_ON_THE_HOST, *_COMPOSITES)):
            return super().__torch_function__(op, types, args, kwargs)
        return op(*args, **kwargs)


class _DispatchMode(XLADispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype and hasattr(args[0], "jax"):  # torchax would take the dtype for a shape
            return _env.j2t_iso(args[0].jax().view(t2j_dtype(args[1])))
        # A later mode's own ops arrive whole. torchax gets some of those wrong, and their parts right.
        if _thread.is_on and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        # torchax would put a new tensor on its device even if the host is asked for, which breaks `deepcopy`.
        is_for_host = str((kwargs or {}).get("device")) == "cpu" and not any(map(torch.is_tensor, args))
        if _thread.is_on and not is_for_host:
            return super().__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **(kwargs or {}))


@contextmanager
def switch(on: bool) -> Iterator[None]:
    """Turn torchax on or off for this thread. The innermost of these contexts decides."""
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "is_on", _thread.is_on)
        if on and not _thread.has_modes:
            stack.callback(setattr, _thread, "has_modes", False)
            stack.enter_context(_DispatchMode(_env))
            stack.enter_context(_FunctionMode(_env))
            _thread.has_modes = True
        _thread.is_on = on
        yield


def get_key() -> torch.Tensor:
    """The state of torchax's random ops, as a tensor on the host."""
    return torch.from_numpy(np.array(jax.random.key_data(_env.prng_key), dtype=np.int64))


def set_key(key: torch.Tensor) -> None:
    _env.prng_key = jax.random.wrap_key_data(np.array(key.tolist(), dtype=np.uint32))


def seed(value: int) -> None:
    _env.prng_key = jax.random.key(value % 2**63)
