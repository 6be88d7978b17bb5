"""Runs a stock encoder-decoder on many replies at once, with the platform's paged attention in its decoder.

A reply is two sequences in the KV cache: its own tokens, and its source. Each new token is a row of a decoding step.
The step in which a source is new also computes that source's keys and values, in the model's own cross-attention.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from omni_core import AttentionLayer, RunnerSpec, ScoreChanges
from omni_core.sdk import Transfers, TrialError, switched
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.attention.pass_attention import PassAttention, step_attention
from omni_transformers.attention.windows import CAUSAL
from omni_transformers.cache.kv_cache import CacheSize, KvCache, token_bytes
from omni_transformers.cache.size import cache_memory_bytes
from omni_transformers.decoding.graphs import StepGraphs
from omni_transformers.decoding.step import DecodingStep, trial_step
from omni_transformers.decoding.step_buffers import StepModel
from omni_transformers.embed.encoders import PlainEncoder
from omni_transformers.limits import chat_batch_limits
from omni_transformers.seq2seq.biased_attention import DistanceBias

_PAGED_ATTENTION = "omni_seq2seq"
_TOKENS, _SOURCE = range(2)  # the two pasts of a step
# It takes the module, tensors of [tokens, heads, size], and the options that transformers gives an attention.
Attend = Callable[[Any, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
_current_attend: ContextVar[Attend] = ContextVar("current_attend")


class _NewSources(NamedTuple):
    states: Tensor  # the encoder's output for them all, end to end
    slots: Tensor


class _FoundPositionsError(Exception):
    """Ends a pass once it has shown the table of positions."""


class PagedSeq2Seq:
    """The spans that it is given are of the decoder's tokens, and have one token each."""

    def __init__(self, model: PreTrainedModel, max_length: int, backends: Backends, spec: RunnerSpec) -> None:
        if not (model._supports_attention_backend or model._supports_sdpa):
            raise TrialError("its attention cannot be replaced")
        self.graphs: StepGraphs | None = None  # they are set once the model is ready to be captured
        self._model = model
        self._max_length = max_length
        self._backends = backends
        self._upload = Transfers(spec).upload
        self._encoder = PlainEncoder(model.get_encoder(), spec, may_pad=not spec.settings.deterministic)
        configs = (getattr(module, "config", None) for module in model.get_decoder().modules())
        self._configs = {id(each): each for each in configs if isinstance(each, PreTrainedConfig)}
        # The decoder skips its cross-attention unless it is given a source. The real keys are in the pages.
        self._unused_source = torch.zeros_like(self._encoder.forward([Span(0, 0, 1, [0])]).vectors)
        self._embed_positions: nn.Module | None = getattr(model.get_decoder(), "embed_positions", None)
        self._padding_id: int = getattr(model.config, "pad_token_id", None) or 0
        self._positions: Tensor | None = None  # a row for each, and then again for padding, which may have none
        if self._embed_positions:
            tokens = (self._padding_id + 1, self._padding_id)
            self._positions = torch.cat([self._tabulate_positions(self._embed_positions, each) for each in tokens], -2)

        self._numbers: dict[nn.Module, int] = {}  # of each attention's layer
        self._layers: list[AttentionLayer] = []
        self._biases: list[Any] = []  # of each layer, in the place of its `ScoreChanges`
        self._run(self._upload(np.zeros(1, np.int64)), None, self._unused_source, self._note_attention)
        if len(self._numbers) != 2 * len(self._layers) or not self._layers:
            raise TrialError("its layers do not each attend to the reply and then to the source")

        most_useful = (
            2 * (max_length + backends.page_size) * chat_batch_limits(spec.platform, spec.settings).max_num_seqs
        )
        fitting = cache_memory_bytes(spec, lambda: None) // sum(map(token_bytes, self._layers))
        self.cache_tokens = spec.cache_tokens or min(fitting, most_useful) // backends.page_size * backends.page_size
        self._cache = KvCache(self._layers, CacheSize(self.cache_tokens, {None: self.cache_tokens}), backends, spec)
        [self._tables] = self._cache.tables

    @property
    def has_position_bias(self) -> bool:
        return bool(self._biases)

    def forward(self, spans: Sequence[Span], sources: Sequence[list[int]], allow_graphs: bool = False) -> Tensor:
        """Return the logits after each span. A span may be retried."""
        pairs = zip(spans, sources, strict=True)
        new = [Span(-1 - span.ticket, 0, len(source), source) for span, source in pairs if span.start == 0]
        new_sources = self._encode(new) if new else None
        for span in spans:
            self._tables.reserve(span)
        slots = [self._tables.slots(span)[0] for span in spans]
        columns = np.array(
            [[span.tokens[span.start] for span in spans], [span.start for span in spans], slots], np.int64
        )
        whole_sources = [
            Span(-1 - span.ticket, 0, len(source), ()) for span, source in zip(spans, sources, strict=True)
        ]
        step = DecodingStep(columns, [self._tables.pasts(spans), self._tables.pasts(whole_sources)])
        if allow_graphs and not new and self.graphs and self.graphs.can_run(len(spans)):
            return self.graphs.forward(step)
        attend = step_attention(step.pasts, self._backends)
        return self._run_pass(list(self._upload(columns).unbind()), None, attend, new_sources)

    def release(self, ticket: int) -> None:
        self._cache.release(ticket)
        self._cache.release(-1 - ticket)  # its source's, which no job's ticket is

    def step_model(self) -> StepModel:
        """Describe the decoding step, for it to be captured."""
        vocab_size = self._model.config.get_text_config(decoder=True).vocab_size
        trial, padding = trial_step(self._cache.spare_pages(), self._cache.page_size, vocab_size)
        trial = trial._replace(pasts=trial.pasts * 2)  # the made-up tokens stand for the source too
        return StepModel(
            self._model, self._run_pass, padding, trial, 2 * ceil(self._max_length / self._cache.page_size)
        )

    def _encode(self, sources: list[Span]) -> _NewSources:
        states, slots = [], []
        for spans in self._encoder.split_into_passes(sources):
            states += self._encoder.forward(spans).by_text()
            for span in spans:
                self._tables.reserve(span)
                slots.append(self._tables.slots(span))
        return _NewSources(torch.cat(states), self._upload(np.concatenate(slots)))

    def _run_pass(
        self, columns: list[Tensor], incoming: Tensor | None, attend: PassAttention, new: _NewSources | None = None
    ) -> Tensor:
        ids, positions, slots = columns

        def write_and_attend(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            number = self._numbers[module]
            layer = self._layers[number]
            if module.is_causal:
                keys, values = self._cache.write(number, slots, key, value)
                return attend(
                    _TOKENS, layer, query, keys, values, self._biases[number] if self._biases else ScoreChanges()
                )
            keys, values = self._cache.write(number, new.slots, key, value) if new else self._cache.stores[number]
            return attend(_SOURCE, layer, query, keys, values, ScoreChanges())

        return self._run(ids, positions, new.states if new else self._unused_source, write_and_attend)

    def _run(self, ids: Tensor, positions: Tensor | None, source: Tensor, attend: Attend) -> Tensor:
        with ExitStack() as stack:
            for config in self._configs.values():
                stack.enter_context(switched(config, _attn_implementation_internal=_PAGED_ATTENTION))
            if self._positions is not None and positions is not None:
                rows = self._positions.index_select(-2, positions + (ids == self._padding_id) * self._max_length)
                stack.enter_context(switched(self._embed_positions, forward=lambda *args, **kwargs: rows))
            stack.callback(_current_attend.reset, _current_attend.set(attend))
            encoded = BaseModelOutput(last_hidden_state=source[None])
            return self._model(encoder_outputs=encoded, decoder_input_ids=ids[None], use_cache=False).logits[0]

    def _note_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Stand in for attention in a first pass, to learn the layers' shapes."""
        if module.is_causal:
            scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
            sizes = (query.shape[1], key.shape[1], query.shape[2], value.shape[2])
            self._layers.append(AttentionLayer(*sizes, value.dtype, scale, CAUSAL))
            if options.get("position_bias") is not None:
                self._biases.append(DistanceBias.of(module, self._max_length) or self._biases[-1])
        if options.get("softcap") or options.get("sliding_window"):
            raise TrialError("its attention has a window or a bound")
        self._numbers[module] = len(self._layers) - 1
        return query.new_zeros((*query.shape[:2], value.shape[2]))

    def _tabulate_positions(self, embed_positions: nn.Module, token: int) -> Tensor:
        """What the decoder adds for each position. It counts from 0 in each pass, which suits only one sequence."""
        tables = []

        def keep(module: nn.Module, args: object, table: Tensor) -> None:
            tables.append(table)
            raise _FoundPositionsError

        ids = self._upload(np.full((1, self._max_length), token))
        with embed_positions.register_forward_hook(keep), suppress(_FoundPositionsError):
            self._model.get_decoder()(input_ids=ids, use_cache=False)
        return tables[0]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention for transformers, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    return _current_attend.get()(module, by_token[0], by_token[1], by_token[2], options)[None], None


transformers.AttentionInterface.register(_PAGED_ATTENTION, _attend)
