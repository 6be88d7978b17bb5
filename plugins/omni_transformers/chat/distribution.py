"""Turns the logits of a batch into the probabilities that each reply samples from.

A step that no row needs is skipped. Only the logits processors of a model's own rules may wait for the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from torch import Tensor

from omni_transformers.chat.logit_rules import Processor, apply_processors
from omni_transformers.chat.sampler import Sampler
from omni_transformers.transfers import Transfers

_MIN_TEMPERATURE = 1e-6  # a lower one could overflow, and chooses the same tokens
_HUGE_TEMPERATURE = 1e30  # a higher one may be infinite in float32, which turns the score of a banned token into NaN
Sequences = Sequence[Sequence[int]]


def adjusted_scores(logits: Tensor, samplers: list[Sampler], sequences: Sequences, transfers: Transfers) -> Tensor:
    """Apply the model's rules, the penalties and the bias, in the order in which `generate` does.

    If no row has any, this returns `logits` itself.
    """
    scores = _apply_to_each(logits, [sampler.processors.before_penalty for sampler in samplers], sequences)

    seen = [sampler.seen_tokens(tokens, logits, transfers) for sampler, tokens in zip(samplers, sequences, strict=True)]
    if any(row is not None for row in seen):
        penalties = _column([sampler.params.repetition_penalty for sampler in samplers], transfers)
        penalized = torch.where(scores < 0, scores * penalties, scores / penalties)
        scores = torch.where(_stack_with_zeros(seen), penalized, scores)
    scores = _apply_to_each(scores, [sampler.processors.after_penalty for sampler in samplers], sequences)

    offsets = [sampler.offsets(tokens, logits, transfers) for sampler, tokens in zip(samplers, sequences, strict=True)]
    if any(row is not None for row in offsets):
        scores = scores + _stack_with_zeros(offsets)
    if scores is logits:
        return logits
    return scores.nan_to_num(neginf=-torch.inf)  # an extreme penalty can overflow


def filtered_probs(scores: Tensor, samplers: list[Sampler], sequences: Sequences, transfers: Transfers) -> Tensor:
    """Apply the temperature, `top_k`, `top_p` and `min_p`. A token that is dropped gets the probability 0."""
    temperatures = [max(sampler.params.temperature, _MIN_TEMPERATURE) for sampler in samplers]
    if any(temperature != 1 for temperature in temperatures):
        scores = (scores - scores.amax(-1, keepdim=True)) / _column(temperatures, transfers)
    if max(temperatures) > _HUGE_TEMPERATURE:
        scores = scores.masked_fill(scores.isnan(), -torch.inf)
    scores = _apply_to_each(scores, [sampler.processors.before_top_k for sampler in samplers], sequences)
    scores = _keep_top_k(scores, [sampler.params.top_k for sampler in samplers], transfers)

    late_processors = [_late_processors(sampler) for sampler in samplers]
    probs = _apply_to_each(scores, late_processors, sequences).softmax(-1)

    top_ps = [1 if sampler.processors.after_min_p else sampler.params.top_p for sampler in samplers]
    min_ps = [0 if sampler.processors.after_min_p else sampler.params.min_p for sampler in samplers]
    lowest_kept = []
    if min(top_ps) < 1:
        lowest_kept.append(_top_p_threshold(probs, top_ps, transfers))
    if max(min_ps) > 0:
        lowest_kept.append(_column(min_ps, transfers) * probs.amax(-1, keepdim=True))
    for threshold in lowest_kept:
        probs = probs * (probs >= threshold)
    return probs


def _late_processors(sampler: Sampler) -> list[Processor]:
    """Some rules read the whole distribution, so `top_p` and `min_p` must really drop their tokens before those run."""
    if not sampler.processors.after_min_p:
        return []
    filters = []
    if sampler.params.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(sampler.params.top_p))
    filters.append(transformers.MinPLogitsWarper(sampler.params.min_p))
    return filters + sampler.processors.after_min_p


def _keep_top_k(scores: Tensor, top_ks: list[int], transfers: Transfers) -> Tensor:
    top_ks = [top_k if 0 < top_k < scores.shape[1] else 0 for top_k in top_ks]
    if not any(top_ks):
        return scores
    counts = transfers.upload(np.array(top_ks, dtype=np.int64)[:, None])
    lowest_kept = scores.topk(max(top_ks)).values.gather(1, (counts - 1).clamp_min(0))
    return scores.masked_fill((scores < lowest_kept) & (counts > 0), -torch.inf)


def _top_p_threshold(probs: Tensor, top_ps: list[float], transfers: Transfers) -> Tensor:
    """For each row, the probability of the last token for which the likelier ones add up to less than `top_p`."""
    ordered = _likeliest_on_host(probs, top_ps) if probs.is_cpu else probs.sort(descending=True).values
    limits = _column([top_p if top_p < 1 else torch.inf for top_p in top_ps], transfers)
    last_kept = (ordered.cumsum(-1)[:, :-1] < limits).sum(-1, keepdim=True)
    return ordered.gather(1, last_kept)


def _likeliest_on_host(probs: Tensor, top_ps: list[float]) -> Tensor:
    """Each row's probabilities in falling order, cut short where `top_p` is sure to drop the rest, and ending in 0.

    Sorting a whole vocabulary would take a CPU longer than the model does. It can look at the values for free.
    """
    rows = []
    for row, top_p in zip(probs.numpy(), top_ps, strict=True):
        floor = (1 - top_p) / len(row) / 2 if top_p < 1 else np.inf  # all the tokens below it add up to under 1 - top_p
        rows.append(np.sort(row[row >= floor])[::-1])
    ordered = np.zeros((len(rows), max(map(len, rows)) + 1), dtype=np.float32)
    for padded, row in zip(ordered, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(ordered)


def _apply_to_each(scores: Tensor, processors: list[list[Callable]], sequences: Sequences) -> Tensor:
    """Run each row's own logits processors."""
    if not any(processors):
        return scores
    rows = zip(processors, sequences, scores, strict=True)
    return torch.stack([apply_processors(own, sequence, row) for own, sequence, row in rows])


def _column(values: Sequence[float], transfers: Transfers) -> Tensor:
    with np.errstate(over="ignore"):  # a huge value becomes infinite, as it would in any op on float32
        return transfers.upload(np.array(values, dtype=np.float32)[:, None])


def _stack_with_zeros(rows: list[Tensor | None]) -> Tensor:
    zeros = torch.zeros_like(next(row for row in rows if row is not None))
    return torch.stack([zeros if row is None else row for row in rows])
