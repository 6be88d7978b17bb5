"""What the preparers of embeddings and of scores share, and what they hand to their runners."""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from transformers import PreTrainedTokenizerBase

from omni_core import Cost, InvalidRequestError, Limits, Prepared, Preparer, PreparerSpec, Request
from omni_transformers.embed.architecture import too_long
from omni_transformers.limits import embedding_batch_limits

RequestT = TypeVar("RequestT", bound=Request)
# A batch of texts takes a core about 20 ms, so that other calls soon have their turn.
_MAX_TEXTS_AHEAD = 256
_MAX_CHARACTERS_AHEAD = 2**16
_MAX_CHARACTERS_PER_TOKEN = 8  # a text that has more is likely to be refused or cut


@dataclass(frozen=True)
class Passage:
    """The tokens of one text, or of a pair. It is pickled."""

    tokens: list[int]
    num_unpooled: int = 0  # the first tokens, which belong to a prompt that the pooling leaves out
    token_types: list[int] | None = None  # which text of a pair each token belongs to
    warnings: list[str] = field(default_factory=list)


class _TokenizedAhead(threading.local):
    def __init__(self) -> None:
        self.passages: dict[tuple[str, ...], Passage] = {}  # by their texts


class PassagePreparer(Preparer[RequestT, Passage], Generic[RequestT]):
    """The base of the preparers for encoders, whose inputs take one step each."""

    _max_length: int  # in tokens
    _tokenizer: PreTrainedTokenizerBase

    def __init__(self, spec: PreparerSpec) -> None:
        self.max_num_seqs, self.max_num_batched_tokens = embedding_batch_limits(spec.platform, spec.settings)
        self._ahead = _TokenizedAhead()

    @abstractmethod
    def _texts_in(self, fields: Mapping[str, Any]) -> tuple[object, ...]:
        """The text, or the pair, that `prepare` will give the tokenizer if these fields are valid."""

    def look_ahead(self, inputs: Iterator[Mapping[str, object]]) -> int:
        """Tokenize the next texts in one call, which the tokenizer spreads over the cores."""
        batch: list[Any] = []
        num_taken = num_characters = 0
        for texts in map(self._texts_in, islice(inputs, _MAX_TEXTS_AHEAD)):
            num_taken += 1
            size = sum(len(text) if isinstance(text, str) else math.inf for text in texts)
            if size <= _MAX_CHARACTERS_PER_TOKEN * self._max_length and (not batch or len(texts) == len(batch[0])):
                batch.append(texts)
                num_characters += int(size)
            if num_characters > _MAX_CHARACTERS_AHEAD:
                break
        self._ahead.passages = {}
        with suppress(TypeError, ValueError):  # a text that the tokenizer refuses gets its error from `prepare`
            self._ahead.passages = dict(zip(batch, self._tokenize_all(batch), strict=True)) if batch else {}
        return num_taken

    def _tokenized(self, texts: tuple[str, ...]) -> Passage:
        """All the tokens of a text or a pair."""
        return self._ahead.passages.get(texts) or self._tokenize_all([texts])[0]

    def _tokenize_all(self, batch: list[tuple[str, ...]], truncate_to: int | None = None) -> list[Passage]:
        # Even one pair goes as a batch, since the tokenizer would take an empty second text for no second text.
        columns = map(list, zip(*batch, strict=True))
        options = {"truncation": truncate_to is not None, "max_length": truncate_to}
        encoded = self._tokenizer(*columns, **options, return_attention_mask=False, verbose=False)
        types = encoded.get("token_type_ids", [None] * len(batch))
        return [Passage(ids, token_types=own) for ids, own in zip(encoded["input_ids"], types, strict=True)]

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def describe_capacity(self, limits: Limits) -> str:
        batch = f"up to {limits.max_num_seqs} texts or {limits.max_num_batched_tokens:,} tokens"
        return f"a batch holds {batch}, and a text may have {self._max_length:,} tokens"

    def _checked(self, request: RequestT, passage: Passage) -> Prepared[RequestT, Passage]:
        """Refuse a passage that is empty or too long, and state the cost of any other."""
        if len(passage.tokens) <= passage.num_unpooled:
            raise InvalidRequestError("the input has no tokens")
        if len(passage.tokens) > self._max_length:
            raise too_long(len(passage.tokens), self._max_length)
        return Prepared(request, Cost(steps=1, tokens=len(passage.tokens)), passage)
