"""Writes sound in the formats of OpenAI's speech API, whole or a piece at a time."""

import io
from typing import NamedTuple

import av
import numpy as np

from omni_io.audio_formats import AudioFormat


class _Form(NamedTuple):
    container: str
    codec: str
    media_type: str
    rate: int | None = None  # if it has only one


_FORMS: dict[AudioFormat, _Form] = {
    "mp3": _Form("mp3", "libmp3lame", "audio/mpeg"),
    "wav": _Form("wav", "pcm_s16le", "audio/wav"),
    "opus": _Form("ogg", "libopus", "audio/ogg", 48_000),
    "flac": _Form("flac", "flac", "audio/flac"),
    "aac": _Form("adts", "aac", "audio/aac"),
    "pcm": _Form("s16le", "pcm_s16le", "audio/pcm", 24_000),  # it has no header, so it is as OpenAI's: mono, at 24 kHz
}


class _Sink:
    """A file that cannot seek, so a header is written once, and states no length."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)


class AudioEncoder:
    """Encodes one sound. Its pieces are float32 from -1 to 1, with a row for each channel."""

    def __init__(
        self, audio_format: AudioFormat, sample_rate: int, channels: int, file: io.BytesIO | None = None
    ) -> None:
        """With no `file`, each call returns the bytes that are ready to be sent."""
        form = _FORMS[audio_format]
        self._sample_rate = sample_rate
        self._num_samples = 0
        self._sink = _Sink()
        options = {"flush_packets": "1", "fflags": "+bitexact"}  # the latter keeps a random number out of Ogg's pages
        if form.container == "ogg":
            options["page_duration"] = "100000"  # microseconds; by default, it holds back a second
        self._container = av.open(file or self._sink, "w", format=form.container, options=options)
        rates = av.Codec(form.codec, "w").audio_rates or [sample_rate]
        rate = form.rate or min((each for each in rates if each >= sample_rate), default=max(rates))
        layout = "mono" if audio_format == "pcm" or channels == 1 else "stereo"
        self._stream = self._container.add_stream(form.codec, rate, layout=layout)  # it resamples what it is given
        assert isinstance(self._stream, av.AudioStream)

    def add(self, samples: np.ndarray) -> bytes:
        assert isinstance(self._stream, av.AudioStream)
        if samples.shape[1]:
            clipped = np.ascontiguousarray(samples.clip(-1, 1), np.float32)
            frame = av.AudioFrame.from_ndarray(clipped, format="fltp", layout=f"{len(samples)}c")
            frame.sample_rate = self._sample_rate
            frame.pts = self._num_samples
            self._num_samples += samples.shape[1]
            self._container.mux(self._stream.encode(frame))
        return self._take()

    def finish(self) -> bytes:
        assert isinstance(self._stream, av.AudioStream)
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._take()

    def _take(self) -> bytes:
        data = bytes(self._sink.data)
        self._sink.data.clear()
        return data


def encode_audio(samples: np.ndarray, sample_rate: int, audio_format: AudioFormat) -> bytes:
    """A whole file, whose header states its length."""
    file = io.BytesIO()
    encoder = AudioEncoder(audio_format, sample_rate, len(samples), file)
    encoder.add(samples)
    encoder.finish()
    return file.getvalue()


def audio_media_type(audio_format: AudioFormat) -> str:
    return _FORMS[audio_format].media_type
