"""The decoder for any encoder-decoder: each reply takes the steps of `generate`'s own loop, with a cache of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.decoding.plain_decoder import PlainDecoder, initial_model_kwargs


class PlainSeq2Seq:
    """The spans that it is given are of the decoder's tokens."""

    cache_tokens = None

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec) -> None:
        self._decoder = _Decoder(model, spec, cache_tokens=None)
        self.release = self._decoder.release

    def forward(self, spans: Sequence[Span], sources: Sequence[list[int]], allow_graphs: bool = False) -> Tensor:
        self._decoder.sources = {span.ticket: source for span, source in zip(spans, sources, strict=True)}
        return self._decoder.forward(spans)


class _Decoder(PlainDecoder):
    sources: dict[int, list[int]]  # of the current step, by ticket

    def _initial_model_kwargs(self, ids: Tensor, span: Span) -> dict[str, object]:
        source = torch.tensor([self.sources[span.ticket]]).to(ids.device)
        return initial_model_kwargs(self._model, source, attention_mask=torch.ones_like(source), num_beams=1)
