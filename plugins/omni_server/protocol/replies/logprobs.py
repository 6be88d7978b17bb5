"""Log probabilities in the shapes of OpenAI's two text routes."""

import math

from omni_core import Logprob

_LOWEST = -9999.0  # JSON has no infinity


def finite(logprob: Logprob) -> float | None:
    """The log probability as a number that JSON can hold. The first token of an echoed prompt has none."""
    if math.isnan(logprob.logprob):
        return None
    return max(logprob.logprob, _LOWEST)


def chat_entry(logprob: Logprob) -> dict[str, object]:
    """One token of a chat reply, with its alternatives."""
    return _chat_token(logprob) | {"top_logprobs": [_chat_token(other) for other in logprob.top]}


def _chat_token(logprob: Logprob) -> dict[str, object]:
    data = _bytes_of(logprob)
    return {"token": logprob.token, "logprob": finite(logprob), "bytes": None if data is None else list(data)}


def alternatives(logprob: Logprob) -> dict[str, float | None] | None:
    """The chosen token and its alternatives, by name. Where two tokens read the same, the chosen one keeps the name."""
    if finite(logprob) is None:
        return None
    chosen_name = token_name(logprob)
    table = {}
    for other in logprob.top:
        name = token_name(other)
        if other.token_id != logprob.token_id and (name == chosen_name or name in table):
            name = f"token_id:{other.token_id}"
        table[name] = finite(other)
    table[chosen_name] = finite(logprob)
    return table


def by_token_id(logprob: Logprob) -> dict[str, object] | None:
    """One place of vLLM's `prompt_logprobs`: the token and its alternatives. A token outside those has no rank."""
    if finite(logprob) is None:
        return None
    ranked: list[tuple[int | None, Logprob]] = [(None, logprob), *enumerate(logprob.top, start=1)]
    return {
        str(each.token_id): {"logprob": finite(each), "rank": rank, "decoded_token": each.token}
        for rank, each in ranked
    }


def named_by_id(logprob: Logprob) -> Logprob:
    """The same entry, in which each token reads as `token_id:N`."""
    name = f"token_id:{logprob.token_id}"
    return Logprob(logprob.token_id, name, logprob.logprob, tuple(map(named_by_id, logprob.top)))


def token_name(logprob: Logprob) -> str:
    r"""The token's text or, if it holds part of a character, its bytes as OpenAI writes them: `bytes:\xe2\x80`."""
    data = _bytes_of(logprob)
    if data is None:
        return logprob.token
    try:
        data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return logprob.token


def characters_begun(logprob: Logprob) -> int:
    """How many characters of the text begin in this token."""
    data = _bytes_of(logprob)
    if data is None:
        return len(logprob.token)
    return sum(byte & 0xC0 != 0x80 for byte in data)  # all but UTF-8's continuation bytes


def _bytes_of(logprob: Logprob) -> bytes | None:
    """The token in UTF-8. It is None if the runner gave no bytes and the token's text has lost them."""
    if logprob.bytes is not None:
        return bytes(logprob.bytes)
    if "\ufffd" in logprob.token:
        return None
    return logprob.token.encode()
