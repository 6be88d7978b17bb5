"""Two ways to get each sequence's next logits from a causal language model: packed, or one at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from omni_core import RunnerSpec, SetupError
from omni_transformers._attention import Packing, Span, require_agreement, try_to_pack
from omni_transformers._kv_cache import KvCache
from omni_transformers._loading import context_length
from omni_transformers._settings import TextSettings

MAX_NUM_SEQS = 32
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class PlainDecoder:
    """Any architecture, with its own kind of cache for each sequence."""

    chunks = False  # a recurrent layer takes a whole prompt or one token
    capacity: int | None = None

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._caches: dict[int, tuple[int, Any]] = {}  # with the position that each has reached
        self._last_only = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )

    def open(self, ticket: int, limit: int) -> None:
        pass

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return torch.stack([self._logits(span) for span in spans])

    def _logits(self, span: Span) -> torch.Tensor:
        start, cache = self._caches.pop(span.ticket, (0, None))
        if start != span.start:  # a retry, and not every cache can be rewound
            start, cache = 0, None
        ids = torch.tensor([span.tokens[: span.end]]).to(self._device)
        state = {"next_sequence_length": span.end - start, "cache": cache, "is_first_iteration": not start}
        output = self._model(
            **self._model.prepare_inputs_for_generation(ids, **state, use_cache=True, **self._last_only)
        )
        if (cache := getattr(output, "cache", None)) is not None:
            self._caches[span.ticket] = (span.end, cache)
        return output.logits[0, -1]

    def bytes_per_token(self) -> int:
        """Of the caches that grow with a sequence, from the one that is open."""
        layers = [(end, layer) for end, cache in self._caches.values() for layer in getattr(cache, "layers", ())]
        parts = [(end, getattr(layer, name, None)) for end, layer in layers for name in ("keys", "values")]
        return sum(part.nbytes // end for end, part in parts if isinstance(part, torch.Tensor))

    def release(self, ticket: int) -> None:
        self._caches.pop(ticket, None)


class PackedDecoder:
    chunks = True

    def __init__(self, model: Any, spec: RunnerSpec, capacity: int) -> None:
        self._model, self._spec, self.capacity = model, spec, capacity
        self._device = spec.platform.device(spec.device_index)
        self.cache = KvCache(capacity)
        self.open, self.release = self.cache.open, self.cache.release

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        packing = Packing(spans, self._spec, self.cache)
        last = torch.tensor([packing.rows[span.ticket].stop - 1 for span in spans]).to(self._device)
        return packing.run(self._model, use_cache=False, logits_to_keep=last).logits[0]


def choose_decoder(model: Any, spec: RunnerSpec) -> PackedDecoder | PlainDecoder:
    """Packed, if an experiment shows that it gives what the stock model gives."""
    device, config = spec.platform.device(spec.device_index), model.config.get_text_config()
    context = context_length(model.config, spec.settings)
    first, second = ([(7 + step * 31 * index) % config.vocab_size for index in range(6)] for step in (1, 2))
    plain = PlainDecoder(model, device)
    expected = plain.forward([Span(0, 0, 6, first), Span(1, 0, 4, second)])
    plain.release(1)
    token_bytes = plain.bytes_per_token()
    plain.release(0)

    def trial() -> None:
        nonlocal token_bytes
        if getattr(model, "_is_stateful", False) or set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            raise NotImplementedError("it has layers other than attention that mix tokens")
        if (switch := _rope_switch(config)) and switch < (context or switch + 1):
            raise NotImplementedError(f"its positions depend on the longest sequence; max_model_len={switch} avoids it")
        packed = PackedDecoder(model, spec, 12)
        for ticket in (0, 1):
            packed.open(ticket, 6)
        packed.forward([Span(0, 0, 5, first), Span(1, 0, 2, second)])
        require_agreement(packed.forward([Span(0, 5, 6, first), Span(1, 2, 4, second)]), expected, model.dtype)
        token_bytes = packed.cache.bytes_per_token

    if not try_to_pack(model, spec.platform, trial):
        plain.capacity = _capacity(spec, context, token_bytes) if token_bytes else None
        return plain
    packed = PackedDecoder(model, spec, _capacity(spec, context, token_bytes))
    packed.open(0, 1)
    packed.forward([Span(0, 0, 1, first)])  # allocates the cache now, so that no request pays or fails for it
    packed.release(0)
    return packed


def _rope_switch(config: Any) -> int:
    """The length past which the rotary embedding changes its frequencies, or 0."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return parameters.get("original_max_position_embeddings") or config.max_position_embeddings
    return 0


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
    return (
        min(capacity, context * (spec.settings.max_num_seqs or MAX_NUM_SEQS) * spec.stage[1]) if context else capacity
    )


def _spare_bytes(spec: RunnerSpec) -> int:
    sharing = spec.settings.data_parallel_size * spec.stage[1] if spec.platform.resource == "CPU" else 1
    return spec.platform.memory(spec.device_index).free // (2 * sharing)
