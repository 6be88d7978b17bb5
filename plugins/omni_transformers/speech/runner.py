"""The speech runner. A job is one recording, and a step gives each recording of the batch its next token."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import Batch, Outcome, Prepared, Runner, RunnerSpec, SetupError, TranscribeRequest, Work
from omni_core.sdk import Probes, QuantizedWeight, not_finite, trial_failure
from omni_transformers.attention.backends import Backends
from omni_transformers.decoding.graph_choice import start_step_graphs, wants_graphs
from omni_transformers.model.loading import deploy, load_model, load_tokenizer
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.choices import Choice, read_choices
from omni_transformers.sampling.noise import ReplyNoise
from omni_transformers.sampling.sampler import SampledRow, Sampler, SamplingParams
from omni_transformers.speech.decoder import PAGED_ATTENTION, Read, SpeechDecoder, recording_bytes
from omni_transformers.speech.preparer import MAX_RECORDINGS, Recording
from omni_transformers.speech.transcript import Transcript
from omni_transformers.speech.vocabulary import Vocabulary
from omni_transformers.transfers import Transfers
from omni_transformers.trials import nudged_results, require_agreement, stock_attention_of, trial_tokens

_log = logging.getLogger("omni_transformers")


@dataclass
class _Job:
    transcript: Transcript
    text_sampler: Sampler
    language_sampler: Sampler  # it is greedy, and draws no noise
    encoded_at: int | None = None  # the frame at which its audio in the cache begins
    read: Read | None = None  # for its next step, once the probes have seen that


class SpeechRunner(Runner[TranscribeRequest, Recording]):
    """Transcribes recordings with Whisper. Its `cache_tokens` counts recordings."""

    synchronizes = True

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = Transfers(spec)
        self._backends = Backends(spec)
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        self._vocabulary = Vocabulary(spec.model)
        model = deploy(load_model(transformers.WhisperForConditionalGeneration, spec), spec)
        self._config = model.config

        size = recording_bytes(model.config, model.dtype, self._backends.page_size)
        num_fitting = max(spec.platform.memory(spec.device_index).free // 2 // size, 1)
        self.cache_tokens = spec.cache_tokens or min(spec.settings.max_num_seqs or MAX_RECORDINGS, num_fitting)
        self._decoder = SpeechDecoder(model, self.cache_tokens, self._backends, spec)
        with self._backends.context(), QuantizedWeight.without_input_rounding():
            failure = trial_failure(partial(self._switch_attention_and_try, model))
        if failure:
            problem = f"batched, {spec.model} does not give what it gives alone ({failure})"
            if not spec.probes:
                raise SetupError(f"{problem}; `omni parity run` can find the op at fault")
            _log.warning("%s", problem)  # a probe, such as parity's, is there to find out why
        if wants_graphs(model, spec):
            with self._backends.context():
                self._decoder.graphs = start_step_graphs(
                    self._decoder.step_model(), self.cache_tokens, self._backends, spec
                )
        self._sampler = BatchSampler(spec, self._transfers, model.config.vocab_size, self._prefer_timestamps)
        self._probes.attach({"encoder": model.model.encoder, "decoder": model.model.decoder, "head": model.proj_out})
        self._jobs: dict[int, _Job] = {}

    def step(self, batch: Batch[TranscribeRequest, Recording]) -> list[Outcome]:
        allow_graphs = not self._probes.need_every_pass()
        with self._backends.context():
            reads = [self._read_for(work) for work in batch.work]
            if self._spec.settings.deterministic:  # rounding depends on which recordings share a pass
                logits = torch.cat([self._decoder.forward([read], allow_graphs).clone() for read in reads]).float()
            else:
                logits = self._decoder.forward(reads, allow_graphs).float()
        if self._spec.probes:
            rows = zip(reads, logits.clone(), strict=True)  # they may keep a row, which a graph would reuse
            logits = torch.stack([self._probes.filter("on_step_output", read.ticket, row) for read, row in rows])
        choices = self._choose(logits, [self._jobs[work.ticket] for work in batch.work])
        return [self._advance(work, *choice) for work, choice in zip(batch.work, choices, strict=True)]

    def release(self, ticket: int) -> None:
        self._jobs.pop(ticket, None)
        self._decoder.release(ticket)
        self._probes.finish(ticket)

    def _read_for(self, work: Work[TranscribeRequest, Recording]) -> Read:
        """Bring a job's audio into the cache if need be, and return the tokens that it reads in this step."""
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = self._start(work.ticket, work.start)
        job = self._jobs[work.ticket]
        transcript = job.transcript
        if job.read is None:
            inputs = self._probes.filter("on_step_input", work.ticket, {"input_ids": transcript.unread})
            job.read = Read(work.ticket, transcript.position, list(inputs["input_ids"]))
        if job.encoded_at != transcript.seek:
            self._decoder.encode_audio(work.ticket, transcript.window())
            job.encoded_at = transcript.seek
        return job.read

    def _start(self, ticket: int, prepared: Prepared[TranscribeRequest, Recording]) -> _Job:
        request = prepared.request
        assert request.seed is not None
        source = self._spec.platform.noise(request.seed, request.generator_device, self._spec.device_index)
        noise = ReplyNoise(source, partial(self._probes.filter, "on_draw", ticket), has_blocks=False)
        num_logits = self._sampler.num_logits
        return _Job(
            Transcript(prepared, self._config, self._vocabulary, self._tokenizer),
            text_sampler=Sampler(SamplingParams(request.temperature), noise, num_logits),
            language_sampler=Sampler(SamplingParams(temperature=0), noise, num_logits),
        )

    def _choose(self, logits: Tensor, jobs: list[_Job]) -> list[tuple[Choice, float]]:
        """Return each job's next token, and the probability of no speech if its window has just begun."""
        rows = []
        for job in jobs:
            sampler = job.text_sampler if job.transcript.writes_next else job.language_sampler
            rows.append(SampledRow(sampler, (), num_alternatives=0, allowed_tokens=job.transcript.allowed_tokens()))
        no_speech_probs = logits.new_zeros(len(jobs))
        if any(job.transcript.is_at_start for job in jobs):
            no_speech_probs = (logits[:, self._vocabulary.no_speech] - logits.logsumexp(-1)).exp()
        no_speech_probs, *tables = self._transfers.download([no_speech_probs, *self._sampler.sample(logits, rows)])
        choices = [choice for table in tables for choice in read_choices(table)]
        return list(zip(choices, no_speech_probs.tolist(), strict=True))

    def _prefer_timestamps(self, scores: Tensor, rows: Sequence[SampledRow]) -> Tensor:
        """The sampler's rule, for the rows that may write a timestamp."""
        timed = {job.text_sampler for job in self._jobs.values() if job.transcript.may_write_timestamp}
        applies = np.array([row.sampler in timed for row in rows])
        if not applies.any():
            return scores
        return self._vocabulary.prefer_timestamps(scores, self._transfers.upload(applies))

    def _advance(self, work: Work, choice: Choice, no_speech_prob: float) -> Outcome:
        """Give a job its token. A failure here ends only this job."""
        job = self._jobs[work.ticket]
        transcript = job.transcript
        position = work.position + 1
        if not math.isfinite(choice.best_logit):
            return Outcome(work.ticket, position, error=not_finite("the model's output", self._spec.settings.dtype))
        if transcript.writes_next:
            job.text_sampler.noise.use_up()
        try:
            transcript.add(choice, no_speech_prob)
        except Exception as error:
            return Outcome(work.ticket, position, error=self._spec.platform.core_error(error))
        job.read = None

        total = math.ceil(transcript.seconds)
        if not transcript.is_finished:
            return Outcome(work.ticket, position, progress=(total * transcript.seek // transcript.num_frames, total))
        output = transcript.output()
        output.generator_device = job.text_sampler.noise.source.name
        output.probe_data = self._probes.finish(work.ticket)
        return Outcome(work.ticket, position, progress=(total, total), output=output)

    def _switch_attention_and_try(self, model: PreTrainedModel) -> None:
        """Raise `TrialError` unless a made-up window gives stock's logits, after three tokens and a fourth."""
        config = model.config
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
        features = np.sin(np.arange(math.prod(shape), dtype=np.float32)).reshape(shape)
        tokens = trial_tokens(config, 4, salt=1)
        audio = self._transfers.upload(features[None]).to(model.dtype)
        ids = self._transfers.upload(np.array([tokens], dtype=np.int64))
        stock_attention = stock_attention_of(model)

        def run_stock() -> Tensor:
            with stock_attention():
                return model(audio, decoder_input_ids=ids, use_cache=False).logits[0, 2:]

        expected = run_stock()
        model.set_attn_implementation(PAGED_ATTENTION)
        self._decoder.encode_audio(0, features)
        logits = [self._decoder.forward([read]) for read in (Read(0, 0, tokens[:3]), Read(0, 3, tokens[3:]))]
        self._decoder.release(0)
        nudged = nudged_results(model, run_stock, model.dtype)
        require_agreement(torch.cat(logits), expected, model.dtype, self._spec.settings, nudged)
