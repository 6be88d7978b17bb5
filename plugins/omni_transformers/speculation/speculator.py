"""Checks each sequence's draft in one pass, and takes the tokens that the sequence would have got anyway.

The pass gives the logits after every drafted token. Those are sampled from in turn, by the ordinary sampler and with
the request's own noise. A reply goes on to the next of them only if the sampled token is the one that was drafted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from omni_core import CacheFullError, DeviceOutOfMemoryError, Outcome, RunnerSpec, SetupError
from omni_core.sdk import Transfers, current_ranks
from omni_transformers.attention.packing import Span
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.decoding.packed_decoder import PackedDecoder
from omni_transformers.output.processor import OutputProcessor
from omni_transformers.sampling.sampled_tokens import SampledToken, unpack_sampled
from omni_transformers.settings import TextSettings
from omni_transformers.speculation.drafters import Drafter, ModelDrafter, NgramDrafter

_FIRST_DRAFT = 3  # tokens
_LONGEST_PAUSE = 16  # steps


def _max_rows(spec: RunnerSpec) -> int:
    """Up to so many tokens, a pass takes little longer than for one. Beyond that, a wrong guess costs too much."""
    return max(8 if spec.platform.is_host else 32, spec.settings.section(TextSettings).num_speculative_tokens + 1)


def load_drafter(spec: RunnerSpec) -> Drafter | None:
    """The drafter that the settings ask for. Load it before the model's own cache is sized."""
    text = spec.settings.section(TextSettings)
    if not text.speculates:
        return None
    if spec.stage[1] > 1:
        raise SetupError("speculation cannot be used with pipeline_parallel_size; set only one")
    if spec.settings.deterministic:
        raise SetupError("speculation changes how tokens share a pass, which deterministic fixes; set only one")
    return ModelDrafter(spec, _max_rows(spec) // 2) if text.speculative_model else NgramDrafter()


@dataclass
class _Record:
    """How one sequence's drafts have fared."""

    length: int = _FIRST_DRAFT  # of its next draft
    pause: int = 1  # the steps without a draft that follow its next failure
    resumes_at: int = 0  # the position from which it gets drafts again
    num_drafted: int = 0
    num_accepted: int = 0

    def add(self, drafted: int, accepted: int, position: int) -> None:
        self.num_drafted += drafted
        self.num_accepted += accepted
        self.length = 2 * drafted + 1 if accepted == drafted else max(accepted, self.length // 2, 1)
        if accepted:
            self.pause = 1
        else:
            self.resumes_at = position + self.pause
            self.pause = min(2 * self.pause, _LONGEST_PAUSE)


class Speculator:
    """Takes the decoding steps of a small batch in which some sequence has a draft."""

    def __init__(
        self,
        drafter: Drafter,
        decoder: PackedDecoder,
        output_processor: OutputProcessor,
        sequences: Mapping[int, TokenSequence],
        spec: RunnerSpec,
    ) -> None:
        """`sequences` is the runner's own table, by ticket."""
        self._drafter = drafter
        self._decoder = decoder
        self._output_processor = output_processor
        self._sequences = sequences
        self._transfers = Transfers(spec)
        self._max_rows = _max_rows(spec)
        self._max_length = spec.settings.section(TextSettings).num_speculative_tokens
        self._records: dict[int, _Record] = {}

    def expects_drafts(self, spans: Sequence[Span]) -> bool:
        """Whether the step after this one is likely to have drafts, so that it should not be launched ahead."""
        return any(self._allowance(span, len(spans)) and self._drafter.expects_draft(span) for span in spans)

    def step(self, spans: Sequence[Span]) -> list[Outcome] | None:
        """Give each sequence one token or more. If the step is to be an ordinary one, do nothing and return None."""
        counts = [self._allowance(span, len(spans)) for span in spans]
        if not any(counts) or not all(self._is_decoding(span) for span in spans):
            return None
        with self._decoder.backends.context():
            drafts = dict(zip((span.ticket for span in spans), self._drafter.draft(spans, counts), strict=True))
            drafts = current_ranks().exchange("the drafts", drafts)[0]  # each rank has a whole draft model
            if not any(drafts.values()):
                return None
            drafted = [
                span._replace(end=span.end + len(drafts[span.ticket]), tokens=[*span.tokens, *drafts[span.ticket]])
                for span in spans
            ]
            drafted.sort(key=lambda span: (span.num_tokens, span.end))
            try:
                logits = self._decoder.forward_drafts(drafted)
            except (CacheFullError, DeviceOutOfMemoryError):  # there may be room for a step with no drafts
                return None
        outcomes = self._sample_in_turn(drafted, logits)
        return [self._joined(outcomes[span.ticket], len(drafts[span.ticket])) for span in spans]

    def add_counts(self, outcome: Outcome) -> None:
        """If a reply has ended, say in its output how its drafts have fared."""
        record = self._records.get(outcome.ticket)
        if record and outcome.output:
            outcome.output.draft_tokens = record.num_drafted
            outcome.output.accepted_draft_tokens = record.num_accepted

    def suspend(self, ticket: int) -> None:
        self._drafter.release(ticket)

    def release(self, ticket: int) -> None:
        self._records.pop(ticket, None)

    def _is_decoding(self, span: Span) -> bool:
        is_plain = span.num_tokens == 1 and not span.pictures and not span.needs_prompt_logprobs
        return is_plain and self._output_processor.needs_token(span)

    def _allowance(self, span: Span, batch_size: int) -> int:
        """How many tokens a sequence's draft may have now."""
        share = self._max_rows // batch_size - 1
        if share < 1 or span.pictures:
            return 0
        record = self._records.setdefault(span.ticket, _Record())
        room = self._output_processor.room_after_next(span.ticket)
        threshold = self._decoder.rope_threshold
        if threshold and span.end <= threshold:  # beyond it, the sequence is computed again
            room = min(room, threshold - span.end)
        return 0 if span.end < record.resumes_at else max(min(share, record.length, self._max_length, room), 0)

    def _sample_in_turn(self, drafted: list[Span], logits: Tensor) -> dict[int, list[Outcome]]:
        """Return the outcomes of the ordinary steps that each sequence has taken."""
        processor = self._output_processor
        outcomes: dict[int, list[Outcome]] = {span.ticket: [] for span in drafted}
        # Each sequence that goes on, with the row of its next logits.
        active = list(zip(drafted, accumulate((span.num_tokens for span in drafted), initial=0), strict=False))
        while active:
            sequences = [self._sequences[span.ticket] for span, _ in active]
            ends = [len(sequence.tokens) for sequence in sequences]
            spans = [
                each.span(span.ticket, end - 1, end)
                for each, (span, _), end in zip(sequences, active, ends, strict=True)
            ]
            try:
                tokens = self._sample(spans, logits, [row for _, row in active])
            except Exception:
                if not outcomes[spans[0].ticket]:
                    raise
                break  # the replies have tokens that no retry could take back, and the next step meets any real fault

            going_on = []
            for (whole, row), span, sequence, sampled in zip(active, spans, sequences, tokens, strict=True):
                outcome = processor.record(span, sampled, sequence, self._decoder.cache_share(span.ticket))
                outcomes[span.ticket].append(outcome)
                carry = outcome.carry
                if isinstance(carry, NextToken) and span.end < whole.end and carry.token == whole.tokens[span.end]:
                    sequence.add(carry)
                    going_on.append((whole, row + 1))
            active = going_on
        return outcomes

    def _sample(self, spans: list[Span], logits: Tensor, rows: list[int]) -> list[SampledToken]:
        processor = self._output_processor
        chosen = logits.index_select(0, self._transfers.upload(np.array(rows))).float()
        tables = processor.sampler.sample(processor.probe_logits(spans, chosen), processor.sampling_rows(spans))
        return unpack_sampled(self._transfers.download(tables)[0])

    def _joined(self, steps: list[Outcome], num_drafted: int) -> Outcome:
        """One outcome for several steps of a sequence."""
        last = steps[-1]
        if num_drafted:
            self._records[last.ticket].add(num_drafted, len(steps) - 1, last.position)
        data: dict = {}
        for step in steps:
            for name, value in (step.data or {}).items():  # each is a text or a list
                data[name] = data[name] + value if name in data else value
        logprobs = tuple(logprob for step in steps for logprob in step.logprobs)
        return replace(last, text="".join(step.text for step in steps), logprobs=logprobs, data=data or None)
