"""Sends the random draws of code that we did not write to a request's noise source."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni_core.noise import NoiseSource
from omni_core.platform import Platform
from omni_core.sdk.private_generator import PrivateGenerator, seeding_privately
from omni_core.sdk.random_ops import may_draw

Op = Callable[..., Tensor]

_FACTORIES = {torch.randn, torch.rand, torch.randint, torch.randperm}
_LIKES: dict[Op, Op] = {torch.randn_like: torch.randn, torch.rand_like: torch.rand, torch.randint_like: torch.randint}
_FILL_NAMES = "normal_ uniform_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_"
_IN_PLACE = {getattr(torch.Tensor, name) for name in _FILL_NAMES.split()}
_SAMPLERS = {torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, torch.binomial, torch._standard_gamma}
_DRAWS = _FACTORIES | set(_LIKES) | _IN_PLACE | _SAMPLERS | {torch.Tensor.bernoulli, torch.Tensor.multinomial}
_UNSEEN_SOURCE = "torch's global generator"
_global_rng_lock = threading.RLock()  # the global generators are shared by every engine in the process


def global_rng_state(platform: Platform, index: int) -> list[torch.Tensor]:
    """The state of torch's global generators, read while no `NoiseScope` on another thread has swapped in its own."""
    with _global_rng_lock:
        return platform.get_rng_state(index)


class NoiseScope(TorchFunctionMode):
    """Holds one request's randomness. Give `generator` to the library, and call the library inside this context."""

    def __init__(
        self, source: NoiseSource, seed: int, platform: Platform, index: int, on_draw: Callable[[Tensor], Tensor]
    ) -> None:
        """`on_draw` sees each draw, and returns the values to use. It is how probes get to see the noise."""
        super().__init__()
        self.source = source
        self.generator = torch.Generator().manual_seed(seed)  # a marker: draws that name it go to the source
        self.untracked_sources: set[str] = set()  # where noise came from, other than the source
        self._platform = platform
        self._index = index
        self._on_draw = on_draw
        # A draw inside an op, such as dropout, cannot go to the source. It gets stand-ins for the global generators.
        self._unseen_seed = seed ^ 0x5EED5EED  # not the source's own numbers a second time
        self._host_generator = torch.Generator().manual_seed(self._unseen_seed)
        self._states: list[Tensor] = []  # for ops that take no generator, in the form of `Platform.get_rng_state`

    def own_global_state(self) -> AbstractContextManager[None]:
        """A context for the thread that calls the library, in which `torch.manual_seed` affects only this request."""
        return seeding_privately(self._host_generator)

    def warnings(self) -> list[str]:
        """A line for `Output.warnings` about each of the `untracked_sources`."""
        return [
            f"some noise came from {other}, not from {self.source.name!r}: it may differ on another device"
            for other in sorted(self.untracked_sources)
        ]

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in _DRAWS:
            if may_draw(op, args, kwargs):
                return self._draw_inside(op, args, kwargs)
            return op(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and generator is not self.generator:
            self.untracked_sources.add("a generator that the model's library made")
            return op(*args, **kwargs)

        out = args[0] if op in _IN_PLACE else kwargs.get("out")
        draw_kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "out")}
        drawn = self._on_draw(self._draw(op, args, draw_kwargs))
        if out is None:
            return drawn
        return out.resize_as_(drawn).copy_(drawn)

    def _draw_inside(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Call a function that draws inside itself, on this request's stand-ins for the global generators."""
        before = self._host_generator.get_state()
        with PrivateGenerator(self._host_generator, self._swapped_generator):
            result = op(*args, **kwargs)
        if not torch.equal(before, self._host_generator.get_state()):
            self.untracked_sources.add(_UNSEEN_SOURCE)
        return result

    @contextmanager
    def _swapped_generator(self, device: torch.device) -> Iterator[None]:
        """Swap in this request's state of one global generator, for one op that takes none, such as a GPU's dropout."""
        platform = self._platform
        with _global_rng_lock:
            if not self._states:
                outside = platform.get_rng_state(self._index)
                platform.seed_rng(self._index, self._unseen_seed)
                self._states = platform.get_rng_state(self._index)
                platform.set_rng_state(self._index, outside)
            has_own_generator = device.type != "cpu" and len(self._states) > 1
            part = slice(1, None) if has_own_generator else slice(1)
            before = self._states[part]
            outside = self._exchange_states(part, before)
            try:
                yield
            finally:
                self._states[part] = self._exchange_states(part, outside)
                if not all(map(torch.equal, before, self._states[part])):
                    self.untracked_sources.add(_UNSEEN_SOURCE)

    def _exchange_states(self, part: slice, states: list[Tensor]) -> list[Tensor]:
        """Give some of the global generators these states, and return those that they had."""
        all_states = self._platform.get_rng_state(self._index)
        replaced = all_states[part]
        all_states[part] = states
        self._platform.set_rng_state(self._index, all_states)
        return replaced

    def _draw(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Take from the source what a call of a torch function would have drawn, in the same dtype and place."""
        # The first tensor among the arguments, if there is one, gives the default dtype and device.
        like = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        defaults = like
        if defaults is None:
            defaults = torch.empty(0, device=torch.get_default_device())
        device = kwargs.get("device") or defaults.device
        dtype = kwargs.get("dtype") or defaults.dtype

        # A picture's layout depends on the device's kernels, and so must not count. That of a sequence does not.
        is_transposed = defaults.dim() == 3 and not defaults.is_contiguous() and defaults.mT.is_contiguous()
        if op is torch.randn_like and is_transposed:
            return self.source.normal_transposed(tuple(defaults.shape)).to(device, dtype)
        if op in _LIKES:  # rewrite it as the plain function, with the tensor's shape
            bounds: dict[str, Any] = {name: kwargs[name] for name in ("low", "high") if name in kwargs}
            kwargs = {**bounds, "size": defaults.shape, "dtype": dtype}
            args = args[1:]
            op = _LIKES[op]

        if op is torch.randn:
            shape = torch.empty(*args, **{**kwargs, "device": "meta", "pin_memory": False}).shape
            return self.source.randn(shape, kwargs.get("dtype") or torch.get_default_dtype(), device)
        if op is Tensor.normal_:
            given = dict(zip(("mean", "std"), args[1:], strict=False)) | kwargs
            return self._normal(defaults.shape, given.get("mean", 0.0), given.get("std", 1.0), dtype, device)
        if op is torch.normal:
            given = {"std": 1.0} | dict(zip(("mean", "std", "size"), args, strict=False)) | kwargs
            shape = torch.broadcast_shapes(*(getattr(given[name], "shape", ()) for name in ("mean", "std")))
            return self._normal(given.get("size", shape), given["mean"], given["std"], dtype, device)
        if op is torch.rand:
            drawn = self.source.other(op, *args, **{**kwargs, "dtype": torch.float32, "device": device})
            return drawn.to(device, kwargs.get("dtype") or torch.get_default_dtype())
        if op in _FACTORIES or like is None:
            kwargs["device"] = device
        return self.source.other(op, *args, **kwargs).to(device)

    def _normal(
        self, shape: Sequence[int], mean: Tensor | float, std: Tensor | float, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        standard = self.source.randn(shape, torch.promote_types(dtype, torch.float32), device)
        return (standard * std + mean).to(dtype)
