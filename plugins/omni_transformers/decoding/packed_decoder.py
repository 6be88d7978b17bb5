"""The fast decoder: all spans go through the model in one pass, and share one paged KV cache."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from omni_core import AttentionLayer, RunnerSpec, ScoreChanges
from omni_core.sdk import Transfers
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.long_rope import rope_threshold
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.attention.pass_attention import PassAttention, row_attention
from omni_transformers.cache.kv_cache import CacheSize, KvCache
from omni_transformers.cache.state_cache import NUM_STATE_COLUMNS
from omni_transformers.decoding.graphs import StepGraphs
from omni_transformers.decoding.step import DecodingStep, trial_step
from omni_transformers.decoding.step_buffers import StepModel
from omni_transformers.limits import DEFAULT_MAX_MODEL_LEN, context_length
from omni_transformers.model.stages import ModelStage
from omni_transformers.recurrent.kernel_choice import Recurrence, describe_call
from omni_transformers.recurrent.layers import mixing
from omni_transformers.vision.embeddings import PictureEmbeddings

_MAX_REPEATED_KEYS = 2**17  # in a decoding step, each token of a prompt loads the prompt's keys for itself


class MixingLayers(NamedTuple):
    """The calls that mix tokens in one pass through a model, in their order."""

    attention: list[AttentionLayer]
    recurrence: Recurrence

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        return [call.state_shape for call in self.recurrence.calls]


def find_mixing_layers(model: PackedModel, tokens: list[int], spec: RunnerSpec) -> MixingLayers:
    """Run the model on a few tokens, and note what each call of attention and of a recurrent op looks like."""
    layers = []
    calls = []

    def note_attention(number: int, layer: AttentionLayer, query: Tensor, *others: object) -> Tensor:
        layers.append(layer)
        return query.new_zeros((len(query), layer.num_heads, layer.value_size))

    def note_recurrence(op: str, state_shape: tuple[int, ...], inputs: list[Any]) -> Tensor:
        calls.append(describe_call(op, state_shape, inputs))
        return inputs[0 if op == "convolve" else 2].float()

    inputs = Transfers(spec).upload(np.array([tokens, range(len(tokens))], dtype=np.int64))
    with mixing(note_recurrence):
        model.run(inputs[:1], inputs[1:], note_attention, logits_to_keep=0)
    return MixingLayers(layers, Recurrence(calls, spec))


class PackedDecoder:
    """A `Decoder` for a model whose attention has been replaced."""

    supports_chunks = True

    def __init__(
        self,
        model: PackedModel,
        stage: ModelStage,
        layers: MixingLayers,
        size: CacheSize,
        backends: Backends,
        spec: RunnerSpec,
    ) -> None:
        self._model = model
        self._stage = stage
        self.backends = backends
        self._transfers = Transfers(spec)
        self._is_on_host = spec.platform.is_host
        self._context_length = context_length(stage.model.config, spec.settings) or DEFAULT_MAX_MODEL_LEN
        self.cache_tokens: int | None = size.tokens
        self.paged_cache = KvCache(layers.attention, size, backends, spec, layers.state_shapes)
        self._recurrence = layers.recurrence
        self._state_columns = slice(2 + len(size.pool_tokens), 2 + len(size.pool_tokens) + NUM_STATE_COLUMNS)
        # A sequence that grows past this length must be computed again, as its rotary frequencies change.
        self.rope_threshold = rope_threshold(stage.model.config, spec.settings)
        self.picture_embeddings: PictureEmbeddings | None = None  # it is set for a model that reads pictures
        self.graphs: StepGraphs | None = None  # they are set once the model is ready to be captured

    @property
    def packed(self) -> "PackedDecoder":
        return self

    @property
    def samples_in_graphs(self) -> bool:
        """Whether its graphs, if it has any, end by sampling tokens."""
        return self.graphs is not None and self.graphs.sampler is not None

    def forward(self, spans: Sequence[Span], incoming: Tensor | None = None, allow_graphs: bool = False) -> Tensor:
        if incoming is not None:
            incoming = self._transfers.upload(incoming)
        if allow_graphs and self.graphs and self.has_graph_for(spans):
            return self.graphs.forward(self.decoding_step(spans, [span.tokens[span.start] for span in spans]), incoming)

        row = PackedRow(spans)
        last_indices = [row.slices[span.ticket].stop - 1 for span in spans]
        every_token = spans[0].needs_prompt_logprobs
        by_graph = allow_graphs and incoming is None and not self._is_on_host and self._fits_graph(row)
        return self._forward_row(row, incoming, None if every_token else last_indices, by_graph)

    def forward_drafts(self, spans: Sequence[Span]) -> Tensor:
        """Return the logits after every token of some short spans, which are in the order of a `PackedRow`."""
        row = PackedRow([span._replace(rewinds_to=span.start) for span in spans])
        return self._forward_row(row, None, None, self._fits_graph(row))

    def _forward_row(self, row: PackedRow, incoming: Tensor | None, wanted: list[int] | None, by_graph: bool) -> Tensor:
        """`wanted` has the tokens of the row that get logits, or is None for all."""
        lengths = [span.num_tokens for span in row.spans]
        positions = row.positions() + np.repeat(self._rope_offsets(row.spans), lengths)
        slots = [*self.paged_cache.reserve(row), *self._reserve_states(row.spans)]
        adapters = np.repeat(self._adapter_columns(row.spans), lengths, axis=1)
        columns = np.vstack([row.token_ids, positions, *slots, adapters]).astype(np.int64)
        logits_to_keep = 0 if wanted is None else self._transfers.upload(np.array(wanted, dtype=np.int64))
        if self.graphs and by_graph:
            pasts = [tables.pasts_by_token(row.spans) for tables in self.paged_cache.tables]
            logits = self.graphs.forward(DecodingStep(columns, pasts))
            return logits.index_select(0, logits_to_keep) if isinstance(logits_to_keep, Tensor) else logits

        attention = row_attention(row, self.paged_cache, self.backends)
        pictures = self.picture_embeddings.in_row(row) if self.picture_embeddings else None
        with pictures or nullcontext():
            on_device = list(self._transfers.upload(columns).unbind())
            return self._run_pass(on_device, incoming, attention, logits_to_keep, columns)

    def cache_share(self, ticket: int) -> int:
        return self.paged_cache.share_of(ticket)

    def release(self, ticket: int) -> None:
        self.paged_cache.release(ticket)
        if self.picture_embeddings:
            self.picture_embeddings.release(ticket)

    def has_graph_for(self, spans: Sequence[Span]) -> bool:
        """Whether every span is one token of text, and a graph has room for them all."""
        for span in spans:
            if span.end - span.start != 1 or span.needs_prompt_logprobs:
                return False
            if span.pictures and (self.picture_embeddings is None or span.start < span.pictures.end):
                return False
        return self.graphs is not None and self.graphs.can_run(len(spans))

    def decoding_step(self, spans: Sequence[Span], token_ids: list[int], is_ahead: bool = False) -> DecodingStep:
        """Find room in the cache for spans of one token each, and return their inputs for a graph."""
        slots = [tables.reserve_tokens(spans, is_ahead) for tables in self.paged_cache.tables]
        positions = [span.start for span in spans] + self._rope_offsets(spans)
        others = [*self._reserve_states(spans, is_ahead), *self._adapter_columns(spans)]
        columns = np.array([token_ids, positions, *slots, *others], np.int64)
        return DecodingStep(columns, [tables.pasts(spans) for tables in self.paged_cache.tables])

    def step_model(self) -> StepModel:
        """Describe the decoding step, for it to be captured."""
        cache = self.paged_cache
        vocab_size = self._stage.model.config.get_text_config().vocab_size
        trial, padding = trial_step(cache.spare_pages(), cache.page_size, vocab_size)
        if cache.states:
            columns = np.tile(np.array(cache.states.padding)[:, None], trial.num_rows)
            trial = trial._replace(columns=np.vstack([trial.columns, columns]))
            padding += cache.states.padding
        if self._stage.adapters:
            columns = self._stage.adapters.columns_of([[lora] for lora in self._stage.adapters.samples(trial.num_rows)])
            trial = trial._replace(columns=np.vstack([trial.columns, columns]))
            padding += [0] * len(columns)
        max_pages = sum(min(ceil(self._context_length / cache.page_size), page) for page in cache.spare_pages())
        return StepModel(self._stage.model, self._run_pass, padding, trial, max_pages, self._stage.sample_input)

    def _rope_offsets(self, spans: Sequence[Span]) -> np.ndarray:
        """What to add to each span's positions, for a long sequence to find its own rotary table."""
        if self.rope_threshold is None:
            return np.zeros(len(spans), np.int64)
        return (np.array([len(span.tokens) for span in spans]) > self.rope_threshold) * self.rope_threshold

    def _reserve_states(self, spans: Sequence[Span], is_ahead: bool = False) -> list[np.ndarray]:
        states = self.paged_cache.states
        return list(states.reserve(spans, is_ahead)) if states else []

    def _adapter_columns(self, spans: Sequence[Span]) -> np.ndarray:
        adapters = self._stage.adapters
        return adapters.columns_of([span.loras for span in spans]) if adapters else np.zeros((0, len(spans)), np.int64)

    def _fits_graph(self, row: PackedRow) -> bool:
        """Whether a graph can compute a row's short spans, as if each of their tokens were being decoded.

        An accelerator is done with so few tokens long before the host could launch the model's kernels one by one.
        """
        if self.graphs is None or not self._stage.is_last or any(span.pictures for span in row.spans):
            return False
        if self.paged_cache.states and not self._recurrence.has_graphs_for_any_row:
            return False
        repeated_keys = sum((span.num_tokens - 1) * span.end for span in row.spans)
        return repeated_keys <= _MAX_REPEATED_KEYS and self.graphs.can_run(len(row.token_ids))

    def _run_pass(
        self,
        columns: list[Tensor],
        incoming: Tensor | None,
        attend: PassAttention,
        logits_to_keep: Tensor | int = 0,
        host_columns: np.ndarray | None = None,
    ) -> Tensor:
        """Run the model's own code on a row. With `logits_to_keep=0`, every token gets logits."""
        ids, positions, *slots = columns
        adapters = self._stage.adapters
        # The compiler would build a block again for a view of another tensor, so a block gets none.
        positions = positions[None].clone()
        if incoming is not None:
            incoming = incoming[None].clone()

        def write_and_attend(
            number: int, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, changes: ScoreChanges
        ) -> Tensor:
            pool = self.paged_cache.pool_number(layer)
            keys, values = self.paged_cache.write(number, slots[pool], key, value)
            return attend(pool, layer, query, keys, values, changes)

        run_model = partial(self._model.run, ids[None], positions, write_and_attend, logits_to_keep=logits_to_keep)
        with ExitStack() as contexts:
            if adapters:
                contexts.enter_context(adapters.switched(columns[-adapters.num_columns :], logits_to_keep))
            if self.paged_cache.states:
                on_host = None if host_columns is None else host_columns[self._state_columns]
                mix = self._recurrence.for_pass(self.paged_cache.states.stores, columns[self._state_columns], on_host)
                contexts.enter_context(mixing(mix))
            return self._stage.run(lambda: run_model().logits, incoming)[0]
