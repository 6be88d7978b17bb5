"""Sends the random draws of code that we did not write to a request's noise source."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from omni_core.noise import NoiseSource
from omni_core.platform import Platform

_FACTORIES = {torch.randn, torch.rand, torch.randint, torch.randperm}
_LIKES: dict[Any, Any] = {torch.randn_like: torch.randn, torch.rand_like: torch.rand, torch.randint_like: torch.randint}
_FILLS = "normal_ uniform_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_"
_IN_PLACE = {getattr(torch.Tensor, name) for name in _FILLS.split()}
_SAMPLERS = {torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, torch.binomial, torch._standard_gamma}
_DRAWS = _FACTORIES | set(_LIKES) | _IN_PLACE | _SAMPLERS | {torch.Tensor.bernoulli, torch.Tensor.multinomial}
_swapping = threading.RLock()  # the global generators are shared by every engine in the process


def global_state(platform: Platform, index: int) -> list[torch.Tensor]:
    with _swapping:
        return platform.get_rng_state(index)


class NoiseScope(TorchFunctionMode):
    """One request's randomness. Give `generator` to the library, and run it under this mode."""

    def __init__(
        self, source: NoiseSource, seed: int, platform: Platform, index: int, on_draw: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.source, self._platform, self._index, self._on_draw = source, platform, index, on_draw
        self.generator = torch.Generator().manual_seed(seed)  # a marker: draws that name it go to the source
        self.strays: set[str] = set()  # where noise came from, other than the source
        self._seed = seed
        self._global_state: list[torch.Tensor] | None = None

    @contextmanager
    def own_global_state(self) -> Iterator[None]:
        """The backstop for draws that the mode cannot see: they get this request's own global generators."""
        platform, index = self._platform, self._index
        with _swapping:
            outside = platform.get_rng_state(index)
            if self._global_state is None:
                platform.seed_rng(index, self._seed ^ 0x5EED5EED)  # not the source's own numbers a second time
            else:
                platform.set_rng_state(index, self._global_state)
            before = platform.get_rng_state(index)
            try:
                yield
            finally:
                self._global_state = platform.get_rng_state(index)
                platform.set_rng_state(index, outside)
                if not all(map(torch.equal, before, self._global_state)):
                    self.strays.add("torch's global generator")

    def warnings(self) -> list[str]:
        return [
            f"some noise came from {stray}, not from {self.source.name!r}: it may differ on another device"
            for stray in sorted(self.strays)
        ]

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in _DRAWS:
            return op(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and generator is not self.generator:
            self.strays.add("a generator that the model's library made")
            return op(*args, **kwargs)
        out = args[0] if op in _IN_PLACE else kwargs.get("out")
        drawn = self._on_draw(self._draw(op, args, {k: v for k, v in kwargs.items() if k not in ("generator", "out")}))
        return drawn if out is None else out.resize_as_(drawn).copy_(drawn)

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        like = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        device = kwargs.get("device") or (torch.get_default_device() if like is None else like.device)
        if op in _LIKES and like is not None:
            dtype = kwargs.get("dtype") or like.dtype
            bounds: dict[str, Any] = {name: kwargs[name] for name in ("low", "high") if name in kwargs}
            op, args, kwargs = _LIKES[op], args[1:], {**bounds, "size": like.shape, "dtype": dtype}
        if op is torch.randn:
            shape = torch.empty(*args, **{**kwargs, "device": "meta", "pin_memory": False}).shape
            return self.source.randn(shape, kwargs.get("dtype") or torch.get_default_dtype(), device)
        if op is torch.Tensor.normal_ and like is not None:
            spread = {"mean": 0.0, "std": 1.0, **dict(zip(("mean", "std"), args[1:], strict=False)), **kwargs}
            return self._normal(like.shape, like.dtype, device, spread)
        if op is torch.normal:
            spread = {"std": 1.0, **dict(zip(("mean", "std", "size"), args, strict=False)), **kwargs}
            shape = torch.broadcast_shapes(*(getattr(spread[name], "shape", ()) for name in ("mean", "std")))
            dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
            return self._normal(spread.get("size", shape), dtype, device, spread)
        if op is torch.rand:
            drawn = self.source.other(op, *args, **{**kwargs, "dtype": torch.float32, "device": device})
            return drawn.to(device, kwargs.get("dtype") or torch.get_default_dtype())
        if op in _FACTORIES or like is None:
            kwargs["device"] = device
        return self.source.other(op, *args, **kwargs).to(device)

    def _normal(self, shape: Any, dtype: torch.dtype, device: Any, spread: dict[str, Any]) -> torch.Tensor:
        unit = self.source.randn(shape, torch.promote_types(dtype, torch.float32), device)
        return (unit * spread["std"] + spread["mean"]).to(dtype)
