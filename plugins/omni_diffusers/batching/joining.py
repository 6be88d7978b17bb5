"""Joins the denoiser calls of several jobs into one forward pass, and splits its output among them."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from omni_diffusers.batching.arguments import ArgumentPath, Leaves, are_equal, flatten, is_plain, tensors_in, unflatten
from omni_diffusers.batching.denoiser_call import DenoiserCall

_TIMESTEP: ArgumentPath = ("timestep",)


class JoinableCall:
    """A denoiser call whose arguments are sorted into those that carry the batch and those that all its rows share."""

    def __init__(self, call: DenoiserCall, batched_paths: frozenset[ArgumentPath]) -> None:
        self.call = call
        leaves = flatten(call.arguments, keep_whole=batched_paths)
        self.batched: Leaves = {
            path: leaf for path, leaf in leaves.items() if path in batched_paths and leaf is not None
        }
        self.num_rows = self._count_rows()
        self._give_each_row_a_timestep(leaves.get(_TIMESTEP))
        self.shared: Leaves = {path: leaf for path, leaf in leaves.items() if path not in self.batched}
        forms = tuple((path, _form_of(leaf)) for path, leaf in leaves.items())
        self.signature: Hashable = (call.module, call.autocast, self.num_rows, forms)

    def can_join(self, other: "JoinableCall") -> bool:
        """Whether the two calls differ only in the values of their batched arguments.

        Equal shapes are not enough: portrait and landscape differ only in the values of their position ids.
        """
        return self.num_rows > 0 and self.signature == other.signature and are_equal(self.shared, other.shared)

    def _count_rows(self) -> int:
        """The length of the batched arguments, or 0 for a call that can never be joined."""
        lengths = {len(leaf) for leaf in self.batched.values()}
        if len(lengths) == 1 and is_plain(self.call.arguments):
            return lengths.pop()
        return 0

    def _give_each_row_a_timestep(self, timestep: object) -> None:
        """Turn one timestep for the whole call into one for each row, so that jobs at different steps can join."""
        if _TIMESTEP in self.batched or not isinstance(timestep, torch.Tensor) or timestep.numel() != 1:
            return
        # A single number may stay on the host, but one for each row must be where the rows are.
        rows = tensors_in(self.batched)
        if rows:
            timestep = timestep.to(rows[0].device)
        self.batched[_TIMESTEP] = timestep.reshape(1).expand(self.num_rows)


def _form_of(leaf: object) -> object:
    """What two arguments must have in common, whatever their values, to go in one forward pass."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return type(leaf)


def forward_joined(calls: Sequence[JoinableCall]) -> list[object]:
    """Make one forward pass for calls that can join, and return the output of each."""
    return split_output(join(calls).forward(), len(calls), calls[0].num_rows)


def join(calls: Sequence[JoinableCall]) -> DenoiserCall:
    """One call that has the rows of all these, which can join."""
    first = calls[0]
    joined: Leaves = {}
    for path, leaf in first.batched.items():
        parts = [call.batched[path] for call in calls]
        if isinstance(leaf, torch.Tensor):
            joined[path] = torch.cat(parts)
        else:
            joined[path] = type(leaf)(itertools.chain.from_iterable(parts))
    return replace(first.call, arguments=unflatten(first.call.arguments, first.shared | joined))


def split_output(output: object, num_calls: int, rows_per_call: int) -> list[object]:
    """Divide the output of a joined call among the calls that it was made of."""
    leaves, structure = tree_flatten(output)
    num_rows = num_calls * rows_per_call
    if any(leaf is not None and len(leaf) != num_rows for leaf in leaves):
        raise ValueError("the denoiser's output does not have a row for each row of its input")
    outputs = []
    for start in range(0, num_rows, rows_per_call):
        own_leaves = [_copy_rows(leaf, start, rows_per_call) for leaf in leaves]
        outputs.append(tree_unflatten(own_leaves, structure))
    return outputs


def _copy_rows(tensor: torch.Tensor | None, start: int, count: int) -> torch.Tensor | None:
    if tensor is None:
        return None
    return tensor[start : start + count].clone()  # a view would keep the whole batch in memory
