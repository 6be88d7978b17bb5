"""Compares two chat replies token by token."""

import numpy as np

from omni_core.sdk import PortableNoise
from omni_parity.capture.trace import Trace
from omni_parity.compare.metrics import first_difference
from omni_parity.report.schema import OutputComparison, StepError, TokenPosition


def compare_distributions(reference: Trace, forced: Trace) -> list[TokenPosition]:
    """The two sides' probabilities at each position. `forced` is a run that followed the reference's tokens."""
    positions = []
    steps = zip(reference.token_ids(), reference.steps, forced.steps, strict=False)
    for step, (token, reference_step, forced_step) in enumerate(steps, 1):
        reference_logits = reference.array(reference_step)
        candidate_logits = forced.array(forced_step)
        if reference_logits is None or candidate_logits is None or not np.isfinite(candidate_logits).all():
            continue
        reference_probs = _softmax(reference_logits)
        candidate_probs = _softmax(candidate_logits)
        chances = [reference_probs[token], candidate_probs[token]]
        moved = np.abs(reference_probs - candidate_probs).sum() / 2
        positions.append(TokenPosition(step=step, token=token, chances=chances, moved=moved))
    return positions


def add_first_other_token(output: OutputComparison, reference: Trace, free: Trace, steps: list[StepError]) -> None:
    """Note where the reply of the `free` run leaves the reference's, and whether the two tokens were nearly tied."""
    reference_tokens = reference.token_ids()
    candidate_tokens = free.token_ids()
    index = first_difference(reference_tokens, candidate_tokens)
    if index is None or index >= min(len(reference_tokens), len(candidate_tokens), len(steps)):
        return
    output.first_other_token = index + 1
    logits = reference.array(reference.steps[index])
    if logits is None:
        return
    output.margin = _margin(reference, logits, index + 1, reference_tokens[index], candidate_tokens[index])
    logit_tolerance = steps[index].band * np.sqrt(np.mean(logits**2))
    output.near_tie = bool(output.margin <= logit_tolerance)


def _margin(trace: Trace, logits: np.ndarray, step: int, token: int, other_token: int) -> float:
    """How far one token was ahead of another in the sampler's race, in units of logits.

    Sampling divides each probability by a draw of exponential noise, and takes the token with the largest quotient.
    """
    temperature = trace.request.get("temperature")
    draws = [draw.noise for draw in trace.draws if draw.after_step == step]
    noise = trace.array(draws[0]) if temperature and draws else None
    if noise is None:
        return float(abs(logits[token] - logits[other_token]))

    scores = logits / temperature
    if trace.request.get("generator_device") == "portable":  # blocks of tokens race first, and then those of one block
        size = PortableNoise.tokens_per_block
        if token // size == other_token // size:
            noise = np.resize(noise[-size:], len(logits))
        else:
            scores = np.logaddexp.reduceat(scores, np.arange(0, len(scores), size))
            token, other_token = token // size, other_token // size
    gap = scores[token] - scores[other_token] - np.log(noise[token]) + np.log(noise[other_token])
    return float(abs(gap * temperature))


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
