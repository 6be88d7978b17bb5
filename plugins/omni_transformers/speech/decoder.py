"""Runs the stock Whisper on many recordings at once, with its attention replaced by the platform's paged attention.

Each recording has a slot: pages for the keys and values of its tokens, and pages for those of its audio. Each new token
is given to the attention kernel as a sequence of its own, with one query, which sees all the keys that it is given.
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

from omni_core import AttentionBatch, AttentionKernel, AttentionLayer, RunnerSpec
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.windows import BIDIRECTIONAL, CAUSAL
from omni_transformers.transfers import Transfers

PAGED_ATTENTION = "omni_whisper"
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # takes the module, and tensors of [tokens, heads, size]
_current_attend: ContextVar[Attend] = ContextVar("current_attend")


class Read(NamedTuple):
    """The tokens that one recording adds in a step."""

    slot: int
    position: int  # of the first
    tokens: list[int]


def slot_bytes(config: PreTrainedConfig, dtype: torch.dtype, page_size: int) -> int:
    """The size of one recording's keys and values."""
    return (
        2 * config.decoder_layers * sum(_page_counts(config, page_size)) * page_size * config.d_model * dtype.itemsize
    )


def _page_counts(config: PreTrainedConfig, page_size: int) -> tuple[int, int]:
    """The pages of a slot's tokens, and those of its audio."""
    return ceil(config.max_target_positions / page_size), ceil(config.max_source_positions / page_size)


class SpeechDecoder:
    """Calls a model whose attention implementation has been set to `PAGED_ATTENTION`."""

    def __init__(self, model: PreTrainedModel, num_slots: int, backends: Backends, spec: RunnerSpec) -> None:
        config = model.config
        self._model = model
        self._backends = backends
        self._transfers = Transfers(spec)
        self._page_size = backends.page_size
        self._token_pages, audio_pages = _page_counts(config, self._page_size)
        self._slot_pages = self._token_pages + audio_pages
        self._audio_length: int = config.max_source_positions

        def layer_of(num_heads: int) -> AttentionLayer:
            size = config.d_model // num_heads
            return AttentionLayer(
                num_heads, num_heads, size, size, model.dtype, 1.0, CAUSAL
            )  # Whisper scales its queries

        self._encoder_layer = layer_of(config.encoder_attention_heads)._replace(window=BIDIRECTIONAL)
        self._layer = layer_of(config.decoder_attention_heads)
        shape = (num_slots * self._slot_pages, self._page_size, self._layer.num_heads, self._layer.head_size)
        self._keys, self._values = (
            [torch.empty(shape, dtype=model.dtype, device=self._transfers.device) for _ in range(config.decoder_layers)]
            for _ in range(2)
        )
        # The decoder skips its cross-attention unless it is given audio. The real keys are in the pages.
        self._unused_audio = torch.zeros((1, 1, config.d_model), dtype=model.dtype, device=self._transfers.device)

    def hear(self, slot: int, features: np.ndarray) -> None:
        """Encode a window of audio into a slot."""
        length = self._audio_length
        kernel = self._backends.plan(
            self._encoder_layer, AttentionBatch([length], [length], [0], None, self._transfers.upload)
        )
        inputs = self._transfers.upload(features[None]).to(self._model.dtype)
        [states] = self._run(self._model.model.encoder, lambda module, *tensors: kernel(*tensors), inputs)

        start = (slot * self._slot_pages + self._token_pages) * self._page_size
        for layer, keys, values in zip(self._model.model.decoder.layers, self._keys, self._values, strict=True):
            for pages, project in ((keys, layer.encoder_attn.k_proj), (values, layer.encoder_attn.v_proj)):
                pages.flatten(0, 1)[start : start + length].copy_(project(states).unflatten(1, pages.shape[2:]))

    def forward(self, reads: Sequence[Read]) -> Tensor:
        """Return for each read the logits after its last token. It may be read again."""
        lengths = [len(read.tokens) for read in reads]
        first_pages = np.repeat([read.slot * self._slot_pages for read in reads], lengths)
        positions = np.concatenate([read.position + np.arange(len(read.tokens)) for read in reads])
        tokens = [token for read in reads for token in read.tokens]
        columns = self._transfers.upload(
            np.array([tokens, positions, first_pages * self._page_size + positions], np.int64)
        )
        to_tokens = self._plan(first_pages, positions + 1)
        to_audio = self._plan(first_pages + self._token_pages, np.full_like(positions, self._audio_length))

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self._keys[module.layer_idx], self._values[module.layer_idx]
            if not module.is_causal:
                return to_audio(query, keys, values)
            keys.flatten(0, 1).index_copy_(0, columns[2], key)
            values.flatten(0, 1).index_copy_(0, columns[2], value)
            return to_tokens(query, keys, values)

        options = {"position_ids": columns[1:2], "encoder_hidden_states": self._unused_audio, "use_cache": False}
        [states] = self._run(self._model.model.decoder, attend, columns[:1], **options)
        if len(tokens) > len(reads):
            states = states.index_select(0, self._transfers.upload(np.cumsum(lengths) - 1))
        return self._model.proj_out(states)

    def _plan(self, first_pages: np.ndarray, key_lengths: np.ndarray) -> AttentionKernel:
        last_blocks = (key_lengths - 1) // self._page_size
        blocks = np.minimum(np.arange(last_blocks.max() + 1), last_blocks[:, None])
        table = (first_pages[:, None] + blocks).astype(np.int32)
        count = len(first_pages)
        batch = AttentionBatch([1] * count, key_lengths.tolist(), [0] * count, table, self._transfers.upload)
        return self._backends.plan(self._layer, batch)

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
