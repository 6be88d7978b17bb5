"""The speech runner. A job is one recording, and a step gives each recording of the batch its next token.

When a recording reaches a new window of 30 seconds, its step first runs the encoder on that audio. The keys and values
of the audio stay in the KV cache while the decoder writes the window's text.
"""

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
from omni_core.sdk import Probes, QuantizedWeight, Transfers, not_finite, record_fast_path, trial_failure
from omni_transformers.attention.backends import Backends
from omni_transformers.decoding.graph_choice import start_step_graphs, wants_step_graphs
from omni_transformers.model.loading import deploy, load_model, load_tokenizer
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.noise import SamplingNoise
from omni_transformers.sampling.sampled_tokens import SampledToken, unpack_sampled
from omni_transformers.sampling.state import SamplingParams, SamplingRow, SamplingState
from omni_transformers.speech.decoder import PAGED_ATTENTION, DecoderInput, SpeechDecoder, recording_bytes
from omni_transformers.speech.preparer import MAX_RECORDINGS, Recording
from omni_transformers.speech.transcript import Transcript
from omni_transformers.speech.vocabulary import Vocabulary
from omni_transformers.trials import perturbed_results, require_agreement, stock_attention_of, trial_tokens

_log = logging.getLogger("omni_transformers")


@dataclass
class _Transcription:
    """The state of one job."""

    transcript: Transcript
    text_sampling: SamplingState
    language_sampling: SamplingState  # it is greedy, and draws no noise
    encoded_at: int | None = None  # the frame at which its audio in the cache begins
    next_input: DecoderInput | None = None  # once the probes have seen it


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
        else:
            record_fast_path("paged attention for Whisper", None)

        if wants_step_graphs(model, spec):
            with self._backends.context():
                self._decoder.graphs = start_step_graphs(
                    self._decoder.step_model(), self.cache_tokens, self._backends, spec
                )
        self._sampler = BatchSampler(spec, self._transfers, model.config.vocab_size, self._prefer_timestamps)
        self._probes.attach({"encoder": model.model.encoder, "decoder": model.model.decoder, "head": model.proj_out})
        self._jobs: dict[int, _Transcription] = {}

    def step(self, batch: Batch[TranscribeRequest, Recording]) -> list[Outcome]:
        with self._backends.context():
            inputs = [self._prepare(work) for work in batch.work]
            logits = self._run_model(inputs)
        tokens = self._sample(logits, [work.ticket for work in batch.work])
        return [self._record(work, *sampled) for work, sampled in zip(batch.work, tokens, strict=True)]

    def release(self, ticket: int) -> None:
        self._jobs.pop(ticket, None)
        self._decoder.release(ticket)
        self._probes.finish(ticket)

    def _prepare(self, work: Work[TranscribeRequest, Recording]) -> DecoderInput:
        """Bring a job's audio into the cache if need be, and return the decoder's input for this step."""
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = self._start(work.ticket, work.start)
        job = self._jobs[work.ticket]
        transcript = job.transcript
        if job.next_input is None:
            inputs = self._probes.filter("on_step_input", work.ticket, {"input_ids": transcript.input_tokens})
            job.next_input = DecoderInput(work.ticket, transcript.position, list(inputs["input_ids"]))
        if job.encoded_at != transcript.seek:
            self._decoder.encode_audio(work.ticket, transcript.window())
            job.encoded_at = transcript.seek
        return job.next_input

    def _start(self, ticket: int, prepared: Prepared[TranscribeRequest, Recording]) -> _Transcription:
        request = prepared.request
        assert request.seed is not None
        source = self._spec.platform.noise(request.seed, request.generator_device, self._spec.device_index)
        noise = SamplingNoise(source, partial(self._probes.filter, "on_draw", ticket), has_blocks=False)
        num_logits = self._sampler.num_logits
        return _Transcription(
            Transcript(prepared, self._config, self._vocabulary, self._tokenizer),
            text_sampling=SamplingState(SamplingParams(request.temperature), noise, num_logits),
            language_sampling=SamplingState(SamplingParams(temperature=0), noise, num_logits),
        )

    def _run_model(self, inputs: list[DecoderInput]) -> Tensor:
        """Return a row of logits for each input, in float32."""
        allow_graphs = not self._probes.need_every_pass()
        if self._spec.settings.deterministic:  # rounding depends on which recordings share a pass
            return torch.cat([self._decoder.forward([each], allow_graphs).clone() for each in inputs]).float()
        return self._decoder.forward(inputs, allow_graphs).float()

    def _sample(self, logits: Tensor, tickets: list[int]) -> list[tuple[SampledToken, float]]:
        """Return each job's next token, and the probability of no speech if its window has just begun."""
        if self._spec.probes:
            pairs = zip(tickets, logits.clone(), strict=True)  # they may keep a row, which a graph would reuse
            logits = torch.stack([self._probes.filter("on_step_output", ticket, row) for ticket, row in pairs])

        jobs = [self._jobs[ticket] for ticket in tickets]
        rows = []
        for job in jobs:
            state = job.text_sampling if job.transcript.next_is_text else job.language_sampling
            rows.append(SamplingRow(state, (), num_alternatives=0, token_mask=job.transcript.token_mask()))
        no_speech_probs = logits.new_zeros(len(jobs))
        if any(job.transcript.is_at_start for job in jobs):
            no_speech_probs = (logits[:, self._vocabulary.no_speech] - logits.logsumexp(-1)).exp()
        no_speech_probs, *tables = self._transfers.download([no_speech_probs, *self._sampler.sample(logits, rows)])
        tokens = [token for table in tables for token in unpack_sampled(table)]
        return list(zip(tokens, no_speech_probs.tolist(), strict=True))

    def _prefer_timestamps(self, scores: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """Apply Whisper's rule for timestamps to the rows that may write one. The sampler calls this."""
        timed = {job.text_sampling for job in self._jobs.values() if job.transcript.may_write_timestamp}
        applies = np.array([row.state in timed for row in rows])
        if not applies.any():
            return scores
        return self._vocabulary.prefer_timestamps(scores, self._transfers.upload(applies))

    def _record(self, work: Work, sampled: SampledToken, no_speech_prob: float) -> Outcome:
        """Give a job its token. A failure here ends only this job."""
        job = self._jobs[work.ticket]
        transcript = job.transcript
        position = work.position + 1
        if not math.isfinite(sampled.best_logit):
            return Outcome(work.ticket, position, error=not_finite("the model's output", self._spec.settings.dtype))
        if transcript.next_is_text:
            job.text_sampling.noise.consume()
        try:
            transcript.add(sampled, no_speech_prob)
        except Exception as error:
            return Outcome(work.ticket, position, error=self._spec.platform.core_error(error))
        job.next_input = None

        total = math.ceil(transcript.seconds)
        if not transcript.is_finished:
            return Outcome(work.ticket, position, progress=(total * transcript.seek // transcript.num_frames, total))
        output = transcript.output()
        output.generator_device = job.text_sampling.noise.source.name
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
        logits = [
            self._decoder.forward([each]) for each in (DecoderInput(0, 0, tokens[:3]), DecoderInput(0, 3, tokens[3:]))
        ]
        self._decoder.release(0)
        perturbed = perturbed_results(model, run_stock, model.dtype)
        require_agreement(torch.cat(logits), expected, model.dtype, self._spec.settings, perturbed)
