"""Divides the spans of a step into passes through the model, and runs them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import RunnerSpec
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.decoding.decoders import Decoder


class ModelInput(NamedTuple):
    """What the model computes in one step."""

    spans: list[Span]
    incoming: list[Tensor] | None  # for each pass, the hidden states of the stage before
    allow_graphs: bool


class ModelPasses:
    """Runs the spans in one pass. A span has its own if it needs prompt logprobs, or under `deterministic`."""

    def __init__(self, decoder: Decoder, backends: Backends, spec: RunnerSpec) -> None:
        self._decoder = decoder
        self._backends = backends
        self._is_deterministic = spec.settings.deterministic

    def split(self, spans: list[Span]) -> list[list[Span]]:
        """Return the spans of each pass. They stay in order if those that need prompt logprobs come last."""
        if self._is_deterministic:  # rounding depends on which sequences share a pass
            return [[span] for span in spans]
        shared = [span for span in spans if not span.needs_prompt_logprobs]
        apart = [[span] for span in spans if span.needs_prompt_logprobs]
        return [shared, *apart] if shared else apart

    def run(self, inputs: ModelInput) -> list[Tensor]:
        """Take the spans through this stage's layers, and return a tensor for each pass.

        On the last stage that is a row of logits for each span. On the others it is hidden states for the next stage.
        The next call may overwrite the last tensor.
        """
        outputs: list[Tensor] = []
        with self._backends.context():
            for index, spans_of_pass in enumerate(self.split(inputs.spans)):
                if outputs:
                    outputs[-1] = outputs[-1].clone()  # a graph uses its buffer again
                incoming = inputs.incoming[index] if inputs.incoming else None
                outputs.append(self._decoder.forward(spans_of_pass, incoming, inputs.allow_graphs))
        return outputs

    def with_finite_states(self, spans: list[Span], hidden_states: Sequence[Tensor]) -> list[Span]:
        """Return the spans whose part of each pass's hidden states has no NaN or infinity."""
        finite_spans = []
        for spans_of_pass, states in zip(self.split(spans), hidden_states, strict=True):
            slices = PackedRow(spans_of_pass).slices
            finite_spans += [span for span in spans_of_pass if torch.isfinite(states[slices[span.ticket]]).all()]
        return finite_spans
