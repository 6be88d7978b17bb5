"""The embedding runner. A job is one text, and takes a single step: the encoder, pooling, and a few small layers."""

import numpy as np
from torch import Tensor

from omni_core import EmbedRequest, Output, RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.embed.architecture import encoder_class
from omni_transformers.embed.encoders import choose_encoder
from omni_transformers.embed.one_pass import OnePassRunner
from omni_transformers.embed.pooling import Head
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.model.loading import COMPONENT, deploy, load_config, load_model


class EmbedRunner(OnePassRunner[EmbedRequest]):
    """Turns texts into vectors with a sentence-transformers model, or with a plain encoder."""

    row_name = "the embedding"

    def __init__(self, spec: RunnerSpec) -> None:
        super().__init__(spec)
        folder = SentenceFolder(spec.model)
        subfolder = folder.encoder.subfolder
        model_class = encoder_class(load_config(spec.model, spec.settings, subfolder))
        model = load_model(model_class, spec, subfolder, optional_weights=("pooler.",))  # BERT's, which is not used
        model = deploy(model, spec)
        self._head = Head(folder, spec).to(spec.platform.device(spec.device_index))
        with self._backends.context():
            self._encoder = choose_encoder(model, self._backends, spec)
        self.split_into_passes = self._encoder.split_into_passes
        self._probes.attach({COMPONENT: model, "head": self._head})

    def compute(self, spans: list[Span]) -> Tensor:
        num_unpooled = np.array([self._jobs[span.ticket].payload.num_unpooled for span in spans])
        return self._head(self._head.pool(self._encoder.forward(spans), num_unpooled))

    def output_of(self, request: EmbedRequest, row: Tensor) -> Output:
        if request.dimensions:
            row = self._head.shorten(row, request.dimensions)
        return Output(embedding=row.numpy().copy())  # a view would keep the whole batch in memory
