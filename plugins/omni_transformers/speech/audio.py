"""Reads a recording as mono samples at a model's rate."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from os import PathLike
from typing import Any

import numpy as np

from omni_core import InvalidRequestError
from omni_transformers.data_urls import read_data_url, read_file

# FFmpeg also reads playlists, which would make it open other files and addresses.
_OPEN_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,aac,ogg,mov,matroska,mpeg,amr,caf",
    "protocol_whitelist": "none",
}
_FORMAT_NAMES = "WAV, FLAC, MP3, AAC, Ogg, MP4, M4A, WebM, MPEG, AIFF, AMR or CAF"
_LOWEST_RATE = 1000  # Hz; at a lower one, a single frame could be hours long
_MOST_SPEAKERS = 8  # channels that FFmpeg mixes down itself, as in 7.1


def read_samples(audio: object, rate: int, max_seconds: float) -> tuple[np.ndarray, list[str]]:
    """Return float32 samples and any warnings, or raise `InvalidRequestError` with the reason why there are none."""
    file = _file_of(audio)
    warnings: list[str] = []
    samples = _checked_array(audio) if file is None else _decode(file, rate, max_seconds, warnings)
    if len(samples) > rate * max_seconds:
        raise _too_long(max_seconds)
    if not len(samples):
        raise InvalidRequestError("audio: the recording is empty")
    if not np.isfinite(samples).all():
        raise InvalidRequestError("audio: it holds NaN or infinity")
    return samples, warnings


def stated_seconds(audio: object, rate: int) -> float | None:
    """The length of a recording as its header gives it, or None if it gives none."""
    with suppress(InvalidRequestError):
        file = _file_of(audio)
        if file is None:
            return len(_checked_array(audio)) / rate
        with _opened(file) as container:
            return container.duration / 1e6 if container.duration else None
    return 0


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

    try:
        with av.open(io.BytesIO(file), options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InvalidRequestError(f"audio: it is damaged, or is not {_FORMAT_NAMES} ({error.strerror})") from None


def _decode(file: bytes, rate: int, max_seconds: float, warnings: list[str]) -> np.ndarray:
    import av

    pieces = [np.empty(0, np.float32)]
    with _opened(file) as container:
        if not container.streams.audio:
            raise InvalidRequestError("audio: the file has no sound")
        # A resampler takes one form of frame, and files that were joined may have several.
        for _, frames in groupby(_frames_of(container, max_seconds, warnings), key=_form_of):
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in chain(frames, [None]):  # None flushes it
                pieces += [resampled.to_ndarray()[0].copy() for resampled in resampler.resample(frame)]
    return np.concatenate(pieces)


def _frames_of(container: Any, max_seconds: float, warnings: list[str]) -> Iterator[Any]:
    """Yield the decoded frames, and raise before one that would pass `max_seconds`, whatever the header says."""
    import av

    seconds = 0.0
    num_packets = num_skipped = 0
    for packet in container.demux(audio=0):
        num_packets += bool(packet.size)  # the last one only flushes the decoder
        try:
            frames = packet.decode()
        except av.FFmpegError:
            num_skipped += 1
            continue
        for frame in frames:
            if frame.sample_rate < _LOWEST_RATE:
                raise InvalidRequestError(
                    f"audio: its rate is {frame.sample_rate} Hz, and the lowest is {_LOWEST_RATE}"
                )
            seconds += frame.samples / frame.sample_rate
            if seconds > max_seconds + 1:  # the exact length is checked once it is resampled
                raise _too_long(max_seconds)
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
