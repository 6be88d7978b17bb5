"""Decodes pictures as people have them into the upright 8-bit RGB that pipelines expect.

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
from omni_core.sdk import without_alpha

Size = tuple[int, int]
Box = tuple[int, int, int, int]

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some others run programs to decode
_STRIP_PIXELS = 2**19
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_changing_warning_filters = threading.Lock()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn Pillow's errors into a refusal that names the input."""
    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(f"the {name} is not a picture in any of: {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(f"the {name} has too many pixels: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError) as error:
        raise InvalidRequestError(f"the {name} is truncated or damaged: {error}") from None


def open_header(file: bytes | str) -> Image.Image:
    """Open a file's bytes or its path without decoding any pixels."""
    source = io.BytesIO(file) if isinstance(file, bytes) else file
    with _changing_warning_filters, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(source, formats=_FORMATS)


def orientation_may_follow_pixels(header: Image.Image, file: bytes) -> bool:
    """Whether only decoding can tell which way is up. A PNG may put its metadata at its end."""
    if header.format != "PNG" or "exif" in header.info:
        return False
    return any(marker in file for marker in _PNG_ORIENTATION_MARKERS)


def upright_size(picture: Image.Image) -> Size:
    """The size after turning the picture upright, from the metadata that has been read so far."""
    if picture.format == "TIFF":  # Pillow turns these itself
        return picture.size
    exif = Image.Image.getexif(picture)  # a PNG's own method would decode it
    if exif.get(ExifTags.Base.Orientation) in _SIDEWAYS:
        return picture.height, picture.width
    return picture.size


def decode(
    source: bytes | Image.Image, mode: str, size: Size | None = None, resample: int | None = None
) -> Image.Image:
    """The upright picture, scaled if a size is given. The mode is "RGB" for a picture and "L" for a mask."""
    picture = open_header(source) if isinstance(source, bytes) else source
    picture.load()
    transposition = _TRANSPOSITIONS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    picture = _to_stencil(picture) if mode == "L" else _onto_white(picture, may_overwrite=isinstance(source, bytes))

    def turn_and_scale(part: Image.Image) -> Image.Image:
        if transposition is not None:
            part = part.transpose(transposition)
        return part.resize(size, resample) if size else part

    if picture.mode == "RGBA" or (picture.mode == "RGB" and transposition is not None):
        # One colour at a time gives the same pixels, and its copies take a quarter of the memory.
        result = Image.merge("RGB", [turn_and_scale(_channel(picture, colour)) for colour in "RGB"])
    else:
        result = turn_and_scale(picture)
    if result is source:
        result = result.copy()  # the caller may change theirs
    return _without_metadata(result)


def _without_metadata(picture: Image.Image) -> Image.Image:
    """A plain picture on the same pixels. A library that found an orientation in it would turn it again."""
    plain = picture._new(picture.im)
    plain.info = {}
    return plain


def _onto_white(picture: Image.Image, may_overwrite: bool) -> Image.Image:
    """An RGB picture, or an RGBA one whose alpha no longer counts."""
    if picture.mode == "RGB" and not picture.has_transparency_data:
        return picture
    in_place = may_overwrite and picture.mode in ("RGB", "RGBA")
    flat = picture if in_place else Image.new("RGB", picture.size, None)
    for box, strip in _rgba_strips(picture):
        if strip.getchannel("A").getextrema() != (255, 255):
            flat.paste(without_alpha(strip), box)
        elif not in_place:
            flat.paste(strip, box)
    return flat


def _to_stencil(mask: Image.Image) -> Image.Image:
    """White where to repaint. A mask with any transparency marks that by its transparent part, as OpenAI's do."""
    has_holes = mask.has_transparency_data and any(
        strip.getchannel("A").getextrema() != (255, 255) for _, strip in _rgba_strips(mask)
    )
    stencil = Image.new("L", mask.size, None)
    for box, strip in _rgba_strips(mask):
        if has_holes:
            stencil.paste(ImageOps.invert(strip.getchannel("A")), box)
        else:
            stencil.paste(strip.convert("L"), box)
    return stencil


def _channel(picture: Image.Image, colour: str) -> Image.Image:
    channel = Image.new("L", picture.size, None)
    for box in _strip_boxes(picture):
        channel.paste(picture.crop(box).getchannel(colour), box)
    return channel


def _strip_boxes(picture: Image.Image) -> list[Box]:
    rows = max(_STRIP_PIXELS // picture.width, 1)
    return [(0, top, picture.width, min(top + rows, picture.height)) for top in range(0, picture.height, rows)]


def _rgba_strips(picture: Image.Image) -> Iterator[tuple[Box, Image.Image]]:
    """Each horizontal strip of the picture as 8-bit RGBA, with its place."""
    boxes = _strip_boxes(picture)
    white = 65535
    if picture.mode == "F":
        is_brighter_than_one = any((np.asarray(picture.crop(box)) > 1).any() for box in boxes)
        white = 255 if is_brighter_than_one else 1
    to_srgb = None
    if picture.mode == "CMYK" and picture.info.get("icc_profile"):
        to_srgb = _cmyk_transform(io.BytesIO(picture.info["icc_profile"]))
    for box in boxes:
        strip = picture.crop(box)
        if strip.mode.startswith(("I", "F")):
            strip = _from_deep_grey(strip, white)
        elif strip.mode == "La":
            strip = strip.convert("LA")
        elif to_srgb:
            strip = to_srgb.apply(strip)
        yield box, strip.convert("RGBA")


def _cmyk_transform(profile: io.BytesIO) -> ImageCms.ImageCmsTransform:
    try:
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its colour profile cannot be used: {error}") from None


def _from_deep_grey(picture: Image.Image, white: int) -> Image.Image:
    """Pillow would clip these at 255 instead of scaling them."""
    values = np.asarray(picture)
    grey = Image.fromarray((np.nan_to_num(values / white).clip(0, 1) * 255).round().astype(np.uint8)).convert("RGBA")
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey
