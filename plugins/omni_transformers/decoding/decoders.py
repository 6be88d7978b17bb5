"""The interface of a decoder, which gets each sequence's next logits from a causal language model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from omni_transformers.attention.packing import Span
from omni_transformers.decoding.packed_decoder import PackedDecoder


class Decoder(Protocol):
    """Runs a language model, or a stage of it, on spans of sequences, and remembers each sequence's past."""

    supports_chunks: bool  # whether a prompt may be prefilled in several spans
    cache_tokens: int | None  # how many tokens its cache can hold, or None if the cache does not grow with them

    @property
    def packed(self) -> PackedDecoder | None:
        """The part of it that has a paged cache, and may have graphs."""

    def forward(self, spans: Sequence[Span], incoming: Tensor | None = None, allow_graphs: bool = False) -> Tensor:
        """Compute the spans, and return for each the logits of the token after it. A span may be retried.

        A span that `needs_prompt_logprobs` comes alone, and gets the logits after each of its tokens. With
        `allow_graphs`, the spans must be in the order of a `PackedRow`.

        In a pipeline, `incoming` has the hidden states from the stage before, and any stage but the last returns its
        own. The next call may overwrite the result. If the cache has no room, this raises `CacheFullError`.
        """

    def cache_share(self, ticket: int) -> int:
        """How many tokens' worth of the cache a sequence holds."""

    def release(self, ticket: int) -> None:
        """Forget a sequence, if it is known."""
