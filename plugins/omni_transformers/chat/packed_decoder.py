"""The fast decoder: all spans go through the model in one pass, and share one paged KV cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
from torch import Tensor

from omni_core import AttentionLayer, RunnerSpec
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.attention.portable import ScoreChanges
from omni_transformers.attention.row_attention import RowAttention
from omni_transformers.cache.kv_cache import CacheSize, KvCache
from omni_transformers.chat.stages import ModelStage
from omni_transformers.replay.steps import AttendToPages, ReplayedSteps
from omni_transformers.transfers import Transfers
from omni_transformers.vision.embeddings import PictureEmbeddings


def attention_layers(model: PackedModel, tokens: list[int], transfers: Transfers) -> list[AttentionLayer]:
    """Run the model on a few tokens, and return what each call of attention looks like."""
    layers = []

    def note(number: int, layer: AttentionLayer, query: Tensor, *others: object) -> Tensor:
        layers.append(layer)
        return query.new_zeros((len(query), layer.num_heads, layer.value_size))

    inputs = transfers.upload(np.array([tokens, range(len(tokens))], dtype=np.int64))
    model.run(inputs[:1], inputs[1:], note, logits_to_keep=0)
    return layers


class PackedDecoder:
    """A `Decoder` for a model whose attention has been replaced."""

    supports_chunks = True

    def __init__(
        self,
        model: PackedModel,
        stage: ModelStage,
        layers: list[AttentionLayer],
        size: CacheSize,
        backends: Backends,
        spec: RunnerSpec,
    ) -> None:
        self._model = model
        self._stage = stage
        self._backends = backends
        self._transfers = Transfers(spec)
        self.cache_tokens: int | None = size.tokens
        self.paged_cache = KvCache(layers, size, backends.page_size, self._transfers.device)
        self.picture_embeddings: PictureEmbeddings | None = None  # it is set for a model that reads pictures
        padding = [0, 0, *self.paged_cache.spare_slots()]
        self._replayed_steps = ReplayedSteps(self._run_pass, padding, spec, self._transfers)

    def forward(self, spans: Sequence[Span], incoming: Tensor | None = None, may_replay: bool = False) -> Tensor:
        row = PackedRow(spans)
        # Each token has a column: its id, its position, and its slot in each pool of the cache.
        columns = np.vstack([row.token_ids, row.positions(), self.paged_cache.reserve(row)]).astype(np.int64)
        attention = RowAttention(row, self.paged_cache, self._backends, self._transfers)
        last_indices = [row.slices[span.ticket].stop - 1 for span in spans]
        if spans[0].scores_prompt:
            last_indices = list(range(len(row.token_ids)))
        if incoming is not None:
            incoming = self._transfers.upload(incoming)

        pictures = self.picture_embeddings.in_row(row) if self.picture_embeddings else None
        if may_replay and len(row.token_ids) == len(spans) and pictures is None:
            output = self._replayed_steps.run(columns, incoming, attention.attend)
            if output is not None:
                return self._in_order(output, last_indices)
        logits_to_keep = self._transfers.upload(np.array(last_indices, dtype=np.int64))
        with pictures or nullcontext():
            return self._run_pass(self._transfers.upload(columns), incoming, attention.attend, logits_to_keep)

    def cache_share(self, ticket: int) -> int:
        return self.paged_cache.share_of(ticket)

    def release(self, ticket: int) -> None:
        self.paged_cache.release(ticket)
        if self.picture_embeddings:
            self.picture_embeddings.release(ticket)

    def _in_order(self, output: Tensor, indices: list[int]) -> Tensor:
        """Put logits in the order of the spans. Hidden states stay in the order of the row, which all stages share."""
        if not self._stage.is_last or indices == sorted(indices):
            return output
        return output.index_select(0, self._transfers.upload(np.array(indices, dtype=np.int64)))

    def _run_pass(
        self, columns: Tensor, incoming: Tensor | None, attend: AttendToPages, logits_to_keep: Tensor | int = 0
    ) -> Tensor:
        """Run the model's own code on a row. With `logits_to_keep=0`, every token gets logits."""
        slots = columns[2:]

        def write_and_attend(
            number: int, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, changes: ScoreChanges
        ) -> Tensor:
            keys, values = self.paged_cache.write(number, layer, slots, key, value)
            return attend(layer, query, keys, values, changes)

        run_model = partial(self._model.run, columns[:1], columns[1:2], write_and_attend, logits_to_keep=logits_to_keep)
        return self._stage.run(lambda: run_model().logits, None if incoming is None else incoming[None])[0]
