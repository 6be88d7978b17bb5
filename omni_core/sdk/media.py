"""Writes outputs as files that other programs read."""

from collections.abc import Sequence
from fractions import Fraction
from os import PathLike, fspath

from PIL import Image, PngImagePlugin

from omni_core.errors import SetupError


def require_mp4_writer() -> None:
    """Raise `SetupError` unless MP4 files can be written. Call this before making a video that must be saved."""
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise SetupError(f"writing MP4 needs PyAV, which cannot be imported ({error}): pip install av") from None


def write_mp4(frames: Sequence[Image.Image], fps: float, path: str | PathLike[str]) -> None:
    """Write a video as H.264 in 4:2:0, with its index first, which is the form that browsers play."""
    require_mp4_writer()
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

    converter = VideoReformatter()  # a frame's own keeps a pool of threads for as long as the calling thread lives
    with av.open(f"file:{fspath(path)}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options={"crf": "18"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = stream.codec_context.color_primaries = 1  # BT.709; else players guess
        for picture in frames:
            frame = converter.reformat(
                av.VideoFrame.from_image(picture), format="yuv420p", dst_colorspace=Colorspace.ITU709
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def without_alpha(picture: Image.Image) -> Image.Image:
    """The picture on a white background, for a model or a format that has no transparency."""
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def keep_metadata_on_save(picture: Image.Image) -> None:
    """Make a plain `save` as PNG write the picture's `info["omni"]`, which Pillow would otherwise leave out."""
    if "omni" in picture.info:
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("omni", picture.info["omni"])
        picture.encoderinfo = {"pnginfo": chunks}
