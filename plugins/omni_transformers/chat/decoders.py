"""Two ways to get each sequence's next logits from a causal language model: packed together, or one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec
from omni_transformers.attention.kv_cache import KvCache
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.attention.packing import PackedRow, Span

# transformers has renamed this argument, and a model's own code may use an older name.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Decoder(Protocol):
    """Runs a language model on spans of sequences, and remembers each sequence's past."""

    supports_chunks: bool  # whether a prompt may be read in several spans
    cache_tokens: int | None  # how many tokens its cache can hold, or None if the cache does not grow with them

    def open(self, ticket: int, max_length: int) -> None:
        """Begin a sequence that will have at most `max_length` tokens."""

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Read the spans, and return for each the logits of the token after it. A span may be read again."""

    def release(self, ticket: int) -> None:
        """Forget a sequence, if it is known."""


class PackedDecoder:
    """The fast way: all spans go through the model in one pass, and share one KV cache."""

    supports_chunks = True

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec, cache_tokens: int) -> None:
        self.cache_tokens: int | None = cache_tokens
        self.cache = KvCache(cache_tokens)
        self.packed_model = PackedModel(model, spec, self.cache)
        self._device = spec.platform.device(spec.device_index)

    def open(self, ticket: int, max_length: int) -> None:
        self.cache.open(ticket, max_length)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        row = PackedRow(spans)
        last_indices = torch.tensor([row.slices[span.ticket].stop - 1 for span in spans]).to(self._device)
        output = self.packed_model.run(row, row.positions(), logits_to_keep=last_indices)
        return output.logits[0]

    def release(self, ticket: int) -> None:
        self.cache.release(ticket)


@dataclass
class _GenerateState:
    """Where one sequence stands in the loop of `generate`."""

    length: int  # the tokens that the model has read
    model_kwargs: dict[str, object]  # what the loop carries from step to step: the cache, the positions and the mask


class PlainDecoder:
    """The way for any architecture: each sequence takes the steps of `generate`'s own loop, with a cache of its own."""

    supports_chunks = False  # a recurrent layer takes a whole prompt or one token

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec, cache_tokens: int | None) -> None:
        self.cache_tokens = cache_tokens
        self._model = model
        self._device = spec.platform.device(spec.device_index)
        self._states: dict[int, _GenerateState] = {}

    def open(self, ticket: int, max_length: int) -> None:
        """Do nothing, as the model makes a sequence's cache in its first pass."""

    def forward(self, spans: Sequence[Span]) -> Tensor:
        return torch.stack([self._forward_one(span) for span in spans])

    def release(self, ticket: int) -> None:
        self._states.pop(ticket, None)

    def bytes_per_token(self) -> int:
        """Measure how much a sequence's cache grows with each token, on a sequence that has been read."""
        state = next(iter(self._states.values()))
        total = 0
        for name in _CACHE_ARGUMENTS:
            for layer in getattr(state.model_kwargs.get(name), "layers", ()):
                for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
                    if isinstance(tensor, Tensor):
                        total += tensor.nbytes // state.length
        return total

    def _forward_one(self, span: Span) -> Tensor:
        model = self._model
        ids = torch.tensor([span.tokens[: span.end]]).to(self._device)
        state = self._states.pop(span.ticket, None)  # if the pass fails, its half-written cache must not be kept
        if state and state.length == span.start:
            model_kwargs = state.model_kwargs
            num_new_tokens = 1 if model_kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=num_new_tokens, **model_kwargs)
        else:
            # This is a prompt or a retry. A retry reads the whole sequence, as not every cache can be rewound.
            model_kwargs = self._initial_model_kwargs(ids)
            inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **model_kwargs)
        output = model(**inputs, return_dict=True)
        model_kwargs = model._update_model_kwargs_for_generation(output, model_kwargs)
        self._states[span.ticket] = _GenerateState(span.end, model_kwargs)
        return output.logits[0, -1]

    def _initial_model_kwargs(self, ids: Tensor) -> dict[str, object]:
        """Let `generate` set up a sequence, and take the arguments with which its loop would begin."""
        return self._model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, custom_generate=_return_model_kwargs
        )


def _return_model_kwargs(
    model: PreTrainedModel,
    ids: Tensor,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: object,
    **model_kwargs: object,
) -> dict[str, object]:
    """Stand in for the decoding loop of `generate`, and decode nothing."""
    return model_kwargs
