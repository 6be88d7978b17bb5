"""The decoder for a vision model whose text can be packed, and whose pictures cannot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_transformers.attention.packing import Span
from omni_transformers.decoding.packed_decoder import PackedDecoder
from omni_transformers.decoding.plain_decoder import PlainDecoder
from omni_transformers.trials import StockAttention


class MixedDecoder:
    """A `Decoder` that sends each sequence with pictures down the plain path, and packs the others."""

    supports_chunks = True

    def __init__(self, packed: PackedDecoder, plain: PlainDecoder, stock_attention: StockAttention) -> None:
        self.cache_tokens = packed.cache_tokens
        self.packed = packed
        self._plain = plain
        self._stock_attention = stock_attention

    def forward(self, spans: Sequence[Span], incoming: Tensor | None = None, allow_graphs: bool = False) -> Tensor:
        texts = [span for span in spans if span.pictures is None]
        if len(texts) == len(spans):
            return self.packed.forward(spans, incoming, allow_graphs)

        rows: dict[int, Tensor] = {}
        if texts:
            logits = self.packed.forward(texts, incoming, allow_graphs)
            rows.update(zip([span.ticket for span in texts], logits, strict=True))
        others = [span for span in spans if span.pictures]
        with self._stock_attention():
            rows.update(zip([span.ticket for span in others], self._plain.forward(others), strict=True))
        return torch.stack([rows[span.ticket] for span in spans])

    def cache_share(self, ticket: int) -> int:
        return self._plain.cache_share(ticket) + self.packed.cache_share(ticket)  # only one of them knows it

    def release(self, ticket: int) -> None:
        self._plain.release(ticket)
        self.packed.release(ticket)
