"""Bounds the cost of tokenizing a text. Tokenizing megabytes takes many seconds, and gigabytes of memory."""

from collections.abc import Callable, Iterator, Sized

from omni_core.errors import ContextLengthError, InvalidRequestError

_MARGIN = 256  # tokens. A cut changes only those of the word that it falls in.
_MAX_CHARACTERS_PER_TOKEN = 32  # prose has about 4
_ALWAYS_ALLOWED_CHARACTERS = 2**20


def character_limit(token_limit: int) -> int:
    """The most characters of one text that are tokenized for a model that reads `token_limit` tokens."""
    return max(_ALWAYS_ALLOWED_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * token_limit)


def too_many_characters(count: int, token_limit: int) -> InvalidRequestError:
    """The refusal of a text of `count` characters, which is over `character_limit`."""
    return ContextLengthError.of(
        f"the text has {count} characters, and the limit for a model that reads {token_limit} tokens is "
        f"{character_limit(token_limit)}; shorten it",
        token_limit,
    )


def prefix_over_limit(text: str, limit: int, tokenize: Callable[[str], Sized]) -> str:
    """The text, or a start of it that has well over `limit` tokens already.

    Raises `InvalidRequestError` if that would take more than `character_limit` characters, as a flood of spaces does.
    """
    for length in _trial_lengths(len(text), limit):
        if len(tokenize(text[:length])) > limit + _MARGIN:
            return text[:length]
    return _whole(text, limit)


def is_far_too_long(text: str, limit: int, tokenize: Callable[[str], Sized]) -> bool:
    """Whether a text has well over `limit` tokens, judged from its start. Raises as `prefix_over_limit` does."""
    if len(text) <= character_limit(limit):
        return len(prefix_over_limit(text, limit, tokenize)) < len(text)
    # It is refused either way, so one short look is enough to tell which reason to give.
    if len(tokenize(text[: next(_trial_lengths(len(text), limit))])) > limit + _MARGIN:
        return True
    raise too_many_characters(len(text), limit)


def suffix_over_limit(text: str, limit: int, tokenize: Callable[[str], list[int]]) -> str:
    """The text, or an end of it that has the same last `limit` tokens. Raises as `prefix_over_limit` does."""
    for length in _trial_lengths(len(text), limit):
        tokens = tokenize(text[-length:])
        # In a long number or a run of one letter, every token depends on where the run began.
        if len(tokens) > limit + _MARGIN and tokenize(text[1 - length :])[-limit:] == tokens[-limit:]:
            return text[-length:]
    return _whole(text, limit)


def _trial_lengths(text_length: int, limit: int) -> Iterator[int]:
    """Growing lengths that are shorter than the text, up to the character limit."""
    longest = character_limit(limit)
    length = 8 * (limit + _MARGIN)
    while length < min(text_length, longest):
        yield length
        length *= 4
    if longest < text_length:
        yield longest


def _whole(text: str, limit: int) -> str:
    if len(text) > character_limit(limit):
        raise too_many_characters(len(text), limit)
    return text
