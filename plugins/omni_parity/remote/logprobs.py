"""Reads a server's logprobs, and compares them with the reference's."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from omni_parity.capture.likely_tokens import NUM_TOP, TokenRow
from omni_parity.compare.measures.distributions import Divergence, kl_and_moved
from omni_parity.remote.client import Json

NUM_ALTERNATIVES = 20  # the most that OpenAI's API allows
_ID_PREFIX = "token_id:"  # as vLLM writes an id in the place of a token's text
_LEAST_REST = 1e-6  # below this, the sum of logprobs in float32 is noise


class Position(NamedTuple):
    """What a server says of one token of its reply."""

    token: int | None  # None if the recording does not know it
    logprobs: dict[int, float]  # of the alternatives that the recording knows
    floor: float  # a token that the server has not named has at most this logprob


class LogprobReader:
    """Knows the forms of OpenAI, vLLM and llama.cpp. A token with no id is found by its text, if no other has that."""

    def __init__(self, token_texts: Mapping[int, str]) -> None:
        counts = Counter(token_texts.values())
        self._ids = {text: token for token, text in token_texts.items() if counts[text] == 1}

    def positions(self, answer: Json) -> list[Position]:
        logprobs = answer["choices"][0].get("logprobs") or {}
        if "tokens" not in logprobs:
            return [self._position(entry, entry["top_logprobs"]) for entry in logprobs.get("content") or ()]
        return [
            self._position({"token": text}, [{"token": other, "logprob": value} for other, value in top.items()])
            for text, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
        ]

    def _position(self, chosen: Json, alternatives: list[Json]) -> Position:
        pairs = [(self._id_of(entry), entry["logprob"]) for entry in alternatives if entry["logprob"] is not None]
        known = {token: float(logprob) for token, logprob in pairs if token is not None}
        # A token that it has named by an unknown text may be any that is missing.
        unknown = [logprob for token, logprob in pairs if token is None]
        return Position(self._id_of(chosen), known, max(unknown, default=min(known.values(), default=0.0)))

    def _id_of(self, entry: Mapping[str, Any]) -> int | None:
        if "id" in entry:
            return int(entry["id"])
        if entry["token"].startswith(_ID_PREFIX):
            return int(entry["token"].removeprefix(_ID_PREFIX))
        return self._ids.get(entry["token"])


def divergence(step: int, token: int, expected: TokenRow, actual: Position) -> Divergence:
    """Compare a step over the tokens that both sides name, with all the others taken as one.

    A token that only one side names counts if that side makes it likelier than the other side can.
    """
    own = dict(zip(expected.ids.tolist(), expected.logprobs.tolist(), strict=True))
    own_floor = float(expected.logprobs[:NUM_TOP].min())
    pairs = {
        other: (own.get(other, own_floor), value)
        for other, value in actual.logprobs.items()
        if other in own or value > own_floor
    }
    pairs |= {
        other: (value, actual.floor) for other, value in own.items() if other not in pairs and value > actual.floor
    }
    logprobs = np.array(list(pairs.values())).reshape(-1, 2).T
    rests = np.log(np.maximum(1 - np.exp(logprobs).sum(axis=1), _LEAST_REST))
    kl, moved = kl_and_moved(*np.column_stack([logprobs, rests]))
    best = max(actual.logprobs, key=actual.logprobs.__getitem__, default=None)
    chances = np.exp(pairs[token]).tolist() if token in own and token in actual.logprobs else []
    return Divergence(step, kl, min(moved, 1), best == int(expected.best), chances)
