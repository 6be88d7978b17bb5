"""Writes outputs as files that other programs read."""

from collections.abc import Sequence
from fractions import Fraction
from os import PathLike, fspath

from PIL import Image


def write_mp4(frames: Sequence[Image.Image], fps: float, path: str | PathLike[str]) -> None:
    """H.264 in 4:2:0 with its index first, which is what browsers play."""
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

    converter = VideoReformatter()  # a frame's own keeps a pool of threads for as long as the calling thread lives
    with av.open(f"file:{fspath(path)}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options={"crf": "18"})
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "yuv420p"
        stream.codec_context.colorspace = stream.codec_context.color_primaries = 1  # BT.709; else players guess
        for picture in frames:
            frame = converter.reformat(
                av.VideoFrame.from_image(picture), format="yuv420p", dst_colorspace=Colorspace.ITU709
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def without_alpha(picture: Image.Image) -> Image.Image:
    """On white, for a model, or a format such as JPEG."""
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
