"""Chooses a token from logits."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers

from omni_core import ChatRequest
from omni_transformers.chat.logit_rules import Processors, apply_processors
from omni_transformers.chat.token_tables import TokenTable, find_token

_COLDEST = 1e-6  # a lower temperature could overflow, and chooses the same
_HOT = 1e30  # a higher one may be infinite in float32, which turns the score of a banned token into NaN
_MAX_RACES = 100  # a vocabulary of a million tokens needs 14 on average, at the lowest `top_p`


class Sampler:
    """Chooses one reply's tokens. A step's cost does not depend on the size of `logit_bias`."""

    def __init__(self, request: ChatRequest, prompt_length: int, bias: TokenTable | None, rules: Processors) -> None:
        self._request, self._prompt_length, self._rules = request, prompt_length, rules
        bias = bias or TokenTable({})
        self._biased_ids, self._bias_amounts = bias.ids, bias.amounts
        self._has_shifts = bool(len(bias.ids) or request.presence_penalty or request.frequency_penalty)
        self._has_penalty = request.repetition_penalty not in (None, 1)
        self._adjusts = self._has_shifts or self._has_penalty or bool(rules.before_penalty or rules.after_penalty)
        self._shifts: torch.Tensor | None = None  # what the bias and OpenAI's penalties add to each logit
        self._counts: Counter[int] = Counter()  # of the reply's tokens that the shifts take in
        self._seen: torch.Tensor | None = None  # whether each token is in the sequence
        self._seen_length = 0

    def choose(
        self, logits: torch.Tensor, likeliest: int, tokens: Sequence[int], exponential: Callable[[], torch.Tensor]
    ) -> int:
        """The token to follow `tokens`. `likeliest` has the highest logit, and `exponential` draws the noise."""
        scores = logits
        if self._adjusts:
            scores = self._adjust(logits, tokens)
            peak, best = scores.max(0)
            if float(peak) == -torch.inf:  # an extreme penalty has overflowed for every token
                return likeliest
            likeliest = int(best)
        if not self._request.temperature:
            return likeliest
        return self._sample(scores, likeliest, tokens, exponential())

    def _adjust(self, logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        scores = apply_processors(self._rules.before_penalty, tokens, logits)
        if self._has_penalty:
            penalty = self._request.repetition_penalty or 1
            penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = torch.where(self._update_seen(logits, tokens), penalized, scores)
        scores = apply_processors(self._rules.after_penalty, tokens, scores)
        if self._has_shifts:
            scores = scores + self._update_shifts(logits, tokens)
        return scores.nan_to_num(neginf=-torch.inf)  # an extreme penalty can overflow

    def _update_seen(self, logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
        # Some models read more tokens than they have logits for.
        new = [token for token in set(tokens[self._seen_length :]) if token < len(logits)]
        self._seen.index_fill_(0, torch.tensor(new, dtype=torch.long).to(logits.device), True)
        self._seen_length = len(tokens)
        return self._seen

    def _update_shifts(self, logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        request = self._request
        if self._shifts is None:
            shifts = np.zeros(len(logits), np.float32)
            has_logit = self._biased_ids < len(logits)
            shifts[self._biased_ids[has_logit]] = self._bias_amounts[has_logit]
            self._shifts = torch.from_numpy(shifts).to(logits.device)
        for token in tokens[self._prompt_length + self._counts.total() :]:
            self._counts[token] += 1
            shift = self._bias_of(token) - request.presence_penalty - self._counts[token] * request.frequency_penalty
            self._shifts[token] = shift
        return self._shifts

    def _bias_of(self, token: int) -> float:
        index = find_token(self._biased_ids, token)
        if index is None:
            return 0.0
        return float(self._bias_amounts[index])

    def _sample(self, logits: torch.Tensor, likeliest: int, tokens: Sequence[int], times: torch.Tensor) -> int:
        request = self._request
        top_p, min_p = request.top_p or 1, request.min_p or 0
        temperature = max(request.temperature or 0, _COLDEST)
        scores = (logits - logits.max()) / temperature
        if temperature > _HOT:
            scores = scores.masked_fill(scores.isnan(), -torch.inf)
        scores = apply_processors(self._rules.before_top_k, tokens, scores)
        if request.top_k and 0 < request.top_k < len(scores):
            scores = scores.masked_fill(scores < scores.topk(request.top_k).values[-1], -torch.inf)
        if self._rules.after_min_p:  # these read the whole distribution, so the tokens must really be dropped first
            filters = [transformers.MinPLogitsWarper(min_p), *self._rules.after_min_p]
            if top_p < 1:
                filters.insert(0, transformers.TopPLogitsWarper(top_p))
            scores = apply_processors(filters, tokens, scores)
            top_p, min_p = 1, 0
        return _race(scores.softmax(0), times, top_p, min_p, likeliest)


def _race(probs: torch.Tensor, times: torch.Tensor, top_p: float, min_p: float, likeliest: int) -> int:
    """Each token has drawn a time, and the earliest wins, as in `torch.multinomial`.

    Rounding then changes the choice only at a near-tie. One draw against the running sum would choose another
    token whenever it fell among the unlikely ones.
    """
    speeds = probs / times.clamp_min(torch.finfo(torch.float32).tiny)
    if min_p:
        speeds = speeds.masked_fill(probs < min_p * probs.max(), 0)
    if top_p == 1:
        return int(speeds.argmax())
    # Racing again among the likelier tokens is cheaper than sorting the vocabulary: most winners are inside `top_p`.
    for _ in range(_MAX_RACES):
        token = int(speeds.argmax())
        likelier = probs > probs[token]
        if float((probs * likelier).sum()) < top_p:
            return token
        speeds = speeds * likelier
    return likeliest
