"""The text and the logprobs of a prompt, for a request that has `echo` or `prompt_logprobs`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from omni_core import Logprob
from omni_core.sdk import Transfers
from omni_transformers.output.detokenizer import Detokenizer, TokenDecoder
from omni_transformers.output.logprobs import StepLogprobs
from omni_transformers.sampling.sampled_tokens import SampledToken, pack_sampled, unpack_sampled

_ROWS_AT_ONCE = 128  # each is as long as the vocabulary


class Echo:
    """Collects a prompt's logprobs during its prefill, a chunk at a time."""

    def __init__(
        self, prompt: object, tokens: Sequence[int], token_decoder: TokenDecoder, num_alternatives: int | None
    ) -> None:
        """`prompt` is as the request gave it. `num_alternatives` is None if it wants no logprobs."""
        self.text = prompt if isinstance(prompt, str) else token_decoder.decode(list(tokens))
        self.logprobs: list[Logprob] = []
        self._tokens = tokens
        self._num_alternatives = num_alternatives or 0
        self._detokenizer = Detokenizer(token_decoder)
        if num_alternatives is not None:
            self._add(SampledToken(tokens[0], logprob=math.nan))  # nothing comes before the first token

    def add_logits(self, start: int, logits: Tensor, transfers: Transfers) -> None:
        """Take the logits after each token from `start` on. Those that it has had already are passed over."""
        end = min(start + len(logits), len(self._tokens) - 1)
        for first in range(len(self.logprobs) - 1, end, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, end)
            tokens = transfers.upload(np.array(self._tokens[first + 1 : last + 1], dtype=np.int64))
            table = pack_sampled(logits[first - start : last - start].float(), tokens, self._num_alternatives)
            for sampled in unpack_sampled(*transfers.download([table])):
                self._add(sampled)

    def with_alternatives(self, count: int) -> list[Logprob]:
        """The logprobs, each with at most so many alternatives."""
        if count >= self._num_alternatives:
            return self.logprobs
        return [replace(logprob, top=logprob.top[:count]) for logprob in self.logprobs]

    def _add(self, sampled: SampledToken) -> None:
        step = StepLogprobs(sampled.token, sampled.logprob, dict(sampled.alternatives), self._detokenizer)
        self._detokenizer.add(sampled.token, is_last=False)
        if not self._detokenizer.special_text(sampled.token):
            step.set_text(self._detokenizer.last_decoded)
        self.logprobs.append(step.logprob())
