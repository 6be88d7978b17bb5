"""Lays the new tokens of several sequences end to end in one row, so that a batch needs no padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_core import Lora
from omni_transformers.vision.inputs import PictureInputs


class Span(NamedTuple):
    """The part of one sequence that a step computes: `tokens[start:end]`."""

    ticket: int
    start: int
    end: int
    tokens: Sequence[int]  # the whole sequence so far
    prompt_length: int = 0
    needs_prompt_logprobs: bool = False  # if so, it gets every token's logits, in a pass of its own
    pictures: PictureInputs | None = None  # of the prompt
    token_types: Sequence[int] | None = None  # for an encoder that tells the two texts of a pair apart
    loras: Sequence[Lora] = ()
    # For recurrent layers, whose states are otherwise kept only at the span's two ends.
    rewinds_to: int | None = None  # the sequence may later go back to any position from this one on
    checkpoints: Sequence[int] = ()  # positions whose states other prompts are likely to want

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


class PackedRow:
    """Where each span lies in the row.

    The spans are sorted by their size, and then by their sequence's length. So the single tokens of decoding
    come first, and spans that can share a call of attention are neighbours.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: (span.num_tokens, span.end))
        self.token_ids: list[int] = []
        self.slices: dict[int, slice] = {}  # by ticket
        for span in self.spans:
            offset = len(self.token_ids)
            self.token_ids += span.tokens[span.start : span.end]
            self.slices[span.ticket] = slice(offset, offset + span.num_tokens)

    def positions(self) -> np.ndarray:
        """Return the position of each token of the row within its own sequence."""
        return np.concatenate([np.arange(span.start, span.end) for span in self.spans])
