"""Writes a video as an MP4 file."""

from collections.abc import Sequence
from fractions import Fraction
from os import PathLike, fspath
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from omni_core import SetupError

if TYPE_CHECKING:
    from av.container import OutputContainer

_AAC_SAMPLE_RATE = 48_000  # AAC takes only certain rates
_AAC_BITS_PER_CHANNEL = 96_000  # in a second


def require_mp4_writer() -> None:
    """Raise `SetupError` unless MP4 files can be written. Call this before making a video that must be saved."""
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise SetupError(f"writing MP4 needs PyAV, which cannot be imported ({error}): pip install av") from None


def write_mp4(
    frames: Sequence[Image.Image],
    fps: float,
    path: str | PathLike[str],
    audio: np.ndarray | None = None,
    sample_rate: int | None = None,
) -> None:
    """Write a video as H.264 in 4:2:0 and AAC, with its index first, which is the form that browsers play.

    `audio` has a row of float32 samples for each channel.
    """
    require_mp4_writer()
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

    converter = VideoReformatter()  # a frame's own keeps a pool of threads for as long as the calling thread lives
    with av.open(f"file:{fspath(path)}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options={"crf": "18"})
        codec = stream.codec_context
        codec.width, codec.height = frames[0].size
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = 1  # BT.709; else players guess
        if audio is not None:
            _add_sound(container, audio, sample_rate)
        for picture in frames:
            frame = converter.reformat(
                av.VideoFrame.from_image(picture), format="yuv420p", dst_colorspace=Colorspace.ITU709
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _add_sound(container: "OutputContainer", audio: np.ndarray, sample_rate: int | None) -> None:
    import av

    if not sample_rate:
        raise ValueError("audio needs its sample_rate")
    layout = f"{len(audio)}c"  # the usual layout of that many channels
    sound = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio, np.float32), format="fltp", layout=layout)
    sound.sample_rate = sample_rate
    sound.pts = 0
    stream = container.add_stream("aac", _AAC_SAMPLE_RATE, layout=layout)  # it resamples what it is given
    stream.codec_context.bit_rate = _AAC_BITS_PER_CHANNEL * len(audio)
    container.mux(stream.encode(sound))
    container.mux(stream.encode())
