"""Runs the stock Whisper on many recordings at once, with its attention replaced by the platform's paged attention.

A recording is two sequences in the KV cache: its tokens, and its audio. Each new token is a row of a decoding step,
with one query, which sees its tokens so far in self-attention and all of its audio in cross-attention.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from omni_core import AttentionBatch, AttentionLayer, RunnerSpec, ScoreChanges
from omni_core.sdk import Transfers
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.attention.pass_attention import PassAttention, step_attention
from omni_transformers.attention.windows import BIDIRECTIONAL, CAUSAL
from omni_transformers.cache.kv_cache import CacheSize, KvCache
from omni_transformers.decoding.graphs import StepGraphs
from omni_transformers.decoding.step import DecodingStep, trial_step
from omni_transformers.decoding.step_buffers import StepModel

PAGED_ATTENTION = "omni_whisper"
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # takes the module, and tensors of [tokens, heads, size]
_current_attend: ContextVar[Attend] = ContextVar("current_attend")
_TOKENS, _AUDIO = range(2)  # the two pasts of a step


class DecoderInput(NamedTuple):
    """The tokens that one recording adds in a step."""

    ticket: int
    position: int  # of the first
    tokens: list[int]


def recording_bytes(config: PreTrainedConfig, dtype: torch.dtype, page_size: int) -> int:
    """The size of one recording's keys and values."""
    return 2 * config.decoder_layers * _num_pages(config, page_size) * page_size * config.d_model * dtype.itemsize


def _num_pages(config: PreTrainedConfig, page_size: int) -> int:
    """The most pages that a recording has, for its tokens and its audio."""
    return ceil(config.max_target_positions / page_size) + ceil(config.max_source_positions / page_size)


class SpeechDecoder:
    """Calls a model whose attention implementation has been set to `PAGED_ATTENTION`."""

    def __init__(self, model: PreTrainedModel, max_recordings: int, backends: Backends, spec: RunnerSpec) -> None:
        config = model.config
        self._model = model
        self._backends = backends
        self._transfers = Transfers(spec)
        self.graphs: StepGraphs | None = None  # they are set once the model is ready to be captured

        def layer_of(num_heads: int) -> AttentionLayer:
            size = config.d_model // num_heads
            return AttentionLayer(num_heads, num_heads, size, size, model.dtype, 1.0, CAUSAL)  # it scales its queries

        self._encoder_layer = layer_of(config.encoder_attention_heads)._replace(window=BIDIRECTIONAL)
        self._layer = layer_of(config.decoder_attention_heads)
        num_tokens = max_recordings * _num_pages(config, backends.page_size) * backends.page_size
        size = CacheSize(num_tokens, {None: num_tokens})
        self._cache = KvCache([self._layer] * config.decoder_layers, size, backends, spec)
        [self._tables] = self._cache.tables
        # The decoder skips its cross-attention unless it is given audio. The real keys are in the pages.
        self._unused_audio = torch.zeros((1, 1, config.d_model), dtype=model.dtype, device=self._transfers.device)

    def encode_audio(self, ticket: int, features: np.ndarray) -> None:
        """Encode a recording's next window, and put its keys and values into the cache."""
        audio = self._audio_of(ticket)
        batch = AttentionBatch([audio.end], [audio.end], [0], None, self._transfers.upload)
        kernel = self._backends.plan(self._encoder_layer, batch)
        inputs = self._transfers.upload(features[None]).to(self._model.dtype)
        [states] = self._run(self._model.model.encoder, lambda module, *tensors: kernel(*tensors), inputs)

        self._tables.reserve(audio)
        slots = self._transfers.upload(np.asarray(self._tables.slots(audio)))
        heads = (self._layer.num_heads, self._layer.head_size)
        for number, layer in enumerate(self._model.model.decoder.layers):
            key = layer.encoder_attn.k_proj(states).unflatten(1, heads)
            value = layer.encoder_attn.v_proj(states).unflatten(1, heads)
            self._cache.write(number, slots, key, value)

    def forward(self, inputs: Sequence[DecoderInput], allow_graphs: bool = False) -> Tensor:
        """Return the logits after the last token of each input. An input may be retried."""
        step = self._step_of(inputs)
        if allow_graphs and self.graphs and step.num_rows == len(inputs) and self.graphs.can_run(len(inputs)):
            return self.graphs.forward(step)
        columns = list(self._transfers.upload(step.columns).unbind())
        last_rows = self._transfers.upload(np.cumsum([len(new.tokens) for new in inputs]) - 1)
        return self._run_pass(columns, None, step_attention(step.pasts, self._backends), last_rows)

    def release(self, ticket: int) -> None:
        self._cache.release(ticket)
        self._cache.release(self._audio_of(ticket).ticket)

    def step_model(self) -> StepModel:
        """Describe the decoding step, for it to be captured."""
        config = self._model.config
        trial, padding = trial_step(self._cache.spare_pages(), self._cache.page_size, config.vocab_size)
        trial = trial._replace(pasts=trial.pasts * 2)  # the made-up tokens stand for the audio too
        return StepModel(self._model, self._run_pass, padding, trial, _num_pages(config, self._cache.page_size))

    def _audio_of(self, ticket: int) -> Span:
        """A recording's audio as a sequence. Its ticket is negative, which no job's is."""
        return Span(-1 - ticket, 0, self._model.config.max_source_positions, ())

    def _step_of(self, inputs: Sequence[DecoderInput]) -> DecodingStep:
        rows: list[Span] = []
        slots: list[int] = []
        for new in inputs:
            span = Span(new.ticket, new.position, new.position + len(new.tokens), ())
            self._tables.reserve(span)
            slots.extend(self._tables.slots(span))
            rows += [Span(new.ticket, position, position + 1, ()) for position in range(span.start, span.end)]
        tokens = [token for new in inputs for token in new.tokens]
        columns = np.array([tokens, [row.start for row in rows], slots], dtype=np.int64)
        audio = [self._audio_of(row.ticket) for row in rows]
        return DecodingStep(columns, [self._tables.pasts(rows), self._tables.pasts(audio)])

    def _run_pass(
        self, columns: list[Tensor], incoming: Tensor | None, attend: PassAttention, last_rows: Tensor | None = None
    ) -> Tensor:
        """Run the decoder's own code on a step, and return the logits of `last_rows`, or else of all."""
        ids, positions, slots = columns

        def write_and_attend(module: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if not module.is_causal:
                keys, values = self._cache.stores[module.layer_idx]
                return attend(_AUDIO, self._layer, query, keys, values, ScoreChanges())
            keys, values = self._cache.write(module.layer_idx, slots, key, value)
            return attend(_TOKENS, self._layer, query, keys, values, ScoreChanges())

        options = {"position_ids": positions[None], "encoder_hidden_states": self._unused_audio, "use_cache": False}
        [states] = self._run(self._model.model.decoder, write_and_attend, ids[None], **options)
        if last_rows is not None:
            states = states.index_select(0, last_rows)
        return self._model.proj_out(states)

    @staticmethod
    def _run(part: torch.nn.Module, attend: Attend, inputs: Tensor, **options: object) -> Tensor:
        reset_token = _current_attend.set(attend)
        try:
            return part(inputs, **options).last_hidden_state
        finally:
            _current_attend.reset(reset_token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: object, **options: object
) -> tuple[Tensor, None]:
    """Compute one layer's attention for transformers, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    return _current_attend.get()(module, by_token[0], by_token[1], by_token[2])[None], None


transformers.AttentionInterface.register(PAGED_ATTENTION, _attend)
