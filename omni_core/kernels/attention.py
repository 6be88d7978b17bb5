"""An attention backend is a platform's attention kernel for the text runners. Importing this module loads no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

    from omni_core.kernels.graph_inputs import GraphInputs, PageBuffers

# Takes queries, keys and values, and returns the output. Queries and output have the shape [tokens, heads, head size].
# If its backend `takes_score_changes`, a layer that has any gives its `ScoreChanges` as a fourth argument.
AttentionKernel = Callable[..., "Tensor"]


class AttentionWindow(NamedTuple):
    """Which keys of its own sequence a query sees. The default is causal attention."""

    before: int | None = None  # how many keys before its own; None is all
    after: int | None = 0  # how many keys after its own; None is all
    chunk: int | None = None  # if set, it sees only keys in its own chunk of this many positions, as in Llama 4


class AttentionLayer(NamedTuple):
    """What a kernel must know about a layer. Layers that are equal share one plan."""

    num_heads: int
    num_kv_heads: int
    head_size: int  # of queries and keys
    value_size: int
    dtype: torch.dtype
    scale: float
    window: AttentionWindow


class ScoreChanges(NamedTuple):
    """What some layers do to their attention scores before the softmax."""

    softcap: float | None = None  # a bound on the scores, as in Gemma 2
    sinks: Tensor | None = None  # a further score for each head, which takes weight away from the keys, as in GPT-OSS

    @property
    def is_empty(self) -> bool:
        return self.softcap is None and self.sinks is None


@dataclass(frozen=True)
class AttentionBatch:
    """The sequences of one call. Their queries lie end to end, and each sequence's belong to the last of its keys.

    With a `block_table`, keys and values are the whole KV cache, of shape [pages, page size, heads, head size]. Slots
    past a sequence's length may hold anything, even NaN. With none, they lie end to end, as the queries do.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    first_positions: list[int]  # of each sequence's first key; it is above 0 once a window has dropped pages
    block_table: np.ndarray | None  # int32, [sequences, pages]: each sequence's pages in order, padded with its last
    upload: Callable[[np.ndarray], Tensor]  # copies an array to the device, without waiting if the platform can


def write_to_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`AttentionBackend.write` in plain torch."""
    cache.flatten(0, 1).index_copy_(0, slots, rows)


class AttentionBackend(ABC):
    """Computes attention for many sequences of mixed lengths. The runner compares it with plain torch at start-up."""

    name: str
    page_size = 16  # tokens in one page of the KV cache; a power of two, and at most 256
    takes_score_changes = False  # whether its kernels for a paged cache compute soft caps and sinks

    @abstractmethod
    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        """Build a step's metadata once, and return the kernel that all such layers will call, or None if there is none.

        A step has up to two batches: the sequences that have a single query, and the others. Neither this method nor
        the kernel may wait for the device.
        """

    def graph_buffers(self, inputs: GraphInputs) -> PageBuffers:
        """Make the fixed buffers that the kernels of `plan_graph` read. The runner updates them before each launch."""
        from omni_core.kernels.graph_inputs import PageBuffers

        return PageBuffers(inputs)

    def plan_graph(self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int) -> AttentionKernel | None:
        """Return a kernel for decoding that a device graph can hold, or None if there is none.

        The kernel must read every length and page from the buffers, as their values change after the capture.
        """
        return None

    def plan_row_graph(self, layer: AttentionLayer, starts: Tensor, max_length: int) -> AttentionKernel | None:
        """Return a kernel for an encoder's row of whole texts that a device graph can hold, or None if there is none.

        Text `i` has the tokens from `starts[i]` to `starts[i + 1]`, which are at most `max_length` and may be none.
        The kernel must read that tensor of int32 on the device, as its values change after the capture.
        """
        return None

    def write(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Store a layer's new keys or values, of shape [tokens, heads, size], in their cache.

        Slot `s` is place `s % page_size` of page `s // page_size`.
        """
        write_to_slots(cache, slots, rows)

    def context(self) -> AbstractContextManager[object]:
        """A context in which a text model runs, whichever kernel computes its attention."""
        return nullcontext()
