"""Keeps what is needed of a reply's logits to compare two sides' distributions, in about a kilobyte for each token.

The reference keeps its likeliest tokens, and a sample of the others in proportion to their probabilities. The candidate
keeps its own logprobs of those same tokens.
"""

from typing import NamedTuple

import numpy as np
import torch

from omni_parity.capture.stored.tensor_store import ESSENTIAL
from omni_parity.capture.stored.trace import LikelyTokens, Trace
from omni_parity.ops.backend import on_host, plain_torch

NUM_TOP = 64
_NUM_SAMPLED = 64


class TokenRow(NamedTuple):
    """One step's distribution, in part."""

    ids: np.ndarray  # the reference's `NUM_TOP` likeliest tokens, and then the sample of the others
    logprobs: np.ndarray  # of those
    rest: np.ndarray  # the log of the total probability of all but the likeliest
    best: np.ndarray  # this side's likeliest token


def summarise_logits(logits: torch.Tensor, ids: np.ndarray | None) -> TokenRow:
    """`ids` are those of the reference's row. With none, this side is the reference."""
    values = on_host(logits)
    with plain_torch():
        scores = values.detach().float().numpy()
    with np.errstate(all="ignore"):
        scores = scores - scores.max()
        weights = np.exp(scores)
        log_total = np.log(weights.sum(dtype=np.float64))
        if ids is None:
            ids = _choose_tokens(weights)
        ids = ids.clip(max=len(scores) - 1)
        weights[ids[:NUM_TOP]] = 0
        rest = np.log(weights.sum(dtype=np.float64)) - log_total
    return TokenRow(ids.astype(np.int32), (scores[ids] - log_total).astype(np.float32), rest, np.array(scores.argmax()))


def _choose_tokens(weights: np.ndarray) -> np.ndarray:
    if len(weights) <= NUM_TOP:
        return np.argsort(-weights)
    top = np.argpartition(-weights, NUM_TOP)[:NUM_TOP]
    others = weights.astype(np.float64)
    others[top] = 0
    cumulative = others.cumsum()
    quantiles = (np.arange(_NUM_SAMPLED) + 0.5) / _NUM_SAMPLED
    return np.concatenate([top[np.argsort(-weights[top])], np.searchsorted(cumulative, quantiles * cumulative[-1])])


def keep_rows(trace: Trace, rows: list[TokenRow]) -> None:
    with plain_torch():
        tables = [torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True)]
    trace.likely = LikelyTokens(*(trace.keep(table, ESSENTIAL) for table in tables))


def token_rows(trace: Trace | None) -> list[TokenRow]:
    """A row for each step of a reply. There are none in a recording of format 4 or earlier."""
    if trace is None or trace.likely is None:
        return []
    tables = [np.asarray(trace.array(info)) for info in trace.likely]
    return [TokenRow(*row) for row in zip(*tables, strict=True)]
