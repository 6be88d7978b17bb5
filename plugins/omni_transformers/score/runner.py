"""The runner of classifiers and rerankers. A job is one text or one pair, and takes a single step."""

import torch
import transformers
from torch import Tensor

from omni_core import ClassifyRequest, Output, RerankRequest, RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.embed.one_pass import OnePassRunner
from omni_transformers.model.loading import deploy, load_model
from omni_transformers.score.activations import label_activation, relevance_activation
from omni_transformers.score.classifiers import choose_classifier


class ScoreRunner(OnePassRunner[ClassifyRequest]):
    """Scores texts with a sequence classifier."""

    row_name = "the model's output"

    def __init__(self, spec: RunnerSpec) -> None:
        super().__init__(spec)
        model = deploy(load_model(transformers.AutoModelForSequenceClassification, spec), spec)
        self._labels = model.config.id2label
        self._to_probs = label_activation(model.config)
        self._to_relevance = relevance_activation(spec.model, model.config) if len(self._labels) == 1 else None
        with self._backends.context():
            self._classifier = choose_classifier(model, self._backends, spec)
        self.split_into_passes = self._classifier.split_into_passes
        self._probes.attach(self._classifier.components)

    def compute(self, spans: list[Span]) -> Tensor:
        return self._classifier.forward(spans).float()

    def output_of(self, request: ClassifyRequest, row: Tensor) -> Output:
        if self._to_relevance and isinstance(request, RerankRequest) and request.query is not None:
            activation = torch.sigmoid if request.normalize else self._to_relevance
            return Output(data={"score": activation(row).item()})
        probs = self._to_probs(row).numpy()
        best = int(probs.argmax())
        return Output(data={"label": self._labels[best], "score": float(probs[best]), "probs": probs})
