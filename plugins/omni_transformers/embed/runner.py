"""The embedding runner. A job is one text, and takes a single step: the encoder, pooling, and a few small layers."""

import numpy as np
import torch
from torch import Tensor

from omni_core import Batch, EmbedRequest, Outcome, Output, Runner, RunnerSpec, SetupError
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.embed.architecture import encoder_class
from omni_transformers.embed.encoders import choose_encoder
from omni_transformers.embed.passage import Passage
from omni_transformers.embed.pooling import Head
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.loading import COMPONENT, deploy, load_config, load_model


class EmbedRunner(Runner[EmbedRequest, Passage]):
    """Turns texts into vectors with a sentence-transformers model."""

    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("an embedding model cannot be split into stages; use data_parallel_size")
        self._settings = spec.settings
        self._probes = Probes(spec.probes)

        folder = SentenceFolder(spec.model)
        subfolder = folder.encoder.subfolder
        model_class = encoder_class(load_config(spec.model, spec.settings, subfolder))
        model = load_model(model_class, spec, subfolder, optional_weights=("pooler.",))  # BERT's, which is not used
        model = deploy(model, spec)
        self._head = Head(folder, spec).to(spec.platform.device(spec.device_index))
        self._backends = Backends(spec)
        with self._backends.context():
            self._encoder = choose_encoder(model, self._backends, spec)
        self._probes.attach({COMPONENT: model, "head": self._head})

        self._passages: dict[int, Passage] = {}  # by ticket; kept so that a retried step is not shown to probes again

    def step(self, batch: Batch[EmbedRequest, Passage]) -> list[Outcome]:
        spans = []
        for work in batch.work:
            if work.start and work.ticket not in self._passages:
                self._passages[work.ticket] = self._show_input(work.ticket, work.start.payload)
            tokens = self._passages[work.ticket].tokens
            spans.append(Span(work.ticket, start=0, end=len(tokens), tokens=tokens))

        outcomes = []
        for spans_of_pass in self._split_into_passes(spans):
            for span, vector in zip(spans_of_pass, self._embed(spans_of_pass), strict=True):
                outcomes.append(self._finish(span, vector))
        return outcomes

    def release(self, ticket: int) -> None:
        self._passages.pop(ticket, None)
        self._probes.finish(ticket)

    def _show_input(self, ticket: int, passage: Passage) -> Passage:
        """Let the probes read or replace a text's tokens."""
        inputs = self._probes.filter("on_step_input", ticket, {"input_ids": passage.tokens})
        return Passage(inputs["input_ids"], passage.num_unpooled)

    def _split_into_passes(self, spans: list[Span]) -> list[list[Span]]:
        if self._settings.deterministic:  # rounding depends on which texts share a pass
            return [[span] for span in spans]
        return self._encoder.split_into_passes(spans)

    def _embed(self, spans: list[Span]) -> Tensor:
        """Run one pass, and return a vector for each text, on the host."""
        with self._backends.context():
            vectors_by_text = self._encoder.forward(spans)
        pooled = []
        for span, token_vectors in zip(spans, vectors_by_text, strict=True):
            pooled.append(self._head.pool(token_vectors, self._passages[span.ticket].num_unpooled))
        return self._head(torch.stack(pooled)).cpu()

    def _finish(self, span: Span, vector: Tensor) -> Outcome:
        """End a job with its vector, or with an error if the vector is not finite."""
        vector = self._probes.filter("on_step_output", span.ticket, vector)
        embedding = vector.numpy().copy()  # a view would keep the whole batch in memory
        if not np.isfinite(embedding).all():
            return Outcome(span.ticket, position=span.end, error=not_finite("the embedding", self._settings.dtype))
        output = Output(embedding=embedding, prompt_tokens=span.end, probe_data=self._probes.finish(span.ticket))
        return Outcome(span.ticket, position=span.end, progress=(1, 1), output=output)
