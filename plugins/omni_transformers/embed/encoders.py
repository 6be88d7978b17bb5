"""Two ways to get each text's token vectors from an encoder: packed, or in groups of like length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from omni_core import RunnerSpec
from omni_transformers.attention.packing import Packing, Span
from omni_transformers.trials import passes_trial, require_agreement, trial_tokens, try_to_pack

_POSITION_TABLES = ("position_embeddings", "position_embedding", "embed_positions", "wpe")


def encoder_class(config: Any) -> Any:
    """The auto class that loads the encoder, which for a model such as T5 is only its first half."""
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def has_position_table(model: Any) -> bool:
    """Whether the model looks its positions up, so that it fails on a text longer than its config says."""
    return any(name.endswith(_POSITION_TABLES) for name, _ in model.named_modules())


def first_position(model: Any) -> int:
    """The position of a text's first token. RoBERTa and its kin count from after their padding id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if padding is None:
        return 0
    return padding + 1


class PlainEncoder:
    """Any architecture. Texts of like length share a pass, or only those of equal length if padding would show."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._padding_id = getattr(model.config, "pad_token_id", None) or 0
        self.may_pad = True
        # BigBird leaves its sparse attention for good when it meets a short text.
        self._attention_type = getattr(model, "attention_type", None)

    def passes(self, spans: list[Span]) -> list[list[Span]]:
        stretch = 1.25 if self.may_pad else 1
        passes: list[list[Span]] = []
        for span in sorted(spans, key=lambda span: span.end):
            if not passes or span.end > passes[-1][0].end * stretch:
                passes.append([])
            passes[-1].append(span)
        return passes

    def forward(self, spans: Sequence[Span]) -> list[torch.Tensor]:
        if self._attention_type == "block_sparse":
            self._model.set_attention_type(self._attention_type)
        width = max(span.end for span in spans)
        ids = torch.tensor([[*span.tokens, *[self._padding_id] * (width - span.end)] for span in spans])
        mask = (torch.arange(width) < torch.tensor([[span.end] for span in spans])).long()
        hidden = self._model(ids.to(self._device), attention_mask=mask.to(self._device)).last_hidden_state
        return [rows[: span.end] for rows, span in zip(hidden, spans, strict=True)]

    @property
    def depends_on_width(self) -> bool:
        """Whether padding changes a long text's vectors, which a short trial cannot show."""
        return self._attention_type == "block_sparse"


class PackedEncoder:
    def __init__(self, model: Any, spec: RunnerSpec) -> None:
        self._model, self._spec = model, spec
        self._first_position = first_position(model)

    def passes(self, spans: list[Span]) -> list[list[Span]]:
        return [spans]

    def forward(self, spans: Sequence[Span]) -> list[torch.Tensor]:
        packing = Packing(spans, self._spec)
        hidden = packing.run(self._model, self._positions, use_cache=False).last_hidden_state[0]
        return [hidden[packing.rows[span.ticket]] for span in spans]

    def _positions(self, span: Span) -> np.ndarray:
        if not self._first_position:
            return np.arange(span.end)
        # A padding token that the text spells out takes the padding position, and is not counted.
        padding = self._first_position - 1
        is_counted = np.array(span.tokens) != padding
        return np.where(is_counted, is_counted.cumsum() + padding, padding)


def choose_encoder(model: Any, spec: RunnerSpec) -> PackedEncoder | PlainEncoder:
    """The fastest way that, in a trial, gives what the stock model gives for each text alone."""
    config = model.config.get_text_config()
    short, long = trial_tokens(config, 7, salt=1), trial_tokens(config, 12, salt=2)
    # Some models count such tokens in a text, or derive positions from them.
    for index, name in enumerate(("pad_token_id", "mask_token_id"), start=2):
        token = getattr(config, name, None)
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            long[index] = token
    spans = [Span(0, 0, len(long), long), Span(1, 0, len(short), short)]
    plain = PlainEncoder(model, spec.platform.device(spec.device_index))
    expected = torch.cat([plain.forward([span])[0] for span in spans])

    def trial(encoder: PackedEncoder | PlainEncoder) -> None:
        require_agreement(torch.cat(encoder.forward(spans)), expected, model.dtype, spec.settings)

    packed = PackedEncoder(model, spec)
    if try_to_pack(model, spec, lambda: trial(packed)):
        return packed
    plain.may_pad = not plain.depends_on_width and passes_trial(spec, lambda: trial(plain))
    return plain
