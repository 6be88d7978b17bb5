"""Turns a recording into the spectrogram that Whisper reads."""

import logging
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from transformers import WhisperFeatureExtractor

from omni_core import (
    Cost,
    InvalidRequestError,
    Limits,
    Prepared,
    Preparer,
    PreparerSpec,
    Settings,
    SetupError,
    TranscribeRequest,
)
from omni_core.sdk import report_preparation_cost, suffix_over_limit
from omni_io import read_samples
from omni_transformers.model.files import read_json
from omni_transformers.model.loading import load_config, load_tokenizer
from omni_transformers.settings import TextSettings
from omni_transformers.speech.vocabulary import Vocabulary

_log = logging.getLogger("omni_transformers")
MAX_RECORDINGS = 16  # at once, unless max_num_seqs is set
_MARGIN_FRAMES = 2  # a frame's window reaches less far than this into its neighbours
_DYNAMIC_RANGE = 2  # of the spectrogram's values; quieter ones are raised


@dataclass(frozen=True)
class Recording:
    """What the runner needs besides the request. It is pickled."""

    features: np.ndarray  # [bands, frames]; a short recording is padded with silence to one window
    seconds: float
    seconds_per_frame: float
    language: str | None
    task: int | None  # its token
    prompt_tokens: list[int]
    warnings: list[str]


class SpeechPreparer(Preparer[TranscribeRequest, Recording]):
    """Prepares recordings of any length."""

    request_type = TranscribeRequest
    thread_safe = True
    max_num_seqs = MAX_RECORDINGS

    def __init__(self, spec: PreparerSpec) -> None:
        _refuse_unusable_settings(spec.settings)
        self._max_seconds = spec.settings.section(TextSettings).max_audio_seconds
        self._max_prompt_tokens = load_config(spec.model, spec.settings).max_target_positions // 2 - 1
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        self._vocabulary = Vocabulary(spec.model)
        for warning in self._vocabulary.warnings:
            _log.warning("%s: %s", spec.model, warning)
        stored = read_json(spec.model, "preprocessor_config.json")
        stored = stored or read_json(spec.model, "processor_config.json").get("feature_extractor")
        if not stored:
            raise SetupError(f"{spec.model} has no preprocessor_config.json; save its processor into the same folder")
        self._extractor = WhisperFeatureExtractor.from_dict(stored)
        self._rate: int = self._extractor.sampling_rate

    def from_text(self, text: str) -> dict[str, Any]:
        return {"audio": text}

    def memory_needed(self, request: TranscribeRequest) -> int:
        """The size of one window. A header may state any length, so the rest is reserved as it is decoded."""
        return self._spectrogram_bytes(self._extractor.chunk_length)

    def _spectrogram_bytes(self, seconds: float) -> int:
        return 4 * self._extractor.feature_size * int(seconds * self._rate / self._extractor.hop_length)

    def _reserve_while_decoding(self, seconds: float) -> None:
        """Reserve the spectrogram and, beyond the first window, the samples and the copy that goes to a worker."""
        beyond = max(seconds - self._extractor.chunk_length, 0)
        passing_bytes = 4 * int(self._rate * beyond) + self._spectrogram_bytes(beyond)
        report_preparation_cost(self._spectrogram_bytes(seconds) + passing_bytes)

    def describe_capacity(self, limits: Limits) -> str:
        return f"up to {min(limits.max_num_seqs, limits.cache_tokens or 1)} recordings run at once"

    def prepare(self, request: TranscribeRequest) -> Prepared[TranscribeRequest, Recording]:
        language = self._vocabulary.language_code(request.language)
        task = self._vocabulary.task if request.language else self._vocabulary.default_task
        prompt_tokens, prompt_warnings = self._tokenize_prompt((request.prompt or "").strip())
        # The audio comes last, since decoding it is slow and the checks above may refuse the request.
        samples, warnings = read_samples(request.audio, self._rate, self._max_seconds, self._reserve_while_decoding)
        seconds, seconds_per_frame = len(samples) / self._rate, self._extractor.hop_length / self._rate
        recording = Recording(
            self._features(samples),
            seconds,
            seconds_per_frame,
            language,
            task,
            prompt_tokens,
            warnings + prompt_warnings,
        )
        report_preparation_cost(recording.features.nbytes)
        # The runner's cache is counted in recordings.
        return Prepared(request, Cost(steps=ceil(recording.seconds), tokens=0, cache_tokens=1), recording)

    def _tokenize_prompt(self, prompt: str) -> tuple[list[int], list[str]]:
        """Return the tokens and any warning. A long prompt keeps its end, as it is often the transcript so far."""
        if not prompt:
            return [], []
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        tokens = encode(suffix_over_limit(" " + prompt, self._max_prompt_tokens, encode))
        warnings = []
        if len(tokens) > self._max_prompt_tokens:
            tokens = tokens[-self._max_prompt_tokens :]
            warnings.append(f"the model read only the last {len(tokens)} tokens of the prompt, which is its limit")
        if max(tokens) >= self._vocabulary.end:
            raise InvalidRequestError("prompt: it spells out one of the model's special tokens")
        return [self._vocabulary.start_of_prompt, *tokens], warnings

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """Compute the spectrogram, a window at a time. All at once, an hour would take gigabytes."""
        hop, window = self._extractor.hop_length, self._extractor.nb_max_frames
        num_frames = len(samples) // hop
        if num_frames <= window:
            return self._extractor(samples, sampling_rate=self._rate).input_features[0]
        features = np.empty((self._extractor.feature_size, num_frames), np.float32)
        for start in range(0, num_frames, window):
            margin = min(start, _MARGIN_FRAMES)
            piece = samples[(start - margin) * hop : (start + window + _MARGIN_FRAMES) * hop]
            [values] = self._extractor(
                piece, sampling_rate=self._rate, truncation=False, padding="longest"
            ).input_features
            features[:, start : start + window] = values[:, margin : margin + window]
        return np.maximum(features, features.max() - _DYNAMIC_RANGE, out=features)


def _refuse_unusable_settings(settings: Settings) -> None:
    for name in ("bit_exact", "compile"):
        if settings.affecting_numbers().get(name):
            raise SetupError(f"{name} does not cover speech models; leave it unset")
