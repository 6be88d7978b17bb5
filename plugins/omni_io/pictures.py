"""Decodes a picture of any common format and mode into the upright 8-bit RGB that models expect.

A photo of 49 megapixels takes 200 MB, so conversions go strip by strip, and in place where they can. That also keeps
them from holding the GIL for long.
"""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from omni_core import InvalidRequestError
from omni_core.sdk import report_preparation_cost
from omni_io.picture_costs import LimitedReads, check_avif_frames, check_decoding_cost

Box = tuple[int, int, int, int]  # left, top, right and bottom

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow runs other programs for some of the rest
_STRIP_PIXELS = 2**19
_QUICK_PIXELS = 2**20
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_warning_filters_lock = threading.Lock()  # the filters belong to the whole process


@contextmanager
def refusing_bad_picture(name: str) -> Iterator[None]:
    """Turn Pillow's errors into an `InvalidRequestError` that calls the picture by this name."""
    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(f"the {name} is not a picture in any of: {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(f"the {name} has too many pixels: {error}") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, LookupError, OverflowError, RuntimeError) as error:
        raise InvalidRequestError(f"the {name} is truncated or damaged: {error}") from None


def open_picture_header(file: bytes | str) -> Image.Image:
    """Open a file, given its bytes or its path, without decoding any pixels."""
    if isinstance(file, bytes) and file[4:8] == b"ftyp":
        file = file[:8] + b"avif" + file[12:]  # this selects an animated AVIF's still picture, whose cost is checked
    source = LimitedReads(file) if isinstance(file, bytes) else file
    with _warning_filters_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        header = Image.open(source, formats=_FORMATS)
    if isinstance(file, bytes):
        check_decoding_cost(header, file)
    return header


def decode_picture(
    source: bytes | Image.Image, mode: str, size: tuple[int, int] | None = None, resample: int | None = None
) -> Image.Image:
    """A new, upright picture, scaled if a size is given. The mode is "RGB" for a picture and "L" for a mask."""
    picture = open_picture_header(source) if isinstance(source, bytes) else source
    is_file = picture is not source
    report_preparation_cost(is_slow=picture.width * picture.height > _QUICK_PIXELS)
    if isinstance(source, bytes) and picture.format == "AVIF":
        check_avif_frames(picture, source)
    picture.load()
    transposition = _TRANSPOSITIONS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    picture = _to_mask(picture) if mode == "L" else _onto_white(picture, may_overwrite=is_file)

    def turn_and_scale(part: Image.Image) -> Image.Image:
        if transposition is not None:
            part = part.transpose(transposition)
        if size:
            part = part.resize(size, resample)
        return part

    if picture.mode == "RGBA" or (picture.mode == "RGB" and transposition is not None):
        # One colour at a time gives the same pixels, and its copies take a quarter of the memory.
        result = Image.merge("RGB", [turn_and_scale(_channel(picture, colour)) for colour in "RGB"])
    else:
        result = turn_and_scale(picture)
    if result is source:
        result = result.copy()  # the caller may change theirs
    return _without_metadata(result)


def _without_metadata(picture: Image.Image) -> Image.Image:
    """A plain picture on the same pixels. A library that found an orientation in its metadata would turn it again."""
    plain = picture._new(picture.im)
    plain.info = {}
    return plain


def _onto_white(picture: Image.Image, may_overwrite: bool) -> Image.Image:
    """The picture on a white background. If it was changed in place, it may still have an alpha channel to ignore."""
    if picture.mode == "RGB" and not picture.has_transparency_data:
        return picture
    in_place = may_overwrite and picture.mode in ("RGB", "RGBA")
    flattened = picture if in_place else Image.new("RGB", picture.size, None)
    for box, strip in _rgba_strips(picture):
        if not _is_opaque(strip):
            flattened.paste(without_alpha(strip), box)
        elif not in_place:
            flattened.paste(strip, box)
    return flattened


def _to_mask(picture: Image.Image) -> Image.Image:
    """A grey picture that is white where to repaint.

    A picture with any transparency marks that area by its transparent part, as the masks of OpenAI's API do.
    """
    has_holes = picture.has_transparency_data and not all(_is_opaque(strip) for _, strip in _rgba_strips(picture))
    mask = Image.new("L", picture.size, None)
    for box, strip in _rgba_strips(picture):
        if has_holes:
            mask.paste(ImageOps.invert(strip.getchannel("A")), box)
        else:
            mask.paste(strip.convert("L"), box)
    return mask


def _is_opaque(strip: Image.Image) -> bool:
    return strip.getchannel("A").getextrema() == (255, 255)


def _channel(picture: Image.Image, colour: str) -> Image.Image:
    """One channel of the picture, copied a strip at a time."""
    channel = Image.new("L", picture.size, None)
    for box in _strip_boxes(picture):
        channel.paste(picture.crop(box).getchannel(colour), box)
    return channel


def _strip_boxes(picture: Image.Image) -> list[Box]:
    rows = max(_STRIP_PIXELS // picture.width, 1)
    return [(0, top, picture.width, min(top + rows, picture.height)) for top in range(0, picture.height, rows)]


def _rgba_strips(picture: Image.Image) -> Iterator[tuple[Box, Image.Image]]:
    """Each horizontal strip of the picture as 8-bit RGBA, with its place."""
    white_level = _white_level(picture)
    to_srgb = None
    if picture.mode == "CMYK" and picture.info.get("icc_profile"):
        to_srgb = _cmyk_transform(picture.info["icc_profile"])
    for box in _strip_boxes(picture):
        strip = picture.crop(box)
        if strip.mode.startswith(("I", "F")):
            strip = _from_deep_grey(strip, white_level)
        elif strip.mode == "La":  # Pillow cannot convert this mode straight to RGBA
            strip = strip.convert("LA")
        elif to_srgb:
            strip = to_srgb.apply(strip)
        yield box, strip.convert("RGBA")


def _white_level(picture: Image.Image) -> int:
    """The value that stands for white in a grey picture of over 8 bits. Floats run either to 1 or to 255."""
    if picture.mode != "F":
        return 65535
    for box in _strip_boxes(picture):
        if (np.asarray(picture.crop(box)) > 1).any():
            return 255
    return 1


def _cmyk_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its colour profile cannot be used: {error}") from None


def _from_deep_grey(picture: Image.Image, white_level: int) -> Image.Image:
    """Scale a grey picture of over 8 bits down to RGBA. Pillow's own conversion would clip its values at 255."""
    values = np.asarray(picture)
    brightness = (np.nan_to_num(values) / white_level).clip(0, 1)
    grey = Image.fromarray((brightness * 255).round().astype(np.uint8)).convert("RGBA")
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def without_alpha(picture: Image.Image) -> Image.Image:
    """The picture on a white background, for a model or a format that has no transparency."""
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
