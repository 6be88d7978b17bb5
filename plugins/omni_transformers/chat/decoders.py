"""Two ways to get each sequence's next logits from a causal language model: packed, or one at a time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

from omni_core import RunnerSpec, SetupError
from omni_transformers.attention.kv_cache import KvCache
from omni_transformers.attention.packing import Packing, Span
from omni_transformers.loading import context_length
from omni_transformers.settings import TextSettings
from omni_transformers.trials import (
    TrialError,
    passes_trial,
    require_agreement,
    trial_failure,
    trial_tokens,
    try_to_pack,
)

MAX_NUM_SEQS = 32
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers has renamed it, and own code may lag
_TRIAL_PROMPT_LENGTHS = (6, 4)
_TRIAL_STEPS = 2  # the prompt, and one token that reads the cache


@dataclass
class _Sequence:
    length: int  # tokens that the model has seen
    arguments: dict[str, Any]  # what `generate` carries from step to step: the cache, the positions and the mask


class PlainDecoder:
    """Any architecture. Each sequence takes the steps of `generate`'s own loop, with the cache that it would get."""

    chunks = False  # a recurrent layer takes a whole prompt or one token
    capacity: int | None = None

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._sequences: dict[int, _Sequence] = {}

    def open(self, ticket: int, limit: int) -> None:
        pass

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return torch.stack([self._logits(span) for span in spans])

    def bytes_per_token(self) -> int:
        """Of the caches that grow with a sequence, measured on one that is open."""
        sequence = next(iter(self._sequences.values()))
        caches = [sequence.arguments.get(name) for name in _CACHE_NAMES]
        layers = [layer for cache in caches for layer in getattr(cache, "layers", ())]
        parts = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(part.nbytes // sequence.length for part in parts if isinstance(part, torch.Tensor))

    def release(self, ticket: int) -> None:
        self._sequences.pop(ticket, None)

    def _logits(self, span: Span) -> torch.Tensor:
        ids = torch.tensor([span.tokens[: span.end]]).to(self._device)
        sequence = self._sequences.pop(span.ticket, None)
        if sequence and sequence.length == span.start:
            arguments = sequence.arguments
            new_tokens = 1 if arguments["use_cache"] else None
            inputs = self._model.prepare_inputs_for_generation(ids, next_sequence_length=new_tokens, **arguments)
        else:  # a prompt, or a retry, as not every cache can be rewound
            arguments = self._first_arguments(ids)
            inputs = self._model.prepare_inputs_for_generation(ids, is_first_iteration=True, **arguments)
        output = self._model(**inputs, return_dict=True)
        arguments = self._model._update_model_kwargs_for_generation(output, arguments)
        self._sequences[span.ticket] = _Sequence(span.end, arguments)
        return output.logits[0, -1]

    def _first_arguments(self, ids: torch.Tensor) -> dict[str, Any]:
        """Lets `generate` set everything up, with a decoding loop that only hands its arguments back."""

        def hand_back(
            model: Any, ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **rest: Any
        ) -> dict[str, Any]:
            return rest

        mask = torch.ones_like(ids)
        return self._model.generate(ids, attention_mask=mask, max_new_tokens=1, custom_generate=hand_back)


class PackedDecoder:
    chunks = True

    def __init__(self, model: Any, spec: RunnerSpec, capacity: int) -> None:
        self._model, self._spec, self.capacity = model, spec, capacity
        self._device = spec.platform.device(spec.device_index)
        self.cache = KvCache(capacity)
        self.open, self.release = self.cache.open, self.cache.release
        self.unwindowed_layers: set[int | None] = set()

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        packing = Packing(spans, self._spec, self.cache)
        last = torch.tensor([packing.rows[span.ticket].stop - 1 for span in spans]).to(self._device)
        logits = packing.run(self._model, use_cache=False, logits_to_keep=last).logits[0]
        self.unwindowed_layers = packing.unwindowed_layers
        return logits


class _StockReply(NamedTuple):
    prompt_length: int
    tokens: list[int]  # the prompt and the reply
    logits: list[torch.Tensor]  # of each step


def choose_decoder(model: Any, spec: RunnerSpec) -> PackedDecoder | PlainDecoder:
    """The fastest decoder that gives `generate`'s logits in a trial. Raises `SetupError` if neither does."""
    # The sampler applies the model's own generation settings, so `generate` must not act on them too.
    model.generation_config = transformers.GenerationConfig(use_cache=model.generation_config.use_cache is not False)
    replies: list[_StockReply] = []
    failure = trial_failure(spec, lambda: replies.extend(_stock_replies(model, spec)))
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be served: `generate` itself fails on it ({failure})")
    packed = _tried_packed_decoder(model, spec, replies)
    if packed:
        return packed
    if spec.stage[1] > 1:
        raise SetupError(f"{type(model).__name__} cannot be split: its sequences cannot be packed into one pass")
    return _tried_plain_decoder(model, spec, replies)


def _tried_packed_decoder(model: Any, spec: RunnerSpec, replies: list[_StockReply]) -> PackedDecoder | None:
    context = context_length(model.config, spec.settings)
    small = PackedDecoder(model, spec, sum(len(reply.tokens) for reply in replies))

    def trial() -> None:
        _replay(small, replies, model, spec)
        if model.generation_config.use_cache and _forgetful_layers(model, context) & small.unwindowed_layers:
            raise TrialError("its own cache has a sliding window, and its masks have none")

    if not try_to_pack(model, spec, trial):
        return None
    packed = PackedDecoder(model, spec, _capacity(spec, context, small.cache.bytes_per_token))
    packed.open(0, 1)
    packed.forward([Span(0, 0, 1, replies[0].tokens)])  # allocates the cache, so that no request pays or fails for it
    packed.release(0)
    return packed


def _forgetful_layers(model: Any, context: int | None) -> set[int]:
    """The layers of which the stock cache drops old tokens before the context is full."""
    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    forgetful = set()
    for index, layer in enumerate(cache.layers):
        window = getattr(layer, "sliding_window", None)
        if window and (context is None or window < context):
            forgetful.add(index)
    return forgetful


def _tried_plain_decoder(model: Any, spec: RunnerSpec, replies: list[_StockReply]) -> PlainDecoder:
    plain = PlainDecoder(model, spec.platform.device(spec.device_index))
    name = type(model).__name__
    # Training leaves the cache switched off in many models that work as well with it, and far faster.
    model.generation_config.use_cache = True
    failure = trial_failure(spec, lambda: _replay(plain, replies, model, spec))
    if failure:  # a model that keeps its state in its layers can still serve one whole sequence at a time
        model.generation_config.use_cache = False
        if not passes_trial(spec, lambda: _replay(plain, replies, model, spec)):
            raise SetupError(
                f"{name} cannot be served: when two sequences take turns, it does not give what `generate` gives "
                f"for each alone ({failure})"
            )
        logging.getLogger("omni_transformers").warning(
            "%s computes the whole sequence again for each token, as it fails with a cache: %s", name, failure
        )
    token_bytes = plain.bytes_per_token()
    if token_bytes:
        plain.capacity = _capacity(spec, context_length(model.config, spec.settings), token_bytes)
    for ticket in range(len(replies)):
        plain.release(ticket)
    return plain


def _stock_replies(model: Any, spec: RunnerSpec) -> list[_StockReply]:
    """What `generate` gives for the trial's prompts, each alone."""
    device, config = spec.platform.device(spec.device_index), model.config.get_text_config()
    steps = _TRIAL_STEPS
    if spec.stage[1] > 1:  # one stage cannot choose tokens
        steps = 1
    replies = []
    for salt, length in enumerate(_TRIAL_PROMPT_LENGTHS, start=1):
        ids = torch.tensor([trial_tokens(config, length, salt)]).to(device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=steps,
            return_dict_in_generate=True,
            output_logits=True,
        )
        replies.append(_StockReply(length, output.sequences[0].tolist(), list(output.logits)))
    return replies


def _replay(decoder: PackedDecoder | PlainDecoder, replies: list[_StockReply], model: Any, spec: RunnerSpec) -> None:
    """Takes the replies through the decoder together, and raises if its logits are not `generate`'s."""
    starts = [0] * len(replies)
    for ticket, reply in enumerate(replies):
        decoder.open(ticket, len(reply.tokens))
    if decoder.chunks:  # the first prompt is left with one token, and the second with two
        starts = [reply.prompt_length - 1 - ticket for ticket, reply in enumerate(replies)]
        decoder.forward([Span(ticket, 0, starts[ticket], reply.tokens) for ticket, reply in enumerate(replies)])
    logits, expected = [], []
    for step in range(len(replies[0].logits)):
        ends = [reply.prompt_length + step for reply in replies]
        spans = [Span(ticket, starts[ticket], ends[ticket], reply.tokens) for ticket, reply in enumerate(replies)]
        logits.append(decoder.forward(spans))
        expected += [reply.logits[step] for reply in replies]
        starts = ends
    require_agreement(torch.cat(logits), torch.cat(expected), model.dtype, spec.settings)


def _capacity(spec: RunnerSpec, context: int | None, token_bytes: int) -> int:
    if spec.cache_tokens:
        return spec.cache_tokens
    own = spec.settings.section(TextSettings)
    capacity = (own.kv_cache_memory_bytes or _spare_bytes(spec)) // token_bytes
    if capacity < (own.max_model_len or 2):
        raise SetupError(
            f"the KV cache holds {capacity} tokens of {token_bytes} bytes, which is less than one sequence; "
            "raise kv_cache_memory_bytes or lower max_model_len"
        )
    if not context:
        return capacity
    return min(capacity, context * (spec.settings.max_num_seqs or MAX_NUM_SEQS) * spec.stage[1])


def _spare_bytes(spec: RunnerSpec) -> int:
    sharing = spec.settings.data_parallel_size * spec.stage[1] if spec.platform.resource == "CPU" else 1
    return spec.platform.memory(spec.device_index).free // (2 * sharing)
