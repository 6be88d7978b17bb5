"""Reads a recording as mono samples at a model's rate."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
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


def read_samples(audio: object, rate: int, max_seconds: float) -> np.ndarray:
    """Return float32 samples, or raise `InvalidRequestError` with the reason why there are none."""
    file = _file_of(audio)
    samples = _checked_array(audio) if file is None else _decode(file, rate, max_seconds)
    if len(samples) > rate * max_seconds:
        raise InvalidRequestError(f"audio: it is longer than max_audio_seconds, which is {max_seconds:g}")
    if not len(samples):
        raise InvalidRequestError("audio: the recording is empty")
    if not np.isfinite(samples).all():
        raise InvalidRequestError("audio: it holds NaN or infinity")
    return samples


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


def _decode(file: bytes, rate: int, max_seconds: float) -> np.ndarray:
    """Decoding stops soon after `max_seconds`, whatever the header says."""
    import av

    resampler = av.AudioResampler("flt", "mono", rate)
    pieces = [np.empty(0, np.float32)]
    count = 0
    with _opened(file) as container:
        if not container.streams.audio:
            raise InvalidRequestError("audio: the file has no sound")
        for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray()[0].copy())
                count += resampled.samples
            if count > rate * max_seconds:
                break
    return np.concatenate(pieces)
