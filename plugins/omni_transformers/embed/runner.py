"""The embedding runner. One step takes each text through the encoder, and ends it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from omni_core import Batch, Outcome, Output, Runner, RunnerSpec, SetupError
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.embed.encoders import choose_encoder, encoder_class
from omni_transformers.embed.pooling import Head
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.loading import deploy, load_config, load_model


class EmbedRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("an embedding model cannot be split into stages; use data_parallel_size")
        self._spec, self._probes = spec, Probes(spec.probes)
        folder = SentenceFolder(spec.model)
        kind = encoder_class(load_config(spec.model, spec.settings, folder.encoder.folder))
        model = deploy(load_model(kind, spec, folder.encoder.folder, unused=("pooler.",)), spec)
        self._head = Head(folder, spec).to(spec.platform.device(spec.device_index))
        self._encoder = choose_encoder(model, spec)
        self._probes.attach({"model": model, "head": self._head})
        self._inputs: dict[int, Sequence[int]] = {}

    def step(self, batch: Batch) -> list[Outcome]:
        passages: dict[int, Any] = {work.ticket: work.start.payload for work in batch.work if work.start}
        for ticket in passages.keys() - self._inputs.keys():
            shown = self._probes.filter("on_step_input", ticket, {"input_ids": passages[ticket].tokens})
            self._inputs[ticket] = shown["input_ids"]
        spans = [Span(ticket, 0, len(self._inputs[ticket]), self._inputs[ticket]) for ticket in passages]
        outcomes: list[Outcome] = []
        for group in self._passes(spans):
            encoded = zip(group, self._encoder.forward(group), strict=True)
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
        return self._encoder.passes(spans)

    def _outcome(self, span: Span, vector: torch.Tensor) -> Outcome:
        embedding = self._probes.filter("on_step_output", span.ticket, vector).numpy().copy()
        if not np.isfinite(embedding).all():
            return Outcome(span.ticket, span.end, error=not_finite("the embedding", self._spec.settings.dtype))
        output = Output(embedding=embedding, prompt_tokens=span.end, probe_data=self._probes.finish(span.ticket))
        return Outcome(span.ticket, span.end, (1, 1), output)
