"""The state of one transcription. Whisper encodes a window of 30 seconds at a time, and writes it down token by token.

In a long recording it also writes timestamps. A segment that the window cuts off is dropped, and the next window
begins where the last whole segment ended. What it writes for a window without speech is dropped too.
"""

import zlib
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_core import Output, Prepared, TranscribeRequest
from omni_transformers.sampling.sampled_tokens import SampledToken
from omni_transformers.speech.hallucinations import is_silence, loop_start
from omni_transformers.speech.preparer import Recording
from omni_transformers.speech.vocabulary import Vocabulary

_FRAMES_PER_TIMESTAMP = 2


class Transcript:
    """Gives the decoder's next input and the mask of the tokens that may follow, and takes the sampled token."""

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
        self._unprompted_at: int | None = None  # the window that is written again without the prompt
        self._truncations: list[str] = []  # for each window whose text was cut short, where and why

        self.seconds = self._recording.seconds
        self.seek = 0  # the frame at which the window begins
        recorded_frames = round(self._recording.seconds / self._recording.seconds_per_frame)
        self.num_frames = max(min(recorded_frames, self._recording.features.shape[1]), 1)
        self._phase: Literal["language", "start", "text"]
        self.input_tokens: list[int]
        self._begin_window()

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
    def next_is_text(self) -> bool:
        """Whether the next token that is sampled belongs to the text. Any other can only name the language."""
        has_instructions = self._vocabulary.languages or self._recording.task is not None or not self._has_timestamps
        return self._phase == "text" or (self.is_at_start and not has_instructions)

    @property
    def may_write_timestamp(self) -> bool:
        return self.next_is_text and self._has_timestamps

    def token_mask(self) -> np.ndarray | None:
        """A bit for each token that may be sampled next, or None if that token is not used."""
        if self.next_is_text:
            is_allowed = self._vocabulary.allowed_tokens(self._written, self._has_timestamps, self._num_logits)
        elif self._language is None:
            is_allowed = self._vocabulary.language_tokens(self._num_logits)
        else:
            return None
        return np.packbits(is_allowed, bitorder="little")

    def add(self, sampled: SampledToken, no_speech_prob: float) -> None:
        """Take the token that was sampled after `input_tokens`. The probability is used only at a window's start."""
        self.position += len(self.input_tokens)
        if self.is_at_start:
            self._no_speech_prob = no_speech_prob
        if self.next_is_text:
            self._phase = "text"
            self._write(sampled)
            return
        self._language = self._language or self._vocabulary.language_of(sampled.token)
        if self._phase == "language":
            self._begin_window()
            return
        mode = None if self._has_timestamps else self._vocabulary.no_timestamps
        instructions = [self._vocabulary.languages.get(self._language), self._recording.task, mode]
        self.input_tokens = [token for token in instructions if token is not None]
        self._phase = "text"

    def output(self) -> Output:
        assert self._language is not None
        tokens = [token for segment in self._segments for token in segment["tokens"]]
        data = {
            "language": LANGUAGES.get(self._language, self._language),
            "duration": self._recording.seconds,
            "segments": self._segments,
        }
        text = self._decode(tokens).strip()
        warnings = self._vocabulary.warnings + self._recording.warnings
        output = Output(text=text, token_ids=tokens, data=data, warnings=warnings)
        if self._truncations:
            output.finish_reason = "length"
            others = f"; so it is in {len(self._truncations) - 1} later places" if len(self._truncations) > 1 else ""
            output.warnings.append(f"the transcript is cut short {self._truncations[0]}{others}")
        return output

    def _begin_window(self) -> None:
        self.position = 0  # of the first input token
        prompt_tokens = [] if self.seek == self._unprompted_at else self._recording.prompt_tokens
        self.input_tokens = [*prompt_tokens, self._vocabulary.start]
        self._phase = "start"
        if self._language is None and prompt_tokens:  # a prompt must not sway the detection
            self.input_tokens = [self._vocabulary.start]
            self._phase = "language"
        self._written: list[int] = []
        self._logprobs: list[float] = []
        self._no_speech_prob = 0.0

    def _write(self, sampled: SampledToken) -> None:
        self._logprobs.append(sampled.logprob)
        self.input_tokens = [sampled.token]
        has_ended = sampled.token == self._vocabulary.end
        if not has_ended:
            self._written.append(sampled.token)
            if self.position + 1 < self._max_length:
                return

        if self._has_no_speech():
            self._skip_window()
        elif has_ended:
            self.seek += self._keep_segments(self._written)
        else:
            self._end_full_window()
        self._begin_window()

    @property
    def _num_window_frames(self) -> int:
        """The frames of the window that were recorded, and are not padding."""
        return min(self._window_frames, self.num_frames - self.seek)

    @property
    def _has_low_confidence(self) -> bool:
        """Whether the model gave its own tokens for this window a low probability."""
        return float(np.mean(self._logprobs)) < self._vocabulary.logprob_threshold

    def _has_no_speech(self) -> bool:
        if self._has_low_confidence and self._no_speech_prob > self._vocabulary.no_speech_threshold:
            return True
        return is_silence(self.window()[:, : self._num_window_frames], self._no_speech_prob)

    def _skip_window(self) -> None:
        self.seek += self._num_window_frames
        if not self._segments and not self.is_finished:  # the language must be detected from speech
            self._language = self._recording.language

    def _end_full_window(self) -> None:
        """End a window that has reached the token limit, because its speech is dense or because the model is in a loop.

        The next window takes up the rest after the last whole segment. If there is none, the window is written again:
        with timestamps, and then without the prompt, which takes up room and often causes the loop.
        """
        loop = loop_start(self._written, self._vocabulary.first_timestamp)
        tokens = self._written[:loop]
        if not self._has_low_confidence:  # otherwise, more text would be more guesses
            first_timestamp = self._vocabulary.first_timestamp
            if tokens[-1] >= first_timestamp > min(tokens[-2:]):  # open the next segment, as speech may follow
                tokens.append(tokens[-1])
            if not self._has_timestamps:
                self._has_timestamps = True
                return
            has_whole_segment = any(min(pair) >= first_timestamp for pair in pairwise(tokens))
            if not has_whole_segment and self._recording.prompt_tokens and self.seek != self._unprompted_at:
                self._unprompted_at = self.seek
                return
        num_frames = self._num_window_frames
        frames_done = self._keep_segments(tokens)
        self.seek += frames_done
        if frames_done == num_frames:
            cause = "began to repeat itself" if loop else f"reached its limit of {self._max_length} tokens"
            start, end = (frame * self._recording.seconds_per_frame for frame in (self.seek - num_frames, self.seek))
            self._truncations.append(f"between {start:.0f} and {end:.0f} s, where the model {cause}")

    def _keep_segments(self, tokens: list[int]) -> int:
        """Keep the window's whole segments, and return the number of frames that they account for."""
        is_time = [token >= self._vocabulary.first_timestamp for token in tokens]
        cuts = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
        frames_done = self._num_window_frames
        if not cuts:
            times = [self._frame_of(token) for token in tokens if token >= self._vocabulary.first_timestamp]
            self._add_segment(tokens, times[0] if times else 0, times[-1] if len(times) > 1 else frames_done)
            return frames_done
        if is_time[-2:] == [False, True]:  # the last segment is whole, and no speech follows it
            cuts.append(len(tokens))
        else:
            frames_done = self._frame_of(tokens[cuts[-1] - 1]) or frames_done
        for start, end in pairwise([0, *cuts]):
            self._add_segment(tokens[start:end], self._frame_of(tokens[start]), self._frame_of(tokens[end - 1]))
        return frames_done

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
