"""The rules for logits that a model's generation settings ask for, as transformers' own logits processors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

# Each rule, with the value at which it has no effect.
NEUTRAL_RULES: dict[str, Any] = {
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

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Processors(NamedTuple):
    """One reply's processors, by where `generate` runs them. The last two groups are for sampling only."""

    before_penalty: list[Processor]
    after_penalty: list[Processor]
    before_top_k: list[Processor]
    after_min_p: list[Processor]


@dataclass(frozen=True)
class LogitRules:
    """Plain data, so that it can be sent to a worker."""

    values: dict[str, Any]  # of the rules that are set
    end_tokens: list[int]

    def processors(self, prompt: Sequence[int], max_tokens: int, device: torch.device) -> Processors:
        if not self.values:
            return Processors([], [], [], [])
        ids = torch.tensor([prompt]).to(device)
        before_penalty = self._build(
            sequence_bias=transformers.SequenceBiasLogitsProcessor,
            encoder_repetition_penalty=lambda value: transformers.EncoderRepetitionPenaltyLogitsProcessor(value, ids),
        )
        before_top_k = self._build(top_h=transformers.TopHLogitsWarper)
        after_min_p = self._build(
            typical_p=transformers.TypicalLogitsWarper,
            epsilon_cutoff=transformers.EpsilonLogitsWarper,
            eta_cutoff=lambda value: transformers.EtaLogitsWarper(value, device=device),
        )
        return Processors(before_penalty, self._after_penalty(ids, max_tokens), before_top_k, after_min_p)

    def try_out(self, logits: torch.Tensor) -> None:
        """Raises if transformers refuses a value, or if a value names a token that the model lacks."""
        for group in self.processors([0], 1, logits.device):
            apply_processors(group, [0], logits)

    def _after_penalty(self, ids: torch.Tensor, max_tokens: int) -> list[Processor]:
        start, device, ends = ids.shape[1], ids.device, self.end_tokens
        first_free_position = start
        if start == 1 and "forced_bos_token_id" in self.values:
            first_free_position += 1
        return self._build(
            no_repeat_ngram_size=transformers.NoRepeatNGramLogitsProcessor,
            encoder_no_repeat_ngram_size=lambda size: transformers.EncoderNoRepeatNGramLogitsProcessor(size, ids),
            bad_words_ids=lambda words: transformers.NoBadWordsLogitsProcessor(words, ends or None),
            min_length=lambda length: transformers.MinLengthLogitsProcessor(length, ends, device),
            min_new_tokens=lambda count: transformers.MinNewTokensLengthLogitsProcessor(start, count, ends, device),
            forced_bos_token_id=transformers.ForcedBOSTokenLogitsProcessor,
            forced_eos_token_id=lambda end: transformers.ForcedEOSTokenLogitsProcessor(start + max_tokens, end, device),
            remove_invalid_values=lambda _: transformers.InfNanRemoveLogitsProcessor(),
            exponential_decay_length_penalty=lambda pair: transformers.ExponentialDecayLengthPenalty(pair, ends, start),
            suppress_tokens=lambda tokens: transformers.SuppressTokensLogitsProcessor(tokens, device),
            begin_suppress_tokens=lambda tokens: transformers.SuppressTokensAtBeginLogitsProcessor(
                tokens, first_free_position, device
            ),
        )

    def _build(self, **makers: Callable[[Any], Processor]) -> list[Processor]:
        """A processor for each of these rules that is set, in the order given."""
        return [make(self.values[name]) for name, make in makers.items() if name in self.values]


def apply_processors(processors: Sequence[Processor], tokens: Sequence[int], scores: torch.Tensor) -> torch.Tensor:
    """Runs the processors on the scores of the token that follows `tokens`."""
    if not processors:
        return scores
    ids = torch.tensor([tokens]).to(scores.device)
    for processor in processors:
        scores = processor(ids, scores[None])[0]
    return scores
