"""The two ways to guess a sequence's next tokens. A wrong guess costs time, and changes no reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from omni_core import CacheFullError, DeviceOutOfMemoryError, RunnerSpec, SetupError
from omni_core.sdk import Transfers
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.compiled import without_compiler
from omni_transformers.decoding.decoder_choice import choose_decoder
from omni_transformers.decoding.warm_up import start_compiling, start_graphs
from omni_transformers.limits import context_length
from omni_transformers.model.loading import load_config, load_tokenizer
from omni_transformers.model.stages import load_stage
from omni_transformers.settings import TextSettings

_NGRAM = 3  # a shorter match is wrong more often than not
_DRAFT_CACHE_SHARE = 8  # the draft model's cache takes at most one such part of what the model's own may
_PREFILL_CHUNK = 512


class Drafter(ABC):
    """Guesses tokens. It knows a sequence by its ticket, and may take it that a sequence only ever grows."""

    @abstractmethod
    def draft(self, spans: Sequence[Span], counts: Sequence[int]) -> list[list[int]]:
        """For each sequence, guess up to so many of the tokens after its last."""

    @abstractmethod
    def expects_draft(self, span: Span) -> bool:
        """Whether the sequence is likely to get a draft after its next token, which is not known yet."""

    @abstractmethod
    def release(self, ticket: int) -> None:
        """Forget a sequence, if it is known."""


class NgramDrafter(Drafter):
    """Finds a sequence's last few tokens earlier in it, and guesses that it goes on as it did there."""

    def __init__(self) -> None:
        self._ends: dict[int, dict[tuple[int, ...], int]] = {}  # by ticket: where each n-gram last ended
        self._num_read: dict[int, int] = {}

    def draft(self, spans: Sequence[Span], counts: Sequence[int]) -> list[list[int]]:
        drafts = []
        for span, count in zip(spans, counts, strict=True):
            following = span.tokens[(end := self._match(span)) : end + count] if count else []
            drafts.append([following[index % len(following)] for index in range(count)] if following else [])
        return drafts

    def expects_draft(self, span: Span) -> bool:
        return self._match(span) < len(span.tokens)

    def release(self, ticket: int) -> None:
        self._ends.pop(ticket, None)
        self._num_read.pop(ticket, None)

    def _match(self, span: Span) -> int:
        """Where the last n-gram has ended before or, if it is new, the end of the sequence."""
        tokens = span.tokens
        ends = self._ends.setdefault(span.ticket, {})
        for end in range(self._num_read.get(span.ticket, _NGRAM), len(tokens)):
            ends[tuple(tokens[end - _NGRAM : end])] = end
        self._num_read[span.ticket] = max(len(tokens), _NGRAM)
        return ends.get(tuple(tokens[-_NGRAM:]), len(tokens))


class ModelDrafter(Drafter):
    """Guesses the likeliest tokens of a small model, which has a KV cache of its own."""

    def __init__(self, spec: RunnerSpec, max_sequences: int) -> None:
        self._num_logits = load_config(spec.model, spec.settings).get_text_config().vocab_size  # that may be drafted
        spec = _spec_of_draft_model(spec, max_sequences)
        self._transfers = Transfers(spec)
        self._backends = Backends(spec)
        stage = load_stage(spec)
        with without_compiler(stage.model):
            self._decoder, _ = choose_decoder(stage, self._backends, spec)
        if self._decoder.packed is None:
            raise SetupError(f"speculative_model {spec.model} takes the plain path, whose cache cannot go back")
        start_compiling(self._decoder, stage, spec)
        start_graphs(self._decoder, stage, None, spec)
        self._num_ids = stage.model.config.get_text_config().vocab_size
        self._context_length = context_length(stage.model.config, spec.settings)
        self._computed: dict[int, list[int]] = {}  # by ticket: the end of what is in the cache, from `_starts` on
        self._starts: dict[int, int] = {}

    def draft(self, spans: Sequence[Span], counts: Sequence[int]) -> list[list[int]]:
        sequences = {span.ticket: list(span.tokens) for span in spans}
        lengths = {
            span.ticket: min(len(span.tokens) + count, self._context_length or len(span.tokens) + count)
            for span, count in zip(spans, counts, strict=True)
        }
        try:
            self._extend(sequences, lengths)
        except (CacheFullError, DeviceOutOfMemoryError):  # they begin again when they next get a draft
            for ticket in list(self._starts):
                self.release(ticket)
        return [sequences[span.ticket][len(span.tokens) :] for span in spans]

    def expects_draft(self, span: Span) -> bool:
        return True

    def release(self, ticket: int) -> None:
        self._decoder.release(ticket)
        self._computed.pop(ticket, None)
        self._starts.pop(ticket, None)

    def _extend(self, sequences: dict[int, list[int]], lengths: dict[int, int]) -> None:
        """Add tokens to the sequences until they have these lengths."""
        positions = {ticket: self._valid_length(ticket, tokens) for ticket, tokens in sequences.items()}
        certain = {ticket: len(tokens) - 1 for ticket, tokens in sequences.items()}
        for ticket, tokens in sequences.items():
            if len(tokens) < lengths[ticket]:
                self._starts[ticket], self._computed[ticket] = positions[ticket], []
        while growing := [ticket for ticket, tokens in sequences.items() if len(tokens) < lengths[ticket]]:
            ends = {ticket: min(positions[ticket] + _PREFILL_CHUNK, len(sequences[ticket])) for ticket in growing}
            spans = [
                Span(ticket, positions[ticket], ends[ticket], sequences[ticket], rewinds_to=certain[ticket])
                for ticket in growing
            ]
            spans.sort(key=lambda span: (span.num_tokens, span.end))
            if any(max(span.tokens[span.start : span.end]) >= self._num_ids for span in spans):
                return  # the model has rows of padding in its vocabulary that this one lacks
            logits = self._decoder.forward(spans, allow_graphs=True)
            [best] = self._transfers.download([logits[:, : self._num_logits].argmax(-1)])
            for span, token in zip(spans, best.tolist(), strict=True):
                self._computed[span.ticket] += span.tokens[span.start : span.end]
                positions[span.ticket] = span.end
                if span.end == len(span.tokens):
                    sequences[span.ticket].append(token)

    def _valid_length(self, ticket: int, tokens: list[int]) -> int:
        """How much of a sequence is in the cache. Its last token is computed in any case, for its logits."""
        length = self._starts.get(ticket, 0)
        for computed, token in zip(self._computed.get(ticket, ()), tokens[length:-1], strict=False):
            if computed != token:
                break
            length += 1
        return length


def _spec_of_draft_model(spec: RunnerSpec, max_sequences: int) -> RunnerSpec:
    """The draft model shares the device, the dtype and the transforms, and has a small cache."""
    text = spec.settings.section(TextSettings)
    assert text.speculative_model is not None
    memory = text.kv_cache_memory_bytes or spec.platform.memory(spec.device_index).free // 2
    own = {"max_num_seqs": max_sequences, "lora_modules": None, "default_lora": None, "variant": None, "revision": None}
    settings = spec.settings.model_copy(update=own | {"tensor_parallel_size": 1})
    cache = {
        "kv_cache_memory_bytes": memory // _DRAFT_CACHE_SHARE,
        "gpu_memory_utilization": None,
        "max_model_len": None,
    }
    settings = settings.with_section(text.model_copy(update=cache))
    vocabularies = [
        load_tokenizer(*each).get_vocab() for each in ((spec.model, spec.settings), (text.speculative_model, settings))
    ]
    shared = vocabularies[0].keys() & vocabularies[1].keys()
    if len(shared) < 0.9 * len(vocabularies[0]) or any(
        vocabularies[0][each] != vocabularies[1][each] for each in shared
    ):
        raise SetupError(f"speculative_model {text.speculative_model} has another vocabulary than {spec.model}")
    return replace(spec, model=text.speculative_model, settings=settings, probes=(), cache_tokens=None, rank=0)
