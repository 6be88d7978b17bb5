"""Compares two chat replies token by token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omni_core.sdk import PortableNoise
from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.measures.distributions import Divergence, divergences, logit_gap
from omni_parity.compare.measures.metrics import first_difference
from omni_parity.report.schema import OutputComparison, TokenPosition

# In half precision a step's tolerance can span most of the logits. So in a near-tie, besides, neither token is twice
# as likely as the other on the reference, and the candidate does not double or halve their odds.
_NEAR = np.log(2)
# In half precision, a few of a thousand tokens lie further apart than that by rounding alone. None lies this far.
_FAR = np.log(8)
# The values with which these fields of a request do nothing.
_NO_FILTER = {"top_k": (None, 0, -1), "top_p": (None, 1), "min_p": (None, 0)}
_NO_PENALTY = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}


def compare_distributions(reference: Trace, forced: Trace) -> list[TokenPosition]:
    """The two sides' probabilities at each position. `forced` is a run that followed the reference's tokens."""
    return token_positions(reference, divergences(reference, forced))


def token_positions(reference: Trace, steps: Sequence[Divergence]) -> list[TokenPosition]:
    tokens = reference.token_ids()
    return [
        TokenPosition(step=each.step, token=tokens[each.step - 1], chances=each.chances, moved=each.moved)
        for each in steps
        if each.step <= len(tokens) and np.isfinite(each.moved)
    ]


def add_first_other_token(
    output: OutputComparison, reference: Trace, free: Trace, watched: Trace, tolerances: Sequence[float]
) -> None:
    """Note where the reply of the `free` run leaves the reference's, and whether the two tokens were nearly tied.

    `watched` is a run of the candidate that had the reference's tokens up to there. Its logits and noise are used if
    the recording has not kept the reference's.
    """
    reference_tokens = reference.token_ids()
    candidate_tokens = free.token_ids()
    index = first_difference(reference_tokens, candidate_tokens)
    if index is None or index >= min(len(reference_tokens), len(candidate_tokens), len(tolerances)):
        return
    output.first_other_token = index + 1
    rivals = (reference_tokens[index], candidate_tokens[index])
    sides = [side for side in (reference, watched) if side.logits(index) is not None]
    if not sides:
        return
    logits = np.asarray(sides[0].logits(index))
    output.margin = _margin(reference.request, sides[0], logits, index + 1, *rivals)
    output.near_tie = bool(output.margin <= tolerances[index] * np.sqrt(np.mean(logits**2)))

    expected, actual = (logit_gap(side, index, *rivals) for side in (reference, watched))
    change = 0.0 if expected is None or actual is None else abs(actual - expected)
    output.is_far_from_tie = not (output.near_tie and change <= _FAR and output.margin <= _FAR)
    if not change <= _NEAR:
        output.near_tie = False
    if output.near_tie and output.margin > _NEAR:
        # The margin is that of the plain logits. With a filter or a penalty, the sampler may have seen a closer race.
        output.near_tie = None if has_filter_or_penalty(reference.request) else False


def has_filter_or_penalty(request: Mapping[str, object]) -> bool:
    if request.get("temperature") and any(request.get(name) not in values for name, values in _NO_FILTER.items()):
        return True
    return any(request.get(name, value) != value for name, value in _NO_PENALTY.items())


def _margin(
    request: Mapping[str, Any], trace: Trace, logits: np.ndarray, step: int, token: int, other_token: int
) -> float:
    """How far one token was ahead of another in the sampler's race, in units of logits.

    Sampling divides each probability by a draw of exponential noise, and takes the token with the largest quotient.
    """
    temperature = request.get("temperature")
    draws = [draw.noise for draw in trace.draws if draw.after_step == step]
    noise = trace.array(draws[0]) if temperature and draws else None
    if noise is None:
        return float(abs(logits[token] - logits[other_token]))

    scores = logits / temperature
    if request.get("generator_device") == "portable":  # blocks of tokens race first, and then those of one block
        size = PortableNoise.tokens_per_block
        if token // size == other_token // size:
            noise = np.resize(noise[-size:], len(logits))
        else:
            scores = np.logaddexp.reduceat(scores, np.arange(0, len(scores), size))
            token, other_token = token // size, other_token // size
    gap = scores[token] - scores[other_token] - np.log(noise[token]) + np.log(noise[other_token])
    return float(abs(gap * temperature))
