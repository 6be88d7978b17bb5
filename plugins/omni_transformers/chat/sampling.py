"""Chooses a token from logits. From the same noise, it chooses what transformers' `generate` does."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import transformers
from torch import Tensor

from omni_core import ChatRequest
from omni_transformers.chat.logit_rules import Processors, apply_processors
from omni_transformers.chat.token_tables import TokenTable

_MIN_TEMPERATURE = 1e-6  # a lower one could overflow, and chooses the same tokens
_HUGE_TEMPERATURE = 1e30  # a higher one may be infinite in float32, which turns the score of a banned token into NaN
_MAX_TOP_P_ROUNDS = 100  # a vocabulary of a million tokens needs 14 on average, at the lowest `top_p`


@dataclass(frozen=True)
class SamplingParams:
    """The sampling fields of a prepared request, with a number in each."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float

    @classmethod
    def of(cls, request: ChatRequest) -> Self:
        return cls(
            temperature=request.temperature or 0,
            top_k=request.top_k or 0,
            top_p=request.top_p or 1,
            min_p=request.min_p or 0,
            repetition_penalty=request.repetition_penalty or 1,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
        )


class Sampler:
    """Chooses the tokens of one reply. The cost of a step does not depend on the size of `logit_bias`."""

    def __init__(
        self, params: SamplingParams, prompt_length: int, logit_bias: TokenTable | None, processors: Processors
    ) -> None:
        self._params = params
        self._processors = processors
        self._repetition_penalty = None
        if params.repetition_penalty != 1:
            self._repetition_penalty = _RepetitionPenalty(params.repetition_penalty)
        self._offsets = None
        if logit_bias or params.presence_penalty or params.frequency_penalty:
            self._offsets = _LogitOffsets(params, prompt_length, logit_bias)
        self._adjusts_logits = any(
            [self._repetition_penalty, self._offsets, processors.before_penalty, processors.after_penalty]
        )

    def sample(
        self, logits: Tensor, best_token: int, sequence: Sequence[int], draw_noise: Callable[[Tensor], Tensor]
    ) -> int:
        """Choose the token that follows the sequence.

        `best_token` has the highest logit. `draw_noise` returns exponential noise in the shape of its argument.
        """
        scores = logits
        if self._adjusts_logits:
            scores = self._adjust(logits, sequence)
            best = scores.max(dim=0)
            if float(best.values) == -torch.inf:  # an extreme penalty has overflowed for every token
                return best_token
            best_token = int(best.indices)
        if self._params.temperature == 0:
            return best_token
        return self._sample_randomly(scores, best_token, sequence, draw_noise(logits))

    def _adjust(self, logits: Tensor, sequence: Sequence[int]) -> Tensor:
        """Apply the model's rules, the penalties and the bias, in the order in which `generate` does."""
        scores = apply_processors(self._processors.before_penalty, sequence, logits)
        if self._repetition_penalty:
            scores = self._repetition_penalty.apply(scores, sequence)
        scores = apply_processors(self._processors.after_penalty, sequence, scores)
        if self._offsets:
            scores = self._offsets.apply(scores, sequence)
        return scores.nan_to_num(neginf=-torch.inf)  # an extreme penalty can overflow

    def _sample_randomly(self, scores: Tensor, best_token: int, sequence: Sequence[int], noise: Tensor) -> int:
        """Apply the temperature, `top_k`, `top_p` and `min_p`, and sample from the tokens that are left."""
        params = self._params
        temperature = max(params.temperature, _MIN_TEMPERATURE)
        scores = (scores - scores.max()) / temperature
        if temperature > _HUGE_TEMPERATURE:
            scores = scores.masked_fill(scores.isnan(), -torch.inf)
        scores = apply_processors(self._processors.before_top_k, sequence, scores)
        if 0 < params.top_k < len(scores):
            lowest_kept = scores.topk(params.top_k).values[-1]
            scores = scores.masked_fill(scores < lowest_kept, -torch.inf)
        if not self._processors.after_min_p:
            return sample_from_probs(scores.softmax(0), noise, params.top_p, params.min_p, best_token)

        # These processors read the whole distribution, so `top_p` and `min_p` must really drop their tokens first.
        filters = []
        if params.top_p < 1:
            filters.append(transformers.TopPLogitsWarper(params.top_p))
        filters.append(transformers.MinPLogitsWarper(params.min_p))
        scores = apply_processors(filters + self._processors.after_min_p, sequence, scores)
        return sample_from_probs(scores.softmax(0), noise, top_p=1, min_p=0, best_token=best_token)


def sample_from_probs(probs: Tensor, exponential_noise: Tensor, top_p: float, min_p: float, best_token: int) -> int:
    """Take the token whose probability divided by its noise is highest, as `torch.multinomial` does.

    With this method, rounding changes the choice only at a near-tie. One draw against the running sum of the
    probabilities would choose another token whenever it fell among the unlikely ones.
    """
    scores = probs / exponential_noise.clamp_min(torch.finfo(torch.float32).tiny)
    if min_p:
        scores = scores.masked_fill(probs < min_p * probs.max(), 0)
    if top_p == 1:
        return int(scores.argmax())
    # Most winners are inside `top_p`. So it is cheaper to check the winner, and if need be to choose again among the
    # likelier tokens, than to sort the vocabulary.
    for _ in range(_MAX_TOP_P_ROUNDS):
        token = int(scores.argmax())
        is_likelier = probs > probs[token]
        if float((probs * is_likelier).sum()) < top_p:
            return token
        scores = scores * is_likelier
    return best_token


class _RepetitionPenalty:
    """Scales down the score of every token that is in the prompt or in the reply, as transformers does."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty
        self._is_seen: Tensor | None = None  # for each token of the vocabulary
        self._num_read = 0  # of the sequence's tokens

    def apply(self, scores: Tensor, sequence: Sequence[int]) -> Tensor:
        if self._is_seen is None:
            self._is_seen = torch.zeros_like(scores, dtype=torch.bool)
        vocab_size = len(scores)  # some models read more tokens than they have logits for
        new_tokens = [token for token in set(sequence[self._num_read :]) if token < vocab_size]
        self._is_seen.index_fill_(0, torch.tensor(new_tokens, dtype=torch.long).to(scores.device), True)
        self._num_read = len(sequence)

        penalized = torch.where(scores < 0, scores * self._penalty, scores / self._penalty)
        return torch.where(self._is_seen, penalized, scores)


class _LogitOffsets:
    """Adds `logit_bias` and OpenAI's two penalties to the scores. A step updates only the newest token's offset."""

    def __init__(self, params: SamplingParams, prompt_length: int, logit_bias: TokenTable | None) -> None:
        self._params = params
        self._logit_bias = logit_bias
        self._offsets: Tensor | None = None  # for each token of the vocabulary
        self._counts: Counter[int] = Counter()  # how often each token is in the reply
        self._num_read = prompt_length  # of the sequence's tokens; those of the prompt are not penalised

    def apply(self, scores: Tensor, sequence: Sequence[int]) -> Tensor:
        if self._offsets is None:
            self._offsets = torch.from_numpy(self._dense_bias(len(scores))).to(scores.device)
        for token in sequence[self._num_read :]:
            self._counts[token] += 1
            self._offsets[token] = self._offset_of(token)
        self._num_read = len(sequence)
        return scores + self._offsets

    def _dense_bias(self, vocab_size: int) -> np.ndarray:
        bias = np.zeros(vocab_size, np.float32)
        if self._logit_bias:
            has_logit = self._logit_bias.ids < vocab_size
            bias[self._logit_bias.ids[has_logit]] = self._logit_bias.values[has_logit]
        return bias

    def _offset_of(self, token: int) -> float:
        bias = self._logit_bias.value_of(token) if self._logit_bias else 0.0
        return bias - self._params.presence_penalty - self._counts[token] * self._params.frequency_penalty
