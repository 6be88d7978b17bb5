"""The speech runner. A job is one recording, and a step gives each recording of the batch its next token."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import Batch, NoiseSource, Outcome, Prepared, Runner, RunnerSpec, SetupError, TranscribeRequest, Work
from omni_core.sdk import Probes, QuantizedWeight, not_finite
from omni_transformers.attention.backends import Backends
from omni_transformers.loading import deploy, load_model, load_tokenizer
from omni_transformers.speech.decoder import PAGED_ATTENTION, Read, SpeechDecoder, slot_bytes
from omni_transformers.speech.preparer import MAX_RECORDINGS, Recording
from omni_transformers.speech.transcript import Transcript
from omni_transformers.speech.vocabulary import Vocabulary
from omni_transformers.transfers import Transfers
from omni_transformers.trials import require_agreement, trial_failure, trial_tokens

_log = logging.getLogger("omni_transformers")


@dataclass
class _Job:
    transcript: Transcript
    slot: int
    noise: NoiseSource
    heard_at: int | None = None  # the frame at which the audio in its slot begins
    read: Read | None = None  # for its next step, once the probes have seen that


class SpeechRunner(Runner[TranscribeRequest, Recording]):
    """Transcribes recordings with Whisper. Its `cache_tokens` counts slots, of which a recording takes one."""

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

        size = slot_bytes(model.config, model.dtype, self._backends.page_size)
        num_fitting = max(spec.platform.memory(spec.device_index).free // 2 // size, 1)
        self.cache_tokens = spec.cache_tokens or min(spec.settings.max_num_seqs or MAX_RECORDINGS, num_fitting)
        self._decoder = SpeechDecoder(model, self.cache_tokens, self._backends, spec)
        with self._backends.context(), QuantizedWeight.without_input_rounding():
            failure = trial_failure(spec, partial(self._switch_attention_and_try, model))
        if failure:
            problem = f"batched, {spec.model} does not give what it gives alone ({failure})"
            if not spec.probes:
                raise SetupError(f"{problem}; `omni parity run` can find the op at fault")
            _log.warning("%s", problem)  # a probe, such as parity's, is there to find out why
        self._probes.attach({"encoder": model.model.encoder, "decoder": model.model.decoder, "head": model.proj_out})
        self._jobs: dict[int, _Job] = {}

    def step(self, batch: Batch[TranscribeRequest, Recording]) -> list[Outcome]:
        with self._backends.context():
            reads = [self._read_for(work) for work in batch.work]
            # Rounding depends on which recordings share a pass.
            passes = [[read] for read in reads] if self._spec.settings.deterministic else [reads]
            logits = torch.cat([self._decoder.forward(reads_of_pass) for reads_of_pass in passes]).float()
        logits, log_totals = self._transfers.download([logits, logits.logsumexp(-1)])
        return [self._advance(*each) for each in zip(batch.work, logits, log_totals.tolist(), strict=True)]

    def release(self, ticket: int) -> None:
        self._jobs.pop(ticket, None)
        self._probes.finish(ticket)

    def _read_for(self, work: Work[TranscribeRequest, Recording]) -> Read:
        """Bring a job's audio into its slot if need be, and return the tokens that it reads in this step."""
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = self._start(work.ticket, work.start)
        job = self._jobs[work.ticket]
        transcript = job.transcript
        if job.read is None:
            inputs = self._probes.filter("on_step_input", work.ticket, {"input_ids": transcript.unread})
            job.read = Read(job.slot, transcript.position, list(inputs["input_ids"]))
        if job.heard_at != transcript.seek:
            self._decoder.hear(job.slot, transcript.window())
            job.heard_at = transcript.seek
        return job.read

    def _start(self, ticket: int, prepared: Prepared[TranscribeRequest, Recording]) -> _Job:
        request = prepared.request
        assert request.seed is not None
        noise = self._spec.platform.noise(request.seed, request.generator_device, self._spec.device_index)

        def draw_noise(count: int) -> np.ndarray:
            return self._probes.filter("on_draw", ticket, noise.exponential(count)).cpu().numpy()

        taken = {job.slot for job in self._jobs.values()}
        slot = min(set(range(self.cache_tokens or 0)) - taken)
        return _Job(Transcript(prepared, self._config, self._vocabulary, self._tokenizer, draw_noise), slot, noise)

    def _advance(self, work: Work, logits: Tensor, log_total: float) -> Outcome:
        """Give a job its logits. A failure here ends only this job."""
        job = self._jobs[work.ticket]
        transcript = job.transcript
        position = work.position + 1
        if not math.isfinite(log_total):
            return Outcome(work.ticket, position, error=not_finite("the model's output", self._spec.settings.dtype))
        try:
            transcript.add(self._probes.filter("on_step_output", work.ticket, logits).numpy(), log_total)
        except Exception as error:
            return Outcome(work.ticket, position, error=self._spec.platform.core_error(error))
        job.read = None

        total = math.ceil(transcript.seconds)
        if not transcript.is_finished:
            return Outcome(work.ticket, position, progress=(total * transcript.seek // transcript.num_frames, total))
        output = transcript.output()
        output.generator_device = job.noise.name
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
        expected = model(audio, decoder_input_ids=ids, use_cache=False).logits[0, 2:]

        model.set_attn_implementation(PAGED_ATTENTION)
        self._decoder.hear(0, features)
        logits = [self._decoder.forward([read]) for read in (Read(0, 0, tokens[:3]), Read(0, 3, tokens[3:]))]
        require_agreement(torch.cat(logits), expected, model.dtype, self._spec.settings)
