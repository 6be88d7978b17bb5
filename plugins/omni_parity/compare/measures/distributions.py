"""Compares two sides' distributions of a reply's next token, after the same tokens."""

from typing import NamedTuple

import numpy as np

from omni_parity.capture.likely_tokens import NUM_TOP, TokenRow, token_rows
from omni_parity.capture.stored.trace import Trace


class Divergence(NamedTuple):
    """How far the candidate's distribution is from the reference's, at one step."""

    step: int
    kl: float  # in nats
    moved: float  # the total variation distance
    has_same_top: bool
    chances: list[float]  # of the reference's token on each side; it is empty if they were not kept


def divergences(reference: Trace, candidate: Trace) -> list[Divergence]:
    """One for each step that can be compared. The candidate must have followed the reference's tokens.

    Where both sides have kept all their logits, the figures are exact. Elsewhere they come from the likely tokens.
    """
    tokens = reference.token_ids()
    rows = list(zip(token_rows(reference), token_rows(candidate), strict=False))
    found = []
    for index, infos in enumerate(zip(reference.steps, candidate.steps, strict=False)):
        token = tokens[index] if index < len(tokens) else -1
        expected, actual = reference.array(infos[0]), candidate.array(infos[1])
        if expected is not None and actual is not None:
            found.append(divergence_of_logits(index + 1, token, expected, actual))
        elif index < len(rows):
            found.append(_of_rows(index + 1, token, *rows[index]))
    return found


def logit_gap(trace: Trace, index: int, token: int, other_token: int) -> float | None:
    """By how much one token's logit exceeds another's at a step, if the trace has kept both."""
    logits = trace.logits(index)
    if logits is not None:
        return float(logits[token] - logits[other_token])
    for row in token_rows(trace)[index : index + 1]:
        logprobs = dict(zip(row.ids.tolist(), row.logprobs.tolist(), strict=True))
        if token in logprobs and other_token in logprobs:
            return logprobs[token] - logprobs[other_token]
    return None


def kl_terms(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """For two sets of logprobs, terms whose mean under the first is their KL divergence. None of them is negative."""
    with np.errstate(all="ignore"):
        log_ratios = np.where(np.isneginf(expected), 0, actual - expected)
        return np.expm1(log_ratios) - log_ratios


def kl_and_moved(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """The KL divergence and the total variation distance of two whole distributions, from their logprobs."""
    with np.errstate(all="ignore"):
        first, second = np.exp(expected), np.exp(actual)
        # This is `kl_terms` times the first, in a form that cannot overflow.
        terms = np.where(first > 0, first * (expected - actual), 0) + second - first
    return max(float(terms.sum()), 0), float(np.abs(first - second).sum() / 2)


def divergence_of_logits(step: int, token: int, expected: np.ndarray, actual: np.ndarray) -> Divergence:
    with np.errstate(all="ignore"):
        expected, actual = (logits - np.logaddexp.reduce(logits) for logits in (expected, actual))
    chances = [float(np.exp(logprobs[token])) for logprobs in (expected, actual)]
    return Divergence(step, *kl_and_moved(expected, actual), bool(expected.argmax() == actual.argmax()), chances)


def _of_rows(step: int, token: int, expected: TokenRow, actual: TokenRow) -> Divergence:
    """The likeliest tokens count exactly, and so does the total of the others. Their sample gives what is left."""
    kl, moved = kl_and_moved(*(np.append(row.logprobs[:NUM_TOP], row.rest) for row in (expected, actual)))
    rest = float(np.exp(expected.rest))
    if rest > 0 and np.isfinite(actual.rest):
        first, second = (row.logprobs[NUM_TOP:] for row in (expected, actual))
        kl += rest * float(kl_terms(first - expected.rest, second - actual.rest).mean())
        moved_in_total = abs(float(np.exp(actual.rest)) - rest)
        moved += max(rest * float(np.abs(np.expm1(second - first)).mean()) - moved_in_total, 0) / 2
    places = np.flatnonzero(expected.ids == token)
    chances = [float(np.exp(row.logprobs[place])) for place in places[:1] for row in (expected, actual)]
    return Divergence(step, kl, min(moved, 1), bool(expected.best == actual.best), chances)
