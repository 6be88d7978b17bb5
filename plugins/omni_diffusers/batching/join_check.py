"""Finds out by experiment whether a denoiser computes each row of a batch independently of the others."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from omni_core import Platform
from omni_diffusers.batching.arguments import ArgumentPath, are_equal, cloned, tensors_in
from omni_diffusers.batching.joining import JoinableCall, forward_joined

_MAX_SIGNATURES = 256  # that are remembered
_TF32_EPSILON = 2**-10


@dataclass(frozen=True)
class _Finding:
    """What the experiments have shown about the calls of one signature."""

    is_safe: bool
    varied_paths: frozenset[ArgumentPath] = field(default_factory=frozenset)  # the arguments that differed in them


class JoinCheck:
    """Says whether calls may be joined. It runs the experiment for new kinds of call, and remembers the answer."""

    def __init__(self, platform: Platform, allow_tf32: bool) -> None:
        self._platform = platform
        self._allow_tf32 = allow_tf32
        self._findings: dict[Hashable, _Finding] = {}  # by signature

    def allows(self, calls: Sequence[JoinableCall]) -> bool:
        """Whether each of these calls, which have one signature, gets from a joined pass what it would get alone."""
        return all(self._allows_pair(calls[0], other) for other in calls[1:])

    def _allows_pair(self, first: JoinableCall, second: JoinableCall) -> bool:
        finding = self._findings.get(first.signature)
        if finding and not finding.is_safe:
            return False

        # An experiment says nothing about an argument that was the same in both its calls.
        tested_paths = finding.varied_paths if finding else frozenset()
        untested_paths = set()
        for path, leaf in first.batched.items():
            if path not in tested_paths and not are_equal(leaf, second.batched[path]):
                untested_paths.add(path)
        if finding and not untested_paths:
            return True

        is_safe = self._rows_are_independent(first, second)
        if is_safe is None:
            return False
        if len(self._findings) >= _MAX_SIGNATURES:
            self._findings.clear()
        self._findings[first.signature] = _Finding(is_safe, tested_paths | untested_paths)
        return is_safe

    def _rows_are_independent(self, first: JoinableCall, second: JoinableCall) -> bool | None:
        """Run two calls alone, joined, and each joined with itself. None means that one is broken even alone.

        Each must get the same bits whichever neighbour it has, and nearly what it gets alone.
        """
        alone = []
        for call in (first.call, second.call):
            arguments = cloned(call.arguments)
            outputs = tensors_in(call.forward(arguments))
            if not all(tensor.isfinite().all() for tensor in outputs):
                return None
            if not are_equal(arguments, call.arguments):  # it fills a cache, so it must see its own tensors, once
                return False
            alone += outputs

        try:
            beside_other = tensors_in(forward_joined([first, second]))
            beside_itself = tensors_in(forward_joined([first, first])[0])
            beside_itself += tensors_in(forward_joined([second, second])[1])
        except Exception as error:
            if self._platform.translate_error(error):  # the device's trouble says nothing about the model
                raise
            return False

        for joined, doubled, single in zip(beside_other, beside_itself, alone, strict=True):
            if not torch.equal(joined, doubled) or not self._is_close(joined, single, first.call.autocast):
                return False
        return True

    def _is_close(self, joined: torch.Tensor, single: torch.Tensor, autocast: torch.dtype | None) -> bool:
        """Whether two outputs agree, with room for the different rounding of another batch size."""
        if joined.shape != single.shape:
            return False
        epsilon = torch.finfo(autocast or single.dtype).eps
        if self._allow_tf32:  # the tensors say float32, but their products are rounded to 10 bits
            epsilon = max(epsilon, _TF32_EPSILON)
        tolerance = max(1e-4, 8 * epsilon)
        return bool((joined - single).float().norm() <= tolerance * single.float().norm())
