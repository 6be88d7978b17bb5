"""Chooses a token from logits."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch

from omni_core import ChatRequest

_COLDEST = 1e-6  # a lower temperature could overflow, and chooses the same


def adjusts_logits(request: ChatRequest) -> bool:
    penalties = (request.repetition_penalty != 1, request.presence_penalty, request.frequency_penalty)
    return any((*penalties, request.logit_bias))


def adjust(logits: torch.Tensor, request: ChatRequest, tokens: Sequence[int], prompt_length: int) -> torch.Tensor:
    logits = logits.clone()
    if (penalty := request.repetition_penalty) and penalty != 1:
        seen = torch.tensor(sorted(set(tokens))).to(logits.device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    shifts = dict(request.logit_bias or {})
    for token, count in Counter(tokens[prompt_length:]).items():
        shifts[token] = shifts.get(token, 0) - request.presence_penalty - count * request.frequency_penalty
    if shifts:
        amounts = torch.tensor(list(shifts.values()), dtype=logits.dtype)
        logits[torch.tensor(list(shifts)).to(logits.device)] += amounts.to(logits.device)
    return logits.nan_to_num(neginf=-torch.inf)  # an extreme penalty can overflow


def sample(logits: torch.Tensor, request: ChatRequest, exponential: Callable[[], torch.Tensor]) -> int:
    """Each token draws a time, and the earliest wins, as in `torch.multinomial`.

    Rounding then changes the choice only at a near-tie. One draw against the running sum would choose another
    token whenever it fell among the unlikely ones.
    """
    if not request.temperature:
        return int(logits.argmax())
    scores = (logits - logits.max()) / max(request.temperature, _COLDEST)
    if request.top_k and 0 < request.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(request.top_k).values[-1], -torch.inf)
    chances = scores.softmax(0)
    speeds = chances / exponential().clamp_min(torch.finfo(torch.float32).tiny)
    if request.min_p:
        speeds = speeds.masked_fill(chances < request.min_p * chances.max(), 0)
    while True:  # cheaper than sorting the vocabulary, as the winner is mostly inside `top_p`
        token = int(speeds.argmax())
        likelier = chances > chances[token]
        if not request.top_p or request.top_p == 1 or float((chances * likelier).sum()) < request.top_p:
            return token
        speeds = speeds * likelier
