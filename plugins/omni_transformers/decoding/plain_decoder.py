"""The decoder for any architecture: each sequence takes the steps of `generate`'s own loop, with a cache of its own."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import CacheFullError, RunnerSpec
from omni_transformers.adapters.layers import Adapters
from omni_transformers.attention.packing import Span

# transformers has renamed this argument, and a model's own code may use an older name.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass
class _GenerateState:
    """Where one sequence stands in the loop of `generate`."""

    length: int  # the tokens that the model has computed
    model_kwargs: dict[str, object]  # what the loop carries from step to step: the cache, the positions and the mask


class PlainDecoder:
    """A `Decoder` that runs the stock model on one sequence at a time."""

    supports_chunks = False  # some models' caches take only a whole prompt or one token
    packed = None

    def __init__(
        self, model: PreTrainedModel, spec: RunnerSpec, cache_tokens: int | None, adapters: Adapters | None = None
    ) -> None:
        self._adapters = adapters
        self.cache_tokens = cache_tokens
        self._model = model
        self._is_bit_exact = spec.is_bit_exact
        self._device = spec.platform.device(spec.device_index)
        self._states: dict[int, _GenerateState] = {}

    def forward(self, spans: Sequence[Span], incoming: Tensor | None = None, allow_graphs: bool = False) -> Tensor:
        lengths = {ticket: state.length for ticket, state in self._states.items()}
        lengths |= {span.ticket: span.end for span in spans}
        if self.cache_tokens and len(lengths) > 1 and sum(lengths.values()) > self.cache_tokens:
            raise CacheFullError("the KV cache is full")
        return torch.cat([self._forward_one(span) for span in spans])

    def cache_share(self, ticket: int) -> int:
        return self._states[ticket].length if ticket in self._states else 0

    def release(self, ticket: int) -> None:
        self._states.pop(ticket, None)

    def bytes_per_token(self) -> int:
        """Measure how much a sequence's cache grows with each token, on a sequence that has been prefilled."""
        state = next(iter(self._states.values()))
        total = 0
        for name in _CACHE_ARGUMENTS:
            for layer in getattr(state.model_kwargs.get(name), "layers", ()):
                for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
                    if isinstance(tensor, Tensor):
                        total += tensor.nbytes // state.length
        return total

    def _forward_one(self, span: Span) -> Tensor:
        state = self._states.get(span.ticket)
        starts_over = state is None or state.length != span.start
        # Prefilled whole, the sequence would get other bits, or would not fit the inputs that describe its pictures.
        retakes_steps = self._is_bit_exact or span.pictures is not None
        if retakes_steps and starts_over and 0 < span.prompt_length < span.end:
            self._run_model(span._replace(start=0, end=span.prompt_length))
            for position in range(span.prompt_length, span.end - 1):
                self._run_model(span._replace(start=position, end=position + 1))
            span = span._replace(start=span.end - 1)
        return self._run_model(span)

    def _run_model(self, span: Span) -> Tensor:
        model = self._model
        ids = torch.tensor([span.tokens[: span.end]]).to(self._device)
        state = self._states.pop(span.ticket, None)  # if the pass fails, its half-written cache must not be kept
        if state and state.length == span.start:
            model_kwargs = state.model_kwargs
            num_new_tokens = 1 if model_kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=num_new_tokens, **model_kwargs)
        else:
            # This is a prompt or a retry. A retry computes the whole sequence, as not every cache can be rewound.
            model_kwargs = self._initial_model_kwargs(ids, span)
            inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **model_kwargs)
            if span.needs_prompt_logprobs and "logits_to_keep" in inputs:
                inputs["logits_to_keep"] = 0
        with self._adapters.of_sequence(span.loras) if self._adapters else nullcontext():
            output = model(**inputs, return_dict=True)
        model_kwargs = model._update_model_kwargs_for_generation(output, model_kwargs, model.config.is_encoder_decoder)
        self._states[span.ticket] = _GenerateState(span.end, model_kwargs)
        return output.logits[0, -span.num_tokens if span.needs_prompt_logprobs else -1 :]

    def _initial_model_kwargs(self, ids: Tensor, span: Span) -> dict[str, object]:
        """Let `generate` set up a sequence, and take the arguments with which its loop would begin."""
        inputs = {"attention_mask": torch.ones_like(ids)}
        if span.pictures:
            inputs |= span.pictures.on_device(self._device, self._model.dtype)
        return initial_model_kwargs(self._model, ids, **inputs)


def initial_model_kwargs(model: PreTrainedModel, ids: Tensor, **inputs: object) -> dict[str, object]:
    return model.generate(ids, **inputs, max_new_tokens=1, custom_generate=_return_model_kwargs)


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
