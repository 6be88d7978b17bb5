"""The trial that comes before joining: does a denoiser compute each row of a batch independently of the others?

It runs for each new shape, and costs about as much as one step of a batch of 8.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from omni_core.sdk import QuantizedWeight, TrialError, record_fast_path, trial_failure
from omni_diffusers.batching.arguments import ArgumentPath, are_equal, cloned, tensors_in
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.batching.joining import JoinableCall, forward_joined

_MAX_CACHED_SIGNATURES = 256
_TF32_EPSILON = 2**-10


def record_joining(why_off: str | None) -> None:
    """Record in `result.fast_paths` that calls have been joined, or why this model's calls cannot be."""
    record_fast_path("joined denoiser calls", why_off, logging.INFO)


@dataclass(frozen=True)
class _TrialResult:
    """What the trials have shown about the calls of one signature."""

    is_safe: bool
    varied_paths: frozenset[ArgumentPath]  # the arguments that differed in them


class JoinCheck:
    """Says whether calls may be joined. It runs the trial for new kinds of call, and remembers the answer."""

    def __init__(self, allow_tf32: bool) -> None:
        self._allow_tf32 = allow_tf32
        self._results: dict[Hashable, _TrialResult] = {}  # by signature

    def allows(self, calls: Sequence[JoinableCall]) -> bool:
        """Whether each of these calls, which have one signature, gets from a joined pass what it would get alone."""
        return all(self._allows_pair(calls[0], other) for other in calls[1:])

    def _allows_pair(self, first: JoinableCall, second: JoinableCall) -> bool:
        known = self._results.get(first.signature)
        if known and not known.is_safe:
            return False

        # A trial says nothing about an argument that was the same in both its calls.
        tested_paths = known.varied_paths if known else frozenset()
        untested_paths = set()
        for path, leaf in first.batched.items():
            if path not in tested_paths and not are_equal(leaf, second.batched[path]):
                untested_paths.add(path)
        if known and not untested_paths:
            return True

        # A failure alone is that job's own, and says nothing about the model, so these calls are outside the trial.
        calls = [first.call, second.call]
        copies = [cloned(call.arguments) for call in calls]
        alone = tensors_in([call.forward(arguments) for call, arguments in zip(calls, copies, strict=True)])
        if not all(tensor.isfinite().all() for tensor in alone):
            return False
        if are_equal(copies, [call.arguments for call in calls]):
            failure = trial_failure(lambda: self._compare_joined(first, second, alone), together=True)
        else:  # it fills a cache, so it must see its own tensors, once
            failure = "the denoiser changes its arguments"
        if failure:
            record_joining(failure)
        if len(self._results) >= _MAX_CACHED_SIGNATURES:
            self._results.clear()
        self._results[first.signature] = _TrialResult(failure is None, tested_paths | untested_paths)
        return failure is None

    def _compare_joined(self, first: JoinableCall, second: JoinableCall, alone: list[torch.Tensor]) -> None:
        """Run two calls joined with each other, and each joined with itself. `alone` has their outputs alone.

        Each must get the same bits whichever neighbour it has, and nearly what it gets alone.
        """
        beside_other = tensors_in(forward_joined([first, second]))
        beside_itself = tensors_in(forward_joined([first, first])[0]) + tensors_in(forward_joined([second, second])[1])
        for joined, doubled, single in zip(beside_other, beside_itself, alone, strict=True):
            if not torch.equal(joined, doubled):
                raise TrialError("a row's output depends on the other rows of its batch")
            if not self._is_close(joined, single, first.call):
                raise TrialError("a row's output in a batch differs from its output alone")

    def _is_close(self, joined: torch.Tensor, single: torch.Tensor, call: DenoiserCall) -> bool:
        """Whether two outputs agree, with room for the different rounding of another batch size."""
        if joined.shape != single.shape:
            return False
        epsilon = torch.finfo(QuantizedWeight.precision_of(call.module, call.autocast or single.dtype)).eps
        if self._allow_tf32:  # the tensors say float32, but their products are rounded to 10 bits
            epsilon = max(epsilon, _TF32_EPSILON)
        tolerance = max(1e-4, 8 * epsilon)
        return bool((joined - single).float().norm() <= tolerance * single.float().norm())
