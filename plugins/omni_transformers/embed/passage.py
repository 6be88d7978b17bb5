"""What the preparer of an encoder hands to its runner."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Passage:
    """The tokens of one text, or of a pair. It is pickled."""

    tokens: list[int]
    num_unpooled: int = 0  # the first tokens, which belong to a prompt that the pooling leaves out
    token_types: list[int] | None = None  # which text of a pair each token belongs to
    warnings: list[str] = field(default_factory=list)
