"""The state of one transcription. Whisper hears a window of 30 seconds at a time, and writes it down token by token.

In a long recording it also writes timestamps. A segment that the window cuts off is dropped, and the next window
begins where the last whole segment ended.
"""

import zlib
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from omni_core import FinishReason, Output, Prepared, TranscribeRequest
from omni_transformers.sampling.choices import Choice
from omni_transformers.speech.preparer import Recording
from omni_transformers.speech.vocabulary import Vocabulary, language_name

_FRAMES_PER_TIMESTAMP = 2


class Transcript:
    """Says what the model must read next, and which tokens may follow, and takes the one that is chosen."""

    def __init__(
        self,
        prepared: Prepared[TranscribeRequest, Recording],
        config: PreTrainedConfig,
        vocabulary: Vocabulary,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self._recording = prepared.payload
        self._temperature = prepared.request.temperature
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._num_logits: int = config.vocab_size
        self._max_length: int = config.max_target_positions
        self._window_frames: int = config.max_source_positions * _FRAMES_PER_TIMESTAMP
        self._has_timestamps = prepared.request.timestamps or self._recording.features.shape[1] > self._window_frames
        self._language = self._recording.language
        self._segments: list[dict[str, Any]] = []
        self._finish_reason: FinishReason = "stop"

        self.seconds = self._recording.seconds
        self.seek = 0  # the frame at which the window begins
        recorded_frames = round(self._recording.seconds / self._recording.seconds_per_frame)
        self.num_frames = max(min(recorded_frames, self._recording.features.shape[1]), 1)
        self._phase: Literal["language", "start", "text"]
        self._begin_window()
        if self._language is None and self._recording.prompt_tokens:  # a prompt must not sway the detection
            self.unread = [vocabulary.start]
            self._phase = "language"

    @property
    def is_finished(self) -> bool:
        return self.seek >= self.num_frames

    def window(self) -> np.ndarray:
        features = self._recording.features[:, self.seek : self.seek + self._window_frames]
        return np.pad(features, ((0, 0), (0, self._window_frames - features.shape[1])))

    @property
    def is_at_start(self) -> bool:
        """Whether the next logits follow the window's start token. Those give the probability of no speech."""
        return self._phase == "start"

    @property
    def writes_next(self) -> bool:
        """Whether the next token that is chosen belongs to the text. Any other can only name the language."""
        has_instructions = self._vocabulary.languages or self._recording.task is not None or not self._has_timestamps
        return self._phase == "text" or (self.is_at_start and not has_instructions)

    @property
    def may_write_timestamp(self) -> bool:
        return self.writes_next and self._has_timestamps

    def allowed_tokens(self) -> np.ndarray | None:
        """A bit for each token that may be chosen next, or None if the choice does not matter."""
        if self.writes_next:
            is_allowed = self._vocabulary.allowed_tokens(self._written, self._has_timestamps, self._num_logits)
        elif self._language is None:
            is_allowed = self._vocabulary.language_tokens(self._num_logits)
        else:
            return None
        return np.packbits(is_allowed, bitorder="little")

    def add(self, choice: Choice, no_speech_prob: float) -> None:
        """Take the token that was chosen after `unread`. The probability is used only at a window's start."""
        self.position += len(self.unread)
        if self.is_at_start:
            self._no_speech_prob = no_speech_prob
        if self.writes_next:
            self._phase = "text"
            self._write(choice)
            return
        self._language = self._language or self._vocabulary.language_of(choice.token)
        if self._phase == "language":
            self._begin_window()
            return
        mode = None if self._has_timestamps else self._vocabulary.no_timestamps
        instructions = [self._vocabulary.languages.get(self._language), self._recording.task, mode]
        self.unread = [token for token in instructions if token is not None]
        self._phase = "text"

    def output(self) -> Output:
        assert self._language is not None
        tokens = [token for segment in self._segments for token in segment["tokens"]]
        data = {
            "language": language_name(self._language),
            "duration": self._recording.seconds,
            "segments": self._segments,
        }
        text = self._decode(tokens).strip()
        warnings = self._vocabulary.warnings + self._recording.warnings
        return Output(text=text, token_ids=tokens, data=data, finish_reason=self._finish_reason, warnings=warnings)

    def _begin_window(self) -> None:
        self.position = 0  # of the first unread token
        self.unread = [*self._recording.prompt_tokens, self._vocabulary.start]
        self._phase = "start"
        self._written: list[int] = []
        self._logprobs: list[float] = []
        self._no_speech_prob = 0.0

    def _write(self, choice: Choice) -> None:
        token = choice.token
        self._logprobs.append(choice.logprob)
        self.unread = [token]
        if token == self._vocabulary.end:
            self._end_window()
            return
        self._written.append(token)
        if self.position + 1 >= self._max_length:
            if not self._has_timestamps:  # with them, the next window takes up the rest
                self._finish_reason = "length"
            self._end_window()

    def _end_window(self) -> None:
        """Keep the window's whole segments, and move on to the audio after them."""
        tokens = self._written
        is_time = [token >= self._vocabulary.first_timestamp for token in tokens]
        cuts = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
        frames_done = min(self._window_frames, self.num_frames - self.seek)
        if not cuts:
            times = [self._frame_of(token) for token in tokens if token >= self._vocabulary.first_timestamp]
            self._add_segment(tokens, times[0] if times else 0, times[-1] if len(times) > 1 else frames_done)
        else:
            if is_time[-2:] == [False, True]:  # the last segment is whole, and no speech follows it
                cuts.append(len(tokens))
            else:
                frames_done = self._frame_of(tokens[cuts[-1] - 1]) or frames_done
            for start, end in pairwise([0, *cuts]):
                self._add_segment(tokens[start:end], self._frame_of(tokens[start]), self._frame_of(tokens[end - 1]))
        self.seek += frames_done
        self._begin_window()

    def _frame_of(self, timestamp: int) -> int:
        return max(timestamp - self._vocabulary.first_timestamp, 0) * _FRAMES_PER_TIMESTAMP

    def _add_segment(self, tokens: list[int], start_frame: int, end_frame: int) -> None:
        text = self._decode(tokens)
        start, end = (
            round(min((self.seek + frame) * self._recording.seconds_per_frame, self._recording.seconds), 3)
            for frame in (start_frame, end_frame)
        )
        self._segments.append(
            {
                "id": len(self._segments),
                "seek": self.seek,
                "start": start,
                "end": end,
                "text": text,
                "tokens": tokens,
                "temperature": self._temperature,
                "avg_logprob": float(np.mean(self._logprobs)),
                "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
                "no_speech_prob": self._no_speech_prob,
            }
        )

    def _decode(self, tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token < self._vocabulary.end]
        return self._tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False)
