"""What the embedding preparer hands to the embedding runner."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Passage:
    """The tokens of one text. It is pickled."""

    tokens: list[int]
    num_unpooled: int  # the first tokens, which belong to a prompt that the pooling leaves out
