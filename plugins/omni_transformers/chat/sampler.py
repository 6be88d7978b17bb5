"""What one reply needs in order to sample: its parameters, its noise, and the tokens that its penalties count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from torch import Tensor

from omni_core import ChatRequest
from omni_core.sdk import PortableNoise
from omni_transformers.chat.logit_rules import Processors
from omni_transformers.chat.sampling_noise import ReplyNoise
from omni_transformers.chat.token_tables import TokenTable
from omni_transformers.transfers import Transfers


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
    """The sampling state of one reply. A step updates only what the newest token changes."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_length: int,
        logit_bias: TokenTable | None,
        processors: Processors,
        noise: ReplyNoise,
    ) -> None:
        self.params = params
        self.processors = processors
        self.noise = noise
        self._logit_bias = logit_bias
        # Each of these two tensors has an entry for every token of the vocabulary.
        self._is_seen: Tensor | None = None
        self._offsets: Tensor | None = None
        self._num_seen = 0  # of the sequence's tokens
        self._num_counted = prompt_length  # of the sequence's tokens; those of the prompt get no offset
        self._counts: Counter[int] = Counter()  # how often each token is in the reply

    @property
    def method(self) -> Literal["greedy", "by token", "by block"]:
        """How a token is chosen. Replies that have the same method are sampled together."""
        if self.params.temperature == 0:
            return "greedy"
        if isinstance(self.noise.source, PortableNoise):
            return "by block"
        return "by token"

    def seen_tokens(self, sequence: Sequence[int], logits: Tensor, transfers: Transfers) -> Tensor | None:
        """Which tokens are in the prompt or the reply, or None if there is no `repetition_penalty`."""
        if self.params.repetition_penalty == 1:
            return None
        vocab_size = logits.shape[1]  # some models read more tokens than they have logits for
        new_tokens = [token for token in set(sequence[self._num_seen :]) if token < vocab_size]
        if self._is_seen is None:
            is_seen = np.zeros(vocab_size, dtype=bool)
            is_seen[new_tokens] = True
            self._is_seen = transfers.upload(is_seen)
        else:
            for token in new_tokens:
                self._is_seen[token : token + 1].fill_(True)
        self._num_seen = len(sequence)
        return self._is_seen

    def offsets(self, sequence: Sequence[int], logits: Tensor, transfers: Transfers) -> Tensor | None:
        """What `logit_bias` and OpenAI's two penalties add to each token's score, or None if there are none."""
        params = self.params
        if not (self._logit_bias or params.presence_penalty or params.frequency_penalty):
            return None
        if self._offsets is None:
            self._offsets = transfers.upload(self._dense_bias(logits.shape[1]))
        for token in sequence[self._num_counted :]:
            bias = self._logit_bias.value_of(token) if self._logit_bias else 0.0
            penalty = params.presence_penalty + (self._counts[token] + 1) * params.frequency_penalty
            self._offsets[token : token + 1].fill_(bias - penalty)  # unlike an assignment, this sends no tensor
            self._counts[token] += 1
            self._num_counted += 1
        return self._offsets

    def _dense_bias(self, vocab_size: int) -> np.ndarray:
        bias = np.zeros(vocab_size, np.float32)
        if self._logit_bias:
            has_logit = self._logit_bias.ids < vocab_size
            bias[self._logit_bias.ids[has_logit]] = self._logit_bias.values[has_logit]
        return bias
