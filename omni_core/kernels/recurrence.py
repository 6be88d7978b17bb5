"""A platform's kernels for layers that keep a state for each sequence. Importing this module loads no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class StateSlots(NamedTuple):
    """Where the states of a packed row are read and written. A span is the run of tokens of one sequence.

    The first four have an int64 for each token. No slot is both read and written in one call, so it can be retried.
    """

    sources: Tensor  # the slot that has the state before the token's span
    places: Tensor  # of the token within its span
    lengths: Tensor  # of the span, at its first token; 0 at the others
    targets: Tensor  # the slot that gets the state after the token; the store's last slot stands for none
    first_tokens: Tensor | None = None  # of the spans; None in a graph, where any token may begin one


class RecurrentKernels(ABC):
    """Computes the two ops of recurrent layers. The runner compares them with plain torch at start-up.

    Each takes `states` of float32, with a slot on its first axis. Neither may wait for the device.
    """

    name: str

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, slots: StateSlots) -> Tensor:
        """A causal convolution of each channel of `x`, which is [tokens, channels]. The result is float32.

        `weight` is [channels, width]. A state is the last inputs, of shape [width - 1, channels].
        """

    @abstractmethod
    def recur(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        """Linear attention in float32, which covers the gated delta rule and Mamba. For each token and head:

            state = exp(decay)[:, None] * state
            state += outer(key, value if beta is None else beta * (value - key @ state))
            output = query @ state

        A state is [heads, key size, value size]. `query` and `key` are [tokens, key heads, key size], where
        neighbouring heads share a key head. `value` is [tokens, heads, value size], `beta` [tokens, heads], and `decay`
        [tokens, heads, 1 or key size].
        """
