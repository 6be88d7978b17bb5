"""What the preparers of embeddings and of scores share, and what they hand to their runners."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from omni_core import Cost, InvalidRequestError, Limits, Prepared, Preparer, PreparerSpec, Request
from omni_transformers.embed.architecture import too_long
from omni_transformers.limits import embedding_batch_limits

RequestT = TypeVar("RequestT", bound=Request)


@dataclass(frozen=True)
class Passage:
    """The tokens of one text, or of a pair. It is pickled."""

    tokens: list[int]
    num_unpooled: int = 0  # the first tokens, which belong to a prompt that the pooling leaves out
    token_types: list[int] | None = None  # which text of a pair each token belongs to
    warnings: list[str] = field(default_factory=list)


class PassagePreparer(Preparer[RequestT, Passage], Generic[RequestT]):
    """The base of the preparers for encoders, whose inputs take one step each."""

    _max_length: int  # in tokens

    def __init__(self, spec: PreparerSpec) -> None:
        self.max_num_seqs, self.max_num_batched_tokens = embedding_batch_limits(spec.platform)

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
