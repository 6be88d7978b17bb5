"""Sends the compatible denoiser calls of several requests through one forward pass, once that is shown to be safe."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from omni_core import Platform
from omni_diffusers.batching.arguments import Leaves, Path, cloned, equal, flatten, is_plain, rebuild, tensors_in
from omni_diffusers.run.pausing import Call

_TIMESTEP = ("timestep",)  # many pipelines pass one number, and diffusers' models also take one for each row
_REMEMBERED_SIGNATURES = 256
_TF32_EPSILON = 2**-10


class Joinable:
    """A call, split into the arguments that carry the batch and those that all its rows share."""

    def __init__(self, call: Call, batched: frozenset[Path]) -> None:
        self.call = call
        leaves = flatten(call.arguments, batched)
        self.own: Leaves = {path: leaf for path, leaf in leaves.items() if path in batched and leaf is not None}
        counts = {len(leaf) for leaf in self.own.values()}
        self.rows = counts.pop() if len(counts) == 1 and is_plain(call.arguments) else 0  # 0 never joins
        timestep = leaves.get(_TIMESTEP)
        if _TIMESTEP not in self.own and isinstance(timestep, torch.Tensor) and timestep.numel() == 1:
            # A lone number may stay on the host, but one for each row must be where the rows are.
            device = next(iter(tensors_in(self.own)), timestep).device
            self.own[_TIMESTEP] = timestep.to(device).reshape(1).expand(self.rows)
        self.shared: Leaves = {path: leaf for path, leaf in leaves.items() if path not in self.own}
        outline = tuple(
            (path, (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else type(leaf))
            for path, leaf in leaves.items()
        )
        self.signature: Any = (call.module, call.autocast, self.rows, outline)

    def matches(self, other: "Joinable") -> bool:
        """Equal shapes are not enough: portrait and landscape differ only in the values of their position ids."""
        return self.rows > 0 and self.signature == other.signature and equal(self.shared, other.shared)


def forward_joined(calls: Sequence[Joinable]) -> list[Any]:
    first, joined = calls[0], {}
    for path, leaf in first.own.items():
        parts = [call.own[path] for call in calls]
        joined[path] = torch.cat(parts) if isinstance(leaf, torch.Tensor) else type(leaf)(itertools.chain(*parts))
    outputs, structure = tree_flatten(first.call.forward(rebuild(first.call.arguments, first.shared | joined)))
    if not all(leaf is None or len(leaf) == first.rows * len(calls) for leaf in outputs):
        raise ValueError("the denoiser's output does not have a row for each row of its input")
    return [  # cloned, since a slice would pin the whole batch
        tree_unflatten([leaf if leaf is None else leaf[row : row + first.rows].clone() for leaf in outputs], structure)
        for row in range(0, first.rows * len(calls), first.rows)
    ]


class JoinCheck:
    """Finds out by experiment whether a model treats its rows apart, and remembers the answer for each signature."""

    def __init__(self, platform: Platform, allow_tf32: bool) -> None:
        self._platform, self._allow_tf32 = platform, allow_tf32
        self._varied: dict[Hashable, set[Path] | None] = {}  # arguments that differed in a check; None: it failed

    def allows(self, calls: Sequence[Joinable]) -> bool:
        first = calls[0]
        for other in calls[1:]:
            varied = self._varied.get(first.signature, set())
            if varied is None:
                return False
            # A check says nothing of an argument that was the same in both calls.
            fresh = {path for path in first.own if path not in varied and not equal(first.own[path], other.own[path])}
            if varied and not fresh:
                continue
            verdict = self._rows_are_independent(first, other)
            if verdict is not None:
                if len(self._varied) >= _REMEMBERED_SIGNATURES:
                    self._varied.clear()
                self._varied[first.signature] = varied | fresh | {()} if verdict else None
            if not verdict:
                return False
        return True

    def _rows_are_independent(self, a: Joinable, b: Joinable) -> bool | None:
        """None if these calls cannot tell, because one of them is broken by itself."""
        alone = []
        for call in (a.call, b.call):
            arguments = cloned(call.arguments)
            outputs = tensors_in(call.forward(arguments))
            if not all(tensor.isfinite().all() for tensor in outputs):
                return None
            if not equal(arguments, call.arguments):  # it fills a cache, so it must see its own tensors, once
                return False
            alone += outputs
        try:
            mixed = tensors_in(forward_joined([a, b]))
            beside_itself = tensors_in([forward_joined([a, a])[0], forward_joined([b, b])[1]])
        except Exception as error:
            if self._platform.translate_error(error):  # the device's trouble, not the model's
                raise
            return False
        return all(
            torch.equal(joined, twin) and self._close(joined, solo, a.call.autocast)
            for joined, twin, solo in zip(mixed, beside_itself, alone, strict=True)
        )

    def _close(self, joined: torch.Tensor, solo: torch.Tensor, autocast: torch.dtype | None) -> bool:
        """Loosely, since another batch size rounds differently."""
        epsilon = torch.finfo(autocast or solo.dtype).eps
        if self._allow_tf32:  # the tensors say float32, but their products are rounded to 10 bits
            epsilon = max(epsilon, _TF32_EPSILON)
        tolerance = max(1e-4, 8 * epsilon)
        return joined.shape == solo.shape and bool((joined - solo).float().norm() <= tolerance * solo.float().norm())
