"""The penalties and `logit_bias`. Tokens are counted on the device, so a step need not wait for the one before."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni_core.sdk import Transfers
from omni_transformers.sampling.columns import SamplingBatch
from omni_transformers.sampling.state import SamplingRow, SamplingState

PENALTY_FEATURES = frozenset({"repetition", "offsets"})
_IN_PROMPT = 0.5  # added to a token's count, since only `repetition_penalty` heeds the prompt


class Penalties:
    """Gives each sequence that has penalties a slot, with a count and a bias for every token. Slot 0 has zeros."""

    def __init__(self, num_logits: int, transfers: Transfers) -> None:
        self._num_logits = num_logits
        self._slot_size = 2 * num_logits
        self._transfers = transfers
        self._table: Tensor | None = None  # flat: each slot's counts, and then its biases
        self._slots: dict[SamplingState, int] = {}
        self._num_counted: dict[SamplingState, int] = {}  # the tokens in its slot, once queued work is done

    def columns_of(self, row: SamplingRow) -> tuple[int, int, int]:
        """Make a row's slot ready for a step, and return its `penalty_slot`, `counts_newest` and `newest_token`."""
        state = row.state
        if PENALTY_FEATURES.isdisjoint(state.features):
            return 0, 0, 0
        length = len(row.sequence) + row.is_ahead
        num_earlier = max(length - 1, state.prompt_length)
        if self._num_counted.pop(state, None) != num_earlier:  # it is new, or a step is being taken again
            self._fill_slot(state, row.sequence[:num_earlier])
        self._num_counted[state] = length
        return self._slots[state], length - num_earlier, row.sequence[-1]

    def release(self, state: SamplingState) -> None:
        self._slots.pop(state, None)
        self._num_counted.pop(state, None)
        if not self._slots:
            self._table = None

    def count_newest(self, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
        """Count each row's newest token, and return the rows' counts and biases."""
        assert self._table is not None
        slots, counts_newest = batch.ints.penalty_slot[:, 0], batch.ints.counts_newest[:, 0]
        cells = slots * self._slot_size + batch.ints.newest_token[:, 0] * counts_newest
        self._table.index_copy_(0, cells, self._table.index_select(0, cells) + counts_newest.float())
        counts, biases = self._table.view(-1, 2, self._num_logits).index_select(0, slots).unbind(1)
        return counts, biases

    def _fill_slot(self, state: SamplingState, sequence: Sequence[int]) -> None:
        if state not in self._slots:
            self._slots[state] = min(set(range(1, len(self._slots) + 2)) - set(self._slots.values()))
        start = self._slots[state] * self._slot_size
        if self._table is None or len(self._table) <= start:
            table = torch.zeros(2 * start, dtype=torch.float32, device=self._transfers.device)
            if self._table is not None:
                table[: len(self._table)].copy_(self._table)
            self._table = table
        values = self._transfers.upload(self._slot_values(state, np.array(sequence, dtype=np.int64)))
        self._table[start : start + self._slot_size].copy_(values)

    def _slot_values(self, state: SamplingState, tokens: np.ndarray) -> np.ndarray:
        counts, biases = values = np.zeros((2, self._num_logits), np.float32)
        prompt, reply = np.split(tokens, [state.prompt_length])
        # Some models read more tokens than they have logits for.
        counts[prompt[prompt < self._num_logits]] = _IN_PROMPT
        np.add.at(counts, reply[reply < self._num_logits], 1)
        if state.logit_bias:
            has_logit = state.logit_bias.ids < self._num_logits
            biases[state.logit_bias.ids[has_logit]] = state.logit_bias.values[has_logit]
        return values.ravel()


def apply_repetition_penalty(scores: Tensor, counts: Tensor, batch: SamplingBatch) -> Tensor:
    penalty = batch.floats.repetition_penalty
    return torch.where(counts > 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def apply_offsets(scores: Tensor, counts: Tensor, biases: Tensor, batch: SamplingBatch) -> Tensor:
    """Add `logit_bias`, and take away OpenAI's two penalties."""
    in_reply = counts.floor()
    penalty = in_reply.clamp_max(1) * batch.floats.presence_penalty + in_reply * batch.floats.frequency_penalty
    return scores + (biases - penalty)
