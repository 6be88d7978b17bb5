"""The rules for logits that a model's generation settings ask for, such as `bad_words_ids`.

They are applied by transformers' own logits processors, in the order in which `generate` runs them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

# Each rule, with the value at which it has no effect.
NEUTRAL_RULES: dict[str, object] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "remove_invalid_values": False,
    "sequence_bias": None,
    "suppress_tokens": None,
    "top_h": None,
    "typical_p": 1,
}

Processor = Callable[[Tensor, Tensor], Tensor]  # takes the token ids so far and the scores, and returns new scores


class Processors(NamedTuple):
    """One sequence's processors, by where they run among the request's own sampling fields."""

    before_penalty: list[Processor]  # that is, `repetition_penalty`
    after_penalty: list[Processor]
    # These two run only when the temperature is above 0.
    before_top_k: list[Processor]
    after_min_p: list[Processor]


@dataclass(frozen=True)
class LogitRules:
    """The rules that a model sets. This is plain data, so that it can be sent to a worker."""

    values: dict[str, object]  # by the rule's name
    eos_token_ids: list[int]

    def processors(
        self, prompt: Sequence[int], max_tokens: int, device: torch.device, source: Sequence[int] | None = None
    ) -> Processors:
        """Build the processors for one reply to this prompt. `source` is what an encoder has read, if there is one."""
        if not self.values:
            return Processors([], [], [], [])
        prompt_ids = torch.tensor([source or prompt]).to(device)
        before_penalty = self._build(
            sequence_bias=transformers.SequenceBiasLogitsProcessor,
            encoder_repetition_penalty=lambda penalty: transformers.EncoderRepetitionPenaltyLogitsProcessor(
                penalty, prompt_ids
            ),
        )
        after_penalty = self._build_after_penalty(prompt_ids, len(prompt), max_tokens)
        before_top_k = self._build(top_h=transformers.TopHLogitsWarper)
        after_min_p = self._build(
            typical_p=transformers.TypicalLogitsWarper,
            epsilon_cutoff=transformers.EpsilonLogitsWarper,
            eta_cutoff=lambda cutoff: transformers.EtaLogitsWarper(cutoff, device=device),
        )
        return Processors(before_penalty, after_penalty, before_top_k, after_min_p)

    def check(self, vocab_size: int) -> None:
        """Run every rule once. This raises if transformers refuses a value, or one names a token that is not there."""
        logits = torch.zeros(vocab_size)
        for processors in self.processors(prompt=[0], max_tokens=1, device=logits.device):
            apply_processors(processors, [0], logits)

    def _build_after_penalty(self, prompt_ids: Tensor, prompt_length: int, max_tokens: int) -> list[Processor]:
        max_length = prompt_length + max_tokens
        device = prompt_ids.device
        eos = self.eos_token_ids
        first_free_position = prompt_length
        if prompt_length == 1 and "forced_bos_token_id" in self.values:
            first_free_position += 1
        return self._build(
            no_repeat_ngram_size=transformers.NoRepeatNGramLogitsProcessor,
            encoder_no_repeat_ngram_size=lambda size: transformers.EncoderNoRepeatNGramLogitsProcessor(
                size, prompt_ids
            ),
            bad_words_ids=lambda words: transformers.NoBadWordsLogitsProcessor(words, eos or None),
            min_length=lambda length: transformers.MinLengthLogitsProcessor(length, eos, device),
            min_new_tokens=lambda count: transformers.MinNewTokensLengthLogitsProcessor(
                prompt_length, count, eos, device
            ),
            forced_bos_token_id=transformers.ForcedBOSTokenLogitsProcessor,
            forced_eos_token_id=lambda token: transformers.ForcedEOSTokenLogitsProcessor(max_length, token, device),
            remove_invalid_values=lambda _: transformers.InfNanRemoveLogitsProcessor(),
            exponential_decay_length_penalty=lambda decay: transformers.ExponentialDecayLengthPenalty(
                decay, eos, prompt_length
            ),
            suppress_tokens=lambda tokens: transformers.SuppressTokensLogitsProcessor(tokens, device),
            begin_suppress_tokens=lambda tokens: transformers.SuppressTokensAtBeginLogitsProcessor(
                tokens, first_free_position, device
            ),
        )

    def _build(self, **factories: Callable[[Any], Processor]) -> list[Processor]:
        """Call the factory of each named rule that is set with the rule's value, in the order given."""
        return [factory(self.values[name]) for name, factory in factories.items() if name in self.values]


def apply_processors(processors: Sequence[Processor], sequence: Sequence[int], scores: Tensor) -> Tensor:
    """Run the processors on the scores for the token that follows the sequence."""
    if not processors:
        return scores
    ids = torch.tensor([sequence]).to(scores.device)
    for processor in processors:
        scores = processor(ids, scores[None])[0]
    return scores
