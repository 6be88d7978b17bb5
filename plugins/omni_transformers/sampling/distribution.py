"""Turns the logits of a batch into the probabilities that each sequence samples from.

A step that no row needs is skipped. Only the logits processors of a model's own rules may wait for the device.
"""

import numpy as np
import torch
from torch import Tensor

from omni_transformers.sampling.columns import SamplingBatch
from omni_transformers.sampling.logit_rules import apply_processors
from omni_transformers.sampling.penalties import PENALTY_FEATURES, Penalties, apply_offsets, apply_repetition_penalty


def adjusted_scores(logits: Tensor, batch: SamplingBatch, penalties: Penalties) -> Tensor:
    """Apply the model's rules, the penalties and the bias, in the order in which `generate` does.

    If no row has any, this returns `logits` itself.
    """
    scores = _run_processors(logits, batch, "before_penalty")
    if not PENALTY_FEATURES.isdisjoint(batch.features):
        counts, biases = penalties.count_newest(batch)
    if "repetition" in batch.features:
        scores = apply_repetition_penalty(scores, counts, batch)
    scores = _run_processors(scores, batch, "after_penalty")
    if "offsets" in batch.features:
        scores = apply_offsets(scores, counts, biases, batch)
    if scores is logits:
        return logits
    return scores.nan_to_num(neginf=-torch.inf)  # an extreme penalty can overflow


def filtered_probs(scores: Tensor, batch: SamplingBatch) -> Tensor:
    """Apply the temperature, `top_k`, `top_p` and `min_p`. A token that is dropped gets the probability 0."""
    if "temperature" in batch.features:
        scores = (scores - scores.amax(-1, keepdim=True)) / batch.floats.temperature
    if "huge temperature" in batch.features:
        scores = scores.masked_fill(scores.isnan(), -torch.inf)
    scores = _run_processors(scores, batch, "before_top_k")

    order = None  # of all the tokens, likeliest first
    if "top_k" in batch.features and batch.rows:
        max_top_k = max(row.state.top_k for row in batch.rows)
        scores = _keep_top_k(scores, scores.topk(max_top_k).values, batch.ints.top_k)
    elif "top_k" in batch.features:  # a graph must serve any `top_k`, and `top_p` needs the sort anyway
        ordered_scores, order = scores.sort(descending=True)
        scores = _keep_top_k(scores, ordered_scores, batch.ints.top_k)
    probs = _run_processors(scores, batch, "after_min_p").softmax(-1)

    lowest_kept = []
    if "top_p" in batch.features:
        lowest_kept.append(_top_p_threshold(probs, order, batch.floats.top_p))
    if "min_p" in batch.features:
        lowest_kept.append(batch.floats.min_p * probs.amax(-1, keepdim=True))
    for threshold in lowest_kept:
        probs = probs * (probs >= threshold)
    return probs


def _keep_top_k(scores: Tensor, highest_scores: Tensor, top_k: Tensor) -> Tensor:
    lowest_kept = highest_scores.gather(1, (top_k - 1).clamp_min(0)).masked_fill(top_k == 0, -torch.inf)
    return scores.masked_fill(scores < lowest_kept, -torch.inf)


def _top_p_threshold(probs: Tensor, order: Tensor | None, top_p: Tensor) -> Tensor:
    """For each row, the probability of the last token for which the likelier ones add up to less than `top_p`."""
    if order is not None:
        ordered = probs.gather(1, order)
    elif probs.is_cpu:
        ordered = _likeliest_on_host(probs, top_p[:, 0].tolist())
    else:
        ordered = probs.sort(descending=True).values
    last_kept = (ordered.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return ordered.gather(1, last_kept)


def _likeliest_on_host(probs: Tensor, top_ps: list[float]) -> Tensor:
    """Each row's probabilities in falling order, cut short where `top_p` is sure to drop the rest, and ending in 0.

    Sorting a whole vocabulary would take a CPU longer than the model does. It can look at the values for free.
    """
    rows = []
    for row, top_p in zip(probs.numpy(), top_ps, strict=True):
        floor = (1 - top_p) / len(row) / 2 if top_p <= 1 else np.inf  # the tokens below it add up to under 1 - top_p
        rows.append(np.sort(row[row >= floor])[::-1])
    ordered = np.zeros((len(rows), max(map(len, rows)) + 1), dtype=np.float32)
    for padded, row in zip(ordered, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(ordered)


def _run_processors(scores: Tensor, batch: SamplingBatch, stage: str) -> Tensor:
    """Run each row's own logits processors of one stage, which is a field of `Processors`."""
    if "processors" not in batch.features:
        return scores
    processors = [getattr(row.state.processors, stage) for row in batch.rows]
    if not any(processors):
        return scores
    rows = zip(processors, batch.rows, scores, strict=True)
    return torch.stack([apply_processors(own, row.sequence, own_scores) for own, row, own_scores in rows])
