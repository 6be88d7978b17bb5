"""The table in which a step's sampled tokens leave the device. It is float32, which holds every token id exactly.

A line has the token and the row's highest logit. If any row wants logprobs, it goes on with the token's logprob, the
likeliest tokens, and their logprobs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class SampledToken(NamedTuple):
    """A token that was sampled, with the logprobs that its request wants."""

    token: int
    best_logit: float = 0  # it is NaN if any logit is
    logprob: float = 0
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest tokens with their logprobs, perhaps more than wanted


def pack_sampled(logits: Tensor, tokens: Tensor, num_alternatives: int | None = None) -> Tensor:
    """Make the table for a token of each row. It has logprobs unless `num_alternatives` is None."""
    tokens = tokens[:, None]
    columns = [tokens.float(), logits.amax(-1, keepdim=True)]
    if num_alternatives is not None:
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(num_alternatives, logits.shape[1]))
        columns += [logprobs.gather(1, tokens), top.indices.float(), top.values]
    return torch.cat(columns, dim=1)


def unpack_sampled(table: Tensor) -> list[SampledToken]:
    """Read a table that is on the host."""
    if table.shape[1] == 2:
        return [SampledToken(int(token), best_logit) for token, best_logit in table.tolist()]
    tokens = []
    for token, best_logit, logprob, *top in table.tolist():
        count = len(top) // 2
        alternatives = list(zip(map(int, top[:count]), top[count:], strict=True))
        tokens.append(SampledToken(int(token), best_logit, logprob, alternatives))
    return tokens
