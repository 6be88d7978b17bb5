"""The embedding runner. One step takes each text through the encoder, and ends it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from omni_core import Batch, Outcome, Output, Runner, RunnerSpec, SetupError
from omni_core.errors import not_finite
from omni_core.probe import Probes
from omni_transformers._attention import Packing, Span, require_agreement, try_to_pack
from omni_transformers._loading import deploy, load_config, load_model
from omni_transformers._pooling import Head
from omni_transformers._sentence_folder import SentenceFolder


class EmbedRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("an embedding model cannot be split into stages; use data_parallel_size")
        self._spec, self._probes = spec, Probes(spec.probes)
        self._device = spec.platform.device(spec.device_index)
        folder = SentenceFolder(spec.model)
        config = load_config(spec.model, spec.settings, folder.encoder.folder)
        has_encoder_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # such as T5's first half
        kind = transformers.AutoModelForTextEncoding if has_encoder_class else transformers.AutoModel
        self._model = deploy(load_model(kind, spec, folder.encoder.folder, unused=("pooler.",)), spec)
        self._head = Head(folder, spec).to(self._device)
        self._pad = getattr(config, "pad_token_id", None) or 0
        self._first_position = 0
        with torch.no_grad(), spec.platform.precision(spec.settings):
            self._packs = self._try_packing(config.get_text_config().vocab_size)
        self._probes.attach({"model": self._model, "head": self._head})
        self._inputs: dict[int, Sequence[int]] = {}

    def step(self, batch: Batch) -> list[Outcome]:
        passages: dict[int, Any] = {work.ticket: work.start.payload for work in batch.work if work.start}
        for ticket in passages.keys() - self._inputs.keys():
            shown = self._probes.filter("on_step_input", ticket, {"input_ids": passages[ticket].tokens})
            self._inputs[ticket] = shown["input_ids"]
        spans = [Span(ticket, 0, len(self._inputs[ticket]), self._inputs[ticket]) for ticket in passages]
        outcomes: list[Outcome] = []
        for group in self._passes(spans):
            encoded = zip(group, self._packed(group) if self._packs else self._padded(group), strict=True)
            vectors = self._head(
                torch.stack([self._head.pool(rows, passages[s.ticket].unpooled) for s, rows in encoded])
            )
            outcomes += map(self._outcome, group, vectors.cpu())
        return outcomes

    def release(self, ticket: int) -> None:
        self._inputs.pop(ticket, None)
        self._probes.finish(ticket)

    def _passes(self, spans: list[Span]) -> list[list[Span]]:
        if self._spec.settings.deterministic:
            return [[span] for span in spans]
        if self._packs:
            return [spans]
        passes: list[list[Span]] = []
        for span in sorted(spans, key=lambda span: span.end):
            if not passes or span.end > passes[-1][0].end * 1.25:
                passes.append([])
            passes[-1].append(span)
        return passes

    def _packed(self, spans: list[Span]) -> list[torch.Tensor]:
        packing = Packing(spans, self._spec)
        hidden = packing.run(self._model, self._first_position, use_cache=False).last_hidden_state[0]
        return [hidden[packing.rows[span.ticket]] for span in spans]

    def _padded(self, spans: list[Span]) -> list[torch.Tensor]:
        width = max(span.end for span in spans)
        ids = torch.tensor([[*span.tokens, *[self._pad] * (width - span.end)] for span in spans])
        mask = (torch.arange(width) < torch.tensor([[span.end] for span in spans])).long()
        hidden = self._model(ids.to(self._device), attention_mask=mask.to(self._device)).last_hidden_state
        return [rows[: span.end] for rows, span in zip(hidden, spans, strict=True)]

    def _try_packing(self, vocabulary: int) -> bool:
        tokens = [token for index in range(9) if (token := (7 + 31 * index) % vocabulary) != self._pad]
        spans = [Span(0, 0, 5, tokens[:5]), Span(1, 0, 3, tokens[-3:])]
        expected = torch.cat([self._padded([span])[0] for span in spans])

        def trial() -> None:
            # RoBERTa's kind counts positions from after its padding token.
            table = getattr(getattr(self._model, "embeddings", None), "position_embeddings", None)
            if (padding := getattr(table, "padding_idx", None)) is not None:
                self._first_position = padding + 1
            require_agreement(torch.cat(self._packed(spans)), expected, self._model.dtype)

        return try_to_pack(self._model, self._spec.platform, trial)

    def _outcome(self, span: Span, vector: torch.Tensor) -> Outcome:
        embedding = self._probes.filter("on_step_output", span.ticket, vector).numpy().copy()
        if not np.isfinite(embedding).all():
            return Outcome(span.ticket, span.end, error=not_finite("the embedding", self._spec.settings.dtype))
        output = Output(embedding=embedding, prompt_tokens=span.end, probe_data=self._probes.finish(span.ticket))
        return Outcome(span.ticket, span.end, (1, 1), output)
