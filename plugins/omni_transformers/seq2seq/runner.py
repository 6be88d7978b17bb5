"""The runner of encoder-decoder models. A job generates one reply, and a step gives each job of a batch its next token.

A job's first step also runs the encoder on its source. Its sequence is the decoder's: a start token, and the reply.

If the model asks for beams, the job first runs transformers' own search, a slice at a time between the others' steps.
Its later steps then take the tokens of the best beam, and run the model only if logprobs or a probe need its logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import Batch, ChatRequest, Outcome, Prepared, Runner, RunnerSpec, Work
from omni_core.sdk import Probes, QuantizedWeight, RequestThreads, SlicedCall, Transfers, TrialError, try_fast_path
from omni_transformers.attention.packing import Span
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.decoding.graph_choice import start_step_graphs, wants_step_graphs
from omni_transformers.limits import chat_batch_limits
from omni_transformers.model.loading import COMPONENT, deploy, load_model
from omni_transformers.output.processor import OutputProcessor
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.sampling.sampled_tokens import SampledToken, pack_sampled, unpack_sampled
from omni_transformers.seq2seq.biased_attention import BiasedBackends
from omni_transformers.seq2seq.paged_decoder import PagedSeq2Seq
from omni_transformers.seq2seq.plain_decoder import PlainSeq2Seq
from omni_transformers.seq2seq.preparer import max_length_of
from omni_transformers.trials import perturbed_results, require_agreement, trial_tokens

_SEARCHES_AT_ONCE = 2  # each has a thread and a cache, and makes the step of every other reply longer


@dataclass
class _Job:
    source: list[int]
    sequence: TokenSequence
    search: SlicedCall[list[int]] | None = None  # its result is the best beam's tokens
    needs_logits: bool = True

    def span(self, ticket: int) -> Span:
        return self.sequence.span(ticket, len(self.sequence.tokens) - 1, len(self.sequence.tokens))

    def searched_token(self) -> int | None:
        """The best beam's next token. There is none once a probe has led the reply off that beam."""
        best, reply = self.search.result if self.search else None, self.sequence.tokens[1:]
        return best[len(reply)] if best and len(best) > len(reply) and best[: len(reply)] == reply else None


class Seq2SeqRunner(Runner[ChatRequest, Prompt]):
    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = Transfers(spec)
        self._backends = BiasedBackends(spec)
        self._model = deploy(load_model(transformers.AutoModelForSeq2SeqLM, spec), spec)
        # Searches must share no cache, and each has its own length.
        self._model.generation_config.update(use_cache=True, cache_implementation=None, max_new_tokens=None)
        with self._backends.context():
            self._decoder = self._choose_decoder(self._model)
        self.cache_tokens = self._decoder.cache_tokens
        num_logits = self._model.config.get_text_config(decoder=True).vocab_size
        self._outputs = OutputProcessor(spec, self._transfers, num_logits)
        self._threads = RequestThreads(spec.platform)
        self._jobs: dict[int, _Job] = {}
        SlicedCall.may_pause_at([self._model])
        self._probes.attach({COMPONENT: self._model})

    def step(self, batch: Batch[ChatRequest, Prompt]) -> list[Outcome]:
        for work in batch.work:
            self._update(work)
        outcomes = self._advance_searches(batch.work)
        ready = [work for work in self._outputs.ready(batch.work) if work.ticket not in outcomes]
        spans = [self._jobs[work.ticket].span(work.ticket) for work in ready]
        tokens = self._next_tokens([span for span in spans if self._outputs.needs_token(span)])
        for span in spans:
            job = self._jobs[span.ticket]
            outcome = self._outputs.record(span, tokens.get(span.ticket, SampledToken(0)), job.sequence, 0)
            outcomes[span.ticket] = replace(outcome, position=len(job.source) + span.start, cache_tokens=None)
        return [outcomes.get(work.ticket) or Outcome(work.ticket, work.position) for work in batch.work]

    def release(self, ticket: int) -> None:
        job = self._jobs.pop(ticket, None)
        if job and job.search:
            job.search.cancel()
        self._decoder.release(ticket)
        self._outputs.release(ticket)
        self._probes.finish(ticket)

    def _update(self, work: Work[ChatRequest, Prompt]) -> None:
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = self._start(work.ticket, work.start)
        if isinstance(work.carry, NextToken):
            self._jobs[work.ticket].sequence.add(work.carry)

    def _advance_searches(self, works: Sequence[Work]) -> dict[int, Outcome]:
        """Give the oldest searches a slice each. Return the outcome of each job whose search has no result."""
        tickets = {work.ticket for work in works}
        searches = {ticket: job.search for ticket, job in self._jobs.items() if job.search and ticket in tickets}
        for search in [each for each in searches.values() if each.result is None][:_SEARCHES_AT_ONCE]:
            search.advance()
        return {
            ticket: Outcome(ticket, len(self._jobs[ticket].source), error=search.error)
            for ticket, search in searches.items()
            if search.result is None
        }

    def _start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> _Job:
        source = self._outputs.start(ticket, prepared)
        job = _Job(source, TokenSequence(prepared.payload.tokens, None))
        if prepared.payload.num_beams > 1:
            job.search = SlicedCall(partial(self._search, source, prepared.request), self._spec, self._threads)
            job.needs_logits = prepared.request.logprobs is not False or self._outputs.has_watchers()
        return job

    def _search(self, source: list[int], request: ChatRequest) -> list[int]:
        ids = self._transfers.upload(np.array([source]))
        assert request.max_tokens
        options = {"max_length": 1 + request.max_tokens, "repetition_penalty": request.repetition_penalty}
        if request.min_tokens:
            options["min_length"] = 1 + request.min_tokens
        fixed = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False, "stop_strings": None}
        with self._backends.context():
            return self._model.generate(ids, attention_mask=torch.ones_like(ids), **options, **fixed)[0, 1:].tolist()

    def _next_tokens(self, spans: list[Span]) -> dict[int, SampledToken]:
        searched = {span.ticket: self._jobs[span.ticket].searched_token() for span in spans}
        tokens = {ticket: SampledToken(token) for ticket, token in searched.items() if token is not None}
        spans = [span for span in spans if self._jobs[span.ticket].needs_logits]
        if not spans:
            return tokens
        own = self._run_model(spans)
        logits = self._outputs.probe_logits(spans, own)
        tables = {}
        for index, (span, row) in enumerate(zip(spans, self._outputs.sampling_rows(spans), strict=True)):
            # A probe that replaces the logits chooses the token, as it would with no search.
            if span.ticket in tokens and (logits is own or torch.equal(logits[index], own[index])):
                token = self._transfers.upload(np.array([searched[span.ticket]]))
                tables[span.ticket] = pack_sampled(logits[index : index + 1], token, row.num_alternatives)
        is_free = [span.ticket not in tables for span in spans]
        free = list(compress(spans, is_free))
        if tables:
            logits = logits.index_select(0, self._transfers.upload(np.flatnonzero(is_free)))
        sampled = self._outputs.sampler.sample(logits, self._outputs.sampling_rows(free))
        rows = [
            token for table in self._transfers.download([*tables.values(), *sampled]) for token in unpack_sampled(table)
        ]
        return tokens | dict(zip([*tables, *(span.ticket for span in free)], rows, strict=True))

    def _run_model(self, spans: list[Span]) -> Tensor:
        """Return a row of logits for each span, in float32."""
        allow_graphs = not self._probes.need_every_pass()
        # Rounding depends on which replies share a pass.
        passes = [[span] for span in spans] if self._spec.settings.deterministic else [spans]
        outputs = []
        with self._backends.context():
            for each in passes:
                logits = self._decoder.forward(each, [self._jobs[span.ticket].source for span in each], allow_graphs)
                outputs.append(logits.clone() if len(passes) > 1 else logits)  # a graph uses its buffer again
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).float()

    def _choose_decoder(self, model: PreTrainedModel) -> PagedSeq2Seq | PlainSeq2Seq:
        spec = self._spec
        max_length = max_length_of(model.config, spec.settings)
        built = []

        def build_and_try() -> None:
            if spec.is_bit_exact:
                raise TrialError("bit_exact takes an encoder-decoder one reply at a time")
            built.append(PagedSeq2Seq(model, max_length, self._backends, spec))
            with QuantizedWeight.without_input_rounding():
                self._try_decoder(built[0])

        if not try_fast_path("paged attention for an encoder-decoder", build_and_try):
            wants_step_graphs(model, spec, "the model takes the plain path")
            return PlainSeq2Seq(model, spec)
        [paged] = built
        has_no_kernel = paged.has_position_bias and not spec.platform.is_host
        if wants_step_graphs(model, spec, "no attention kernel takes its position bias" if has_no_kernel else None):
            max_rows = min(chat_batch_limits(spec.platform, spec.settings).max_num_seqs, max_length)
            paged.graphs = start_step_graphs(paged.step_model(), max_rows, self._backends, spec)
        return paged

    def _try_decoder(self, decoder: PagedSeq2Seq) -> None:
        """Raise `TrialError` unless two replies, of which one joins late, get the logits that each has alone."""
        model = self._model
        config = model.config.get_text_config(decoder=True)
        sources = [trial_tokens(config, 6, salt=1), trial_tokens(config, 7, salt=2)]
        replies = [trial_tokens(config, 4, salt=3), trial_tokens(config, 2, salt=4)]

        def run_stock() -> Tensor:
            inputs = [
                [self._transfers.upload(np.array([each])) for each in pair]
                for pair in zip(sources, replies, strict=True)
            ]
            return torch.cat(
                [model(source, decoder_input_ids=ids, use_cache=False).logits[0, -1:] for source, ids in inputs]
            )

        try:
            for position in range(4):
                spans = [Span(0, position, position + 1, replies[0]), Span(1, position - 2, position - 1, replies[1])]
                count = 1 if position < 2 else 2
                logits = decoder.forward(spans[:count], sources[:count])
        finally:
            decoder.release(0)
            decoder.release(1)
        perturbed = perturbed_results(model, run_stock, model.dtype)
        require_agreement(logits, run_stock(), model.dtype, self._spec.settings, perturbed)
