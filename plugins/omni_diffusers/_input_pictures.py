"""Pictures as people have them, into the upright 8-bit RGB that pipelines expect."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from omni_core import InvalidRequestError
from omni_core.media import without_alpha

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some others run programs to decode


def read_pictures(sources: Sequence[Any], mask: Any, max_pixels: int) -> tuple[list[Image.Image], Image.Image | None]:
    """Every header is checked before anything is decoded."""
    named = {f"image {index + 1}" if len(sources) > 1 else "image": source for index, source in enumerate(sources)}
    opened = {name: _open(name, source) for name, source in (named | ({} if mask is None else {"mask": mask})).items()}
    pixels = sum(opened[name].width * opened[name].height for name in named)
    if (pixels := max(pixels, *(picture.width * picture.height for picture in opened.values()))) > max_pixels:
        raise InvalidRequestError(f"the input has {pixels} pixels, and max_input_pixels is {max_pixels}")
    decoded = {name: _decode(name, picture) for name, picture in opened.items()}
    pictures = [without_alpha(decoded[name]) for name in named]
    stencil = None if mask is None else _stencil(decoded["mask"])
    if stencil and stencil.size != pictures[0].size:
        raise InvalidRequestError("the mask is {}x{}, and the image {}x{}".format(*stencil.size, *pictures[0].size))
    return pictures, stencil


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except UnidentifiedImageError:
        raise InvalidRequestError(f"the {name} is not a picture in any of: {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(f"the {name} has too many pixels: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError) as error:
        raise InvalidRequestError(f"the {name} is truncated or damaged: {error}") from None


def _open(name: str, source: Any) -> Image.Image:
    if isinstance(source, str | os.PathLike):
        try:
            source = Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot read the {name}: {error!s:.200}") from None
    if isinstance(source, Image.Image) and source.width and source.height:
        return source
    if not isinstance(source, bytes):
        raise InvalidRequestError(f"the {name} must be a PIL picture with pixels, a file's bytes or a path")
    with _reading(name):
        Image.open(io.BytesIO(source), formats=_FORMATS).verify()
        return Image.open(io.BytesIO(source), formats=_FORMATS)


def _decode(name: str, picture: Image.Image) -> Image.Image:
    with _reading(name):
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith(("I", "F")):
            return _from_deep_grey(picture)
        if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
        return (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")


def _from_deep_grey(picture: Image.Image) -> Image.Image:
    """Pillow would clip these at 255 instead of scaling them."""
    values = np.asarray(picture)
    white = 65535 if picture.mode != "F" else 1 if np.nanmax(values) <= 1 else 255
    grey = Image.fromarray((np.nan_to_num(values / white).clip(0, 1) * 255).round().astype(np.uint8)).convert("RGBA")
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _stencil(mask: Image.Image) -> Image.Image:
    """White where to repaint. A mask with any transparency marks that by its transparent part, as OpenAI's do."""
    alpha = mask.getchannel("A")
    return mask.convert("L") if alpha.getextrema() == (255, 255) else ImageOps.invert(alpha)
