"""Two ways to get the token vectors of texts from an encoder: packed into one row, or in groups of like length.

Each span is a whole text. `split_into_passes` divides a batch into the texts that may go through the model together.
`forward` runs one such pass, and returns its `TokenVectors`, which the next pass may overwrite.
"""

import inspect
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import QuantizedWeight, Transfers, TrialError, try_fast_path, wants_graphs
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.attention.pass_attention import PassAttention, encoder_attention
from omni_transformers.compiled import compile_by_default, warm_up_compiler, without_compiler
from omni_transformers.embed.architecture import first_position
from omni_transformers.embed.row_graphs import ENCODER_GRAPHS, RowGraphs
from omni_transformers.embed.token_vectors import TokenVectors, can_pool_together
from omni_transformers.trials import (
    perturbed_results,
    require_agreement,
    stock_attention_of,
    switch_to_packed_attention,
    trial_tokens,
)

MAX_PADDED_RATIO = 1.25  # of the longest text in a padded pass to the shortest


class PackedEncoder:
    """The packed path: all texts go through the model in one row, with no padding."""

    def __init__(self, model: PreTrainedModel, backends: Backends, spec: RunnerSpec) -> None:
        self._packed_model = PackedModel(model, spec)
        self._backends = backends
        self._first_position = first_position(model)
        self._reads_token_types = reads_token_types(model)
        self.pools_together = False
        self.graphs: RowGraphs | None = None

    def split_into_passes(self, spans: list[Span]) -> list[list[Span]]:
        return [spans]

    def forward(self, spans: Sequence[Span]) -> TokenVectors:
        row = PackedRow(spans)
        fields = [row.token_ids, np.concatenate([self._positions_of(span) for span in row.spans])]
        if self._reads_token_types and any(span.token_types for span in spans):
            fields.append(np.concatenate([_padded(span.token_types, span.end) for span in row.spans]))
        table = np.array(fields, dtype=np.int64)
        lengths = [span.end for span in row.spans]

        vectors = self.graphs.forward(table, lengths) if self.graphs else None
        if vectors is None:
            vectors = self.run_row(self._backends.upload(table), encoder_attention(lengths, self._backends))
        starts = np.array([row.slices[span.ticket].start for span in spans])
        return TokenVectors(vectors, starts, _lengths_of(spans), self._backends.upload, self.pools_together)

    def run_row(self, table: Tensor, attention: PassAttention) -> Tensor:
        """Return the vector of each token, given its id, its position and perhaps its type."""
        options = {"token_type_ids": table[2:]} if len(table) > 2 else {}
        output = self._packed_model.run(table[:1], table[1:2], lambda number, *rest: attention(0, *rest), **options)
        return output.last_hidden_state[0]

    def _positions_of(self, span: Span) -> np.ndarray:
        """Return the positions that the model would give the text's tokens if it read that text alone."""
        if self._first_position == 0:
            return np.arange(span.end)
        # In RoBERTa, a padding token that the text spells out takes the padding position, and is not counted.
        padding_id = self._first_position - 1
        is_counted = np.array(span.tokens) != padding_id
        return np.where(is_counted, is_counted.cumsum() + padding_id, padding_id)


class PlainEncoder:
    """The plain path, for any architecture: texts of like length share a padded pass, or only those of equal length."""

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec, may_pad: bool) -> None:
        self._model = model
        self._upload = Transfers(spec).upload
        self._padding_id = getattr(model.config, "pad_token_id", None) or 0
        self._max_length_ratio = MAX_PADDED_RATIO if may_pad else 1
        self._reads_token_types = reads_token_types(model)
        self.is_block_sparse = getattr(model, "attention_type", None) == "block_sparse"
        self.pools_together = False

    def split_into_passes(self, spans: list[Span]) -> list[list[Span]]:
        passes: list[list[Span]] = []
        longest_allowed = 0.0  # in the pass that is being filled
        for span in sorted(spans, key=lambda span: span.end):
            if span.end > longest_allowed:
                passes.append([])
                longest_allowed = span.end * self._max_length_ratio
            passes[-1].append(span)
        return passes

    def forward(self, spans: Sequence[Span]) -> TokenVectors:
        states = self.run_model(spans).last_hidden_state
        starts = np.arange(len(spans)) * states.shape[1]
        return TokenVectors(states.flatten(0, 1), starts, _lengths_of(spans), self._upload, self.pools_together)

    def run_model(self, spans: Sequence[Span]) -> ModelOutput:
        """Run one pass, and return the model's own output, with any padding."""
        if self.is_block_sparse:  # BigBird leaves its sparse attention for good when it meets a short text
            self._model.set_attention_type("block_sparse")
        width = max(span.end for span in spans)
        ids = torch.tensor([_padded(span.tokens, width, self._padding_id) for span in spans])
        lengths = torch.tensor([[span.end] for span in spans])
        mask = (torch.arange(width) < lengths).long()

        options = {"attention_mask": self._upload(mask)}
        if self._reads_token_types and any(span.token_types for span in spans):
            types = [_padded(span.token_types, width) for span in spans]
            options["token_type_ids"] = self._upload(torch.tensor(types))
        return self._model(self._upload(ids), **options)


Encoder = PackedEncoder | PlainEncoder


def reads_token_types(model: PreTrainedModel) -> bool:
    """Whether the model is told which text of a pair each token belongs to."""
    has_types = getattr(model.config, "type_vocab_size", 2) > 1
    return has_types and "token_type_ids" in inspect.signature(model.forward).parameters


def _lengths_of(spans: Sequence[Span]) -> np.ndarray:
    return np.array([span.end for span in spans])


def _vectors_of(encoder: Encoder, spans: list[Span]) -> Tensor:
    return torch.cat(encoder.forward(spans).by_text())


def _padded(values: Sequence[int] | None, width: int, padding: int = 0) -> list[int]:
    return [*(values or ()), *[padding] * (width - len(values or ()))]


def choose_encoder(model: PreTrainedModel, backends: Backends, spec: RunnerSpec, has_pairs: bool = False) -> Encoder:
    """Return the fastest encoder that, in a trial, gives what the model gives for each text alone.

    The model has been transformed already, so the choice holds for the model that will really run.
    """
    spans = trial_texts(model.config.get_text_config(), has_pairs)
    with without_compiler(model), QuantizedWeight.without_input_rounding():
        encoder = _fastest_encoder(model, backends, spec, spans)
    passes = [partial(_vectors_of, encoder, spans)]
    warm_up_compiler(model, spec, passes)
    if spec.settings.auto_compile and isinstance(encoder, PackedEncoder):
        compile_by_default(model, spec, passes)
    encoder.pools_together = can_pool_together(spec)
    _start_graphs(encoder, model, backends, spec, spans)
    return encoder


def _start_graphs(
    encoder: Encoder, model: PreTrainedModel, backends: Backends, spec: RunnerSpec, spans: list[Span]
) -> None:
    """Give the encoder its graphs, if it may have any, and try the first."""
    if not isinstance(encoder, PackedEncoder):
        wants_graphs(ENCODER_GRAPHS, spec, "its texts cannot be packed into one row")
    elif wants_graphs(ENCODER_GRAPHS, spec, backends.obstacle_to_graphs):
        encoder.graphs = RowGraphs(model, encoder.run_row, backends, spec)
        encoder.forward(spans)
        if encoder.graphs.failure and spec.settings.device_graphs:
            raise SetupError(f"device_graphs cannot be used, as the pass cannot be captured: {encoder.graphs.failure}")


def _fastest_encoder(model: PreTrainedModel, backends: Backends, spec: RunnerSpec, spans: list[Span]) -> Encoder:
    # All are built before any runs, as a short text changes BigBird's type of attention.
    packed = PackedEncoder(model, backends, spec)
    padded = PlainEncoder(model, spec, may_pad=True)
    unpadded = PlainEncoder(model, spec, may_pad=False)
    stock_attention = stock_attention_of(model)

    def run_stock() -> Tensor:
        with stock_attention():
            return torch.cat([_vectors_of(unpadded, [span]) for span in spans])

    expected = run_stock()

    def trial(encoder: Encoder) -> None:
        perturbed = perturbed_results(model, run_stock, model.dtype)
        require_agreement(_vectors_of(encoder, spans), expected, model.dtype, spec.settings, perturbed)

    failure = switch_to_packed_attention(model, spec, partial(trial, packed))
    if not failure:
        return packed

    def try_padding() -> None:
        if padded.is_block_sparse:
            raise TrialError("under sparse attention, padding changes the vectors of a long text")
        if spec.is_bit_exact:
            raise TrialError("padding would change the last bits of the vectors")
        trial(padded)

    return padded if try_fast_path("padded batches", try_padding) else unpadded


def trial_texts(config: PreTrainedConfig, has_pairs: bool) -> list[Span]:
    """Return a long and a short text. With `has_pairs`, the long one is a pair."""
    short = trial_tokens(config, 7, salt=1)
    long = trial_tokens(config, 12, salt=2)
    # Some models count these tokens in a text, or derive positions from them.
    for index, name in enumerate(("pad_token_id", "mask_token_id"), start=2):
        token = getattr(config, name, None)
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            long[index] = token
    types = [int(index > 4) for index in range(len(long))] if has_pairs else None
    return [Span(0, 0, len(long), long, token_types=types), Span(1, 0, len(short), short)]
