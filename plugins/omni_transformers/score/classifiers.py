"""Two ways to get the logits of texts from a sequence classifier.

Nearly every classifier's head reads one vector of a text. So its encoder can run as an embedding model's does, with
texts packed, and the stock head then gets each text as if it were that one vector. A trial finds which vector it is.

Both classes work as the encoders do, except that `forward` returns a row of logits for each text.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from omni_core import RunnerSpec
from omni_core.sdk import QuantizedWeight, record_fast_path, switched, trial_failure
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.compiled import without_compiler
from omni_transformers.embed.encoders import Encoder, PlainEncoder, choose_encoder, trial_texts
from omni_transformers.embed.token_vectors import TokenVectors
from omni_transformers.model.loading import COMPONENT
from omni_transformers.trials import PACKED_BATCHES, require_agreement

Pooling = Callable[[TokenVectors, list[Span]], Tensor]  # makes one vector of each text's token vectors


class _WholeClassifier:
    """Runs the stock model on one text at a time, which suits any architecture."""

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec) -> None:
        self.components = {COMPONENT: model}  # for probes
        self._encoder = PlainEncoder(model, spec, may_pad=False)

    def split_into_passes(self, spans: list[Span]) -> list[list[Span]]:
        return [[span] for span in spans]

    def forward(self, spans: list[Span]) -> Tensor:
        return self._encoder.run_model(spans).logits


class _SplitClassifier:
    """Runs the encoder on many texts at once, and then the head. That is the stock model around a `GivenVectors`."""

    def __init__(self, base: PreTrainedModel, encoder: Encoder, head: PreTrainedModel, pooling: Pooling) -> None:
        self.components = {COMPONENT: base, "head": head}
        self.split_into_passes = encoder.split_into_passes
        self._encoder = encoder
        self._head = head
        self._pooling = pooling

    def forward(self, spans: list[Span]) -> Tensor:
        return _run_head(self._head, self._pooling, self._encoder.forward(spans), spans)


class GivenVectors(nn.Module):
    """Stands for an encoder, and returns the vectors that it is given. BERT's pooler is a part of the head."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *args: object, inputs_embeds: Tensor, **kwargs: object) -> object:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


def _run_head(head: PreTrainedModel, pooling: Pooling, texts: TokenVectors, spans: list[Span]) -> Tensor:
    vectors = pooling(texts, spans).to(texts.vectors.dtype)[:, None]
    mask = torch.ones((len(vectors), 1), dtype=torch.int64, device=vectors.device)
    return head(inputs_embeds=vectors, attention_mask=mask).logits


def choose_classifier(
    model: PreTrainedModel, backends: Backends, spec: RunnerSpec
) -> _WholeClassifier | _SplitClassifier:
    """Return the fastest way that, in a trial, gives what the stock model gives for each text alone."""
    base = model.base_model
    stand_in = GivenVectors(getattr(base, "pooler", None))
    with without_compiler(model), QuantizedWeight.without_input_rounding():
        pooling = _find_pooling(model, stand_in, spec)
    if pooling is None:
        record_fast_path(PACKED_BATCHES, "its head reads more of a text than one vector")
        return _WholeClassifier(model, spec)
    setattr(model, model.base_model_prefix, stand_in)
    if stand_in.pooler:
        base.pooler = None
    return _SplitClassifier(base, choose_encoder(base, backends, spec, has_pairs=True), model, pooling)


def _find_pooling(model: PreTrainedModel, stand_in: GivenVectors, spec: RunnerSpec) -> Pooling | None:
    config = model.config.get_text_config()
    padding = getattr(config, "pad_token_id", None)
    spans = trial_texts(config, has_pairs=True)
    if isinstance(padding, int) and 0 <= padding < config.vocab_size:  # it is often the end token, so texts end in it
        spans[-1] = spans[-1]._replace(tokens=[*spans[-1].tokens[:-2], padding, padding])

    def last_before_padding(span: Span) -> int:
        return next((index for index in reversed(range(span.end)) if span.tokens[index] != padding), 0)

    poolings: list[Pooling] = [
        lambda texts, spans: texts.at(0),
        lambda texts, spans: texts.at(np.array([last_before_padding(span) for span in spans])),
        lambda texts, spans: texts.at(texts.lengths - 1),
        lambda texts, spans: texts.reduced("mean"),
    ]

    def trial(pooling: Pooling) -> None:
        expected = torch.cat([_WholeClassifier(model, spec).forward([span]) for span in spans])
        encoded = [(PlainEncoder(model.base_model, spec, may_pad=False).forward([span]), [span]) for span in spans]
        with switched(model, **{model.base_model_prefix: stand_in}):
            logits = torch.cat([_run_head(model, pooling, *text) for text in encoded])
        require_agreement(logits, expected, model.dtype, spec.settings)

    return next((pooling for pooling in poolings if not trial_failure(partial(trial, pooling))), None)
