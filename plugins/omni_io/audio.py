"""Reads a recording as mono samples at a model's rate."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from os import PathLike
from typing import Any

import numpy as np

from omni_core import InvalidRequestError
from omni_io.data_urls import read_data_url, read_file
from omni_io.mp4_index import overstates_packets

# FFmpeg also reads playlists, which would make it open other files and addresses.
_FORMATS_BUT_MP4 = "wav,w64,aiff,flac,mp3,aac,ogg,matroska,mpeg,amr,caf"
_OPEN_OPTIONS = {
    "protocol_whitelist": "none",
    "max_pixels": "1",  # opening a file would otherwise decode the first frames of its video, whatever their size
}
_FORMAT_NAMES = "WAV, FLAC, MP3, AAC, Ogg, MP4, M4A, WebM, MPEG, AIFF, AMR or CAF"
_LOWEST_RATE = 1000  # Hz; at a lower one, a single frame could be hours long
_HIGHEST_RATE = 768_000  # Hz; a resampler's filter grows with the rate
_MOST_SPEAKERS = 8  # channels that FFmpeg mixes down itself, as in 7.1
# The work of decoding is counted in samples, over all channels. A file is allowed some for each second that it may
# last, which covers any stereo at 48 kHz, and some for each of its bytes, which covers the rest unless it is silent.
_WORK_PER_SECOND = 150_000
_WORK_PER_BYTE = 32
_PACKET_WORK = 500
_RESAMPLER_WORK_PER_HZ = 4


def read_samples(
    audio: object, rate: int, max_seconds: float, on_progress: Callable[[float], None] = lambda seconds: None
) -> tuple[np.ndarray, list[str]]:
    """Return float32 samples and any warnings, or raise `InvalidRequestError` with the reason why there are none.

    `on_progress` is given the seconds that have been read so far, and may raise.
    """
    file = _file_of(audio)
    warnings: list[str] = []
    if file is None:
        samples = _checked_array(audio)
    else:
        samples = _decode(file, rate, _Budget(len(file), max_seconds, on_progress), warnings)
    if len(samples) > rate * max_seconds:
        raise _too_long(max_seconds)
    on_progress(len(samples) / rate)
    if not len(samples):
        raise InvalidRequestError("audio: the recording is empty")
    if not np.isfinite(samples).all():
        raise InvalidRequestError("audio: it holds NaN or infinity")
    return samples, warnings


def _file_of(audio: object) -> bytes | None:
    if isinstance(audio, bytes | bytearray):
        return bytes(audio)
    if isinstance(audio, str) and audio.startswith("data:"):
        return read_data_url("audio", audio)
    if isinstance(audio, str | PathLike):
        return read_file("audio", audio)
    return None


def _checked_array(audio: object) -> np.ndarray:
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InvalidRequestError(
            "audio: give a path, a file's bytes, or one channel of samples as floats from -1 to 1"
        )
    return samples.astype(np.float32, copy=False)


@contextmanager
def _opened(file: bytes) -> Iterator[Any]:
    import av

    formats = _FORMATS_BUT_MP4 if overstates_packets(file) else f"{_FORMATS_BUT_MP4},mov"
    options = {"format_whitelist": formats, **_OPEN_OPTIONS}
    try:
        with av.open(io.BytesIO(file), options=options) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InvalidRequestError(f"audio: it is damaged, or is not {_FORMAT_NAMES} ({error.strerror})") from None


class _Budget:
    """Counts what decoding a file really costs, whatever its header says, and raises once that is too much."""

    def __init__(self, file_size: int, max_seconds: float, on_progress: Callable[[float], None]) -> None:
        self._max_seconds = max_seconds
        self._on_progress = on_progress
        self._seconds = 0.0
        self._work_left = _WORK_PER_SECOND * max(max_seconds, 60) + _WORK_PER_BYTE * file_size

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise InvalidRequestError(
                "audio: it has too many samples, packets or changes of format for a file of its size; "
                "convert it to mono or stereo, at 48 kHz or less"
            )
        self._on_progress(self._seconds)

    def count_frame(self, frame: Any) -> None:
        if not _LOWEST_RATE <= frame.sample_rate <= _HIGHEST_RATE:
            raise InvalidRequestError(
                f"audio: its rate is {frame.sample_rate} Hz, and must be from {_LOWEST_RATE} to {_HIGHEST_RATE}"
            )
        self._seconds += frame.samples / frame.sample_rate
        if self._seconds > self._max_seconds + 1:  # the exact length is checked once it is resampled
            raise _too_long(self._max_seconds)
        self.spend(frame.samples * frame.layout.nb_channels)


def _decode(file: bytes, rate: int, budget: _Budget, warnings: list[str]) -> np.ndarray:
    import av

    samples = bytearray()
    with _opened(file) as container:
        if not container.streams.audio:
            raise InvalidRequestError("audio: the file has no sound")
        # A resampler takes one form of frame, and files that were joined may have several.
        for (_, _, own_rate), frames in groupby(_frames_of(container, budget, warnings), key=_form_of):
            budget.spend(_RESAMPLER_WORK_PER_HZ * max(own_rate, rate))
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in chain(frames, [None]):  # None flushes it
                for resampled in resampler.resample(frame):
                    samples += resampled.to_ndarray().tobytes()
    return np.frombuffer(samples, np.float32)


def _frames_of(container: Any, budget: _Budget, warnings: list[str]) -> Iterator[Any]:
    """Yield the decoded frames of the first sound track, and skip the packets that cannot be decoded."""
    import av

    num_packets = num_skipped = 0
    for packet in container.demux(audio=0):
        num_packets += bool(packet.size)  # the last one only flushes the decoder
        budget.spend(_PACKET_WORK)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            num_skipped += 1
            continue
        for frame in frames:
            budget.count_frame(frame)
            yield _mixed_down(frame) if frame.layout.nb_channels > _MOST_SPEAKERS else frame
    if num_skipped:
        problem = f"{num_skipped} of its {num_packets} packets could not be decoded"
        if 2 * num_skipped > num_packets:
            raise InvalidRequestError(f"audio: it is damaged, as {problem}")
        warnings.append(f"the recording may have gaps, as {problem}")


def _form_of(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mixed_down(frame: Any) -> Any:
    """The mean of a frame's channels. FFmpeg mixes only those whose speakers' places it knows."""
    import av

    samples = frame.to_ndarray()
    channels = samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T
    mono = av.AudioFrame.from_ndarray(channels.mean(axis=0).astype(samples.dtype)[None], frame.format.name, "mono")
    mono.sample_rate = frame.sample_rate
    return mono


def _too_long(max_seconds: float) -> InvalidRequestError:
    return InvalidRequestError(f"audio: it is longer than max_audio_seconds, which is {max_seconds:g}")
