"""A request's pictures: opened and checked from their headers first, and decoded once nothing else can refuse it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from omni_core import InvalidRequestError
from omni_diffusers.pictures.decoding import Size, open_header, orientation_may_follow_pixels, reading, upright_size
from omni_diffusers.pictures.lazy import SMALL_PIXELS, LazyPicture, decoding_turn
from omni_diffusers.settings import DEFAULT_MAX_INPUT_PIXELS

_MAX_PICTURES = 1024  # in one field; a video's control pictures are one for each frame
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB
_LARGE_CALL_BYTES = 2**20  # from this size on, the engine prepares a call where it holds up no small one
_LANCZOS = Image.Resampling.LANCZOS  # what diffusers scales with


@dataclass(frozen=True)
class Pictures:
    """The picture fields of a request."""

    image: list[Image.Image]
    control_image: list[Image.Image]
    mask: Image.Image | None = None

    def all(self) -> list[Image.Image]:
        pictures = [*self.image, *self.control_image]
        if self.mask is not None:
            pictures.append(self.mask)
        return pictures

    def map(self, change: Callable[[Any], Image.Image]) -> "Pictures":
        mask = None if self.mask is None else change(self.mask)
        return Pictures(list(map(change, self.image)), list(map(change, self.control_image)), mask)

    def as_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}


def open_pictures(request: Any, max_pixels: int) -> Pictures:
    """The request's pictures, checked as far as their headers allow, and not decoded yet."""
    images = _named("image", request.image)
    controls = _named("control_image", request.control_image)
    sources = images | controls
    if getattr(request, "mask", None) is not None:
        sources["mask"] = request.mask
    sources = {name: _read(name, source) for name, source in sources.items()}
    headers = {name: _check_header(name, source) for name, source in sources.items()}

    areas = {name: header.width * header.height for name, header in headers.items()}
    mask_pixels = areas.pop("mask", 0)
    pixels = max(sum(areas.values()), mask_pixels)
    if pixels > max_pixels:
        raise InvalidRequestError(f"the input has {pixels} pixels, and max_input_pixels is {max_pixels}")

    opened = {name: _lazy(name, sources[name], headers[name]) for name in sources}
    pictures = Pictures([opened[name] for name in images], [opened[name] for name in controls], opened.get("mask"))
    if pictures.mask is not None:
        mask_size, image_size = pictures.mask.size, pictures.all()[0].size
        if mask_size != image_size:
            raise InvalidRequestError("the mask is {}x{}, and the image {}x{}".format(*mask_size, *image_size))
    return pictures


def check_scaling(pictures: Pictures, size: Size, max_pixels: int) -> None:
    """Refuse a size that would take gigabytes to scale a picture to."""
    limit = max(max_pixels, DEFAULT_MAX_INPUT_PIXELS)
    width, height = size
    for picture in pictures.all():
        # Scaling changes one side at a time, so the picture in between counts too.
        pixels = max(width * height, width * picture.height, picture.width * height)
        if pixels > limit:
            raise InvalidRequestError(
                f"scaling a {picture.width}x{picture.height} picture to {width}x{height} takes {pixels} pixels, "
                f"and the limit is {limit}; ask for a smaller size, or raise max_input_pixels"
            )


def decode_pictures(pictures: Pictures, size: Size | None) -> Pictures:
    """Decode each picture, so that a damaged one is refused now. Of a large file, keep only a copy scaled to `size`."""

    def decoded(picture: LazyPicture) -> Image.Image:
        if not isinstance(picture.source, bytes) or picture.width * picture.height <= SMALL_PIXELS:
            return picture.decode()
        if size:
            picture.resize(size, _LANCZOS)
        else:
            picture.decode((1, 1), Image.Resampling.NEAREST)
        return picture

    return pictures.map(decoded)


def scale_pictures(pictures: Pictures, size: Size) -> Pictures:
    return pictures.map(lambda picture: picture.resize(size, _LANCZOS))


def for_the_result(pictures: Pictures) -> Pictures:
    """The pictures without the scaled copies that only the pipeline needs."""

    def bare(picture: Image.Image) -> Image.Image:
        return picture.without_scaled_copies() if isinstance(picture, LazyPicture) else picture

    return pictures.map(bare)


def estimate_memory(request: Any) -> int:
    """The bytes that a prepared request will hold for its pictures, beyond those of its own fields."""
    scaled_pixels = SMALL_PIXELS
    if request.width and request.height:
        scaled_pixels = request.width * request.height
    elif request.size and request.size != "auto":
        width, height = request.size.split("x")
        scaled_pixels = int(width) * int(height)
    scaled_pixels = min(scaled_pixels, DEFAULT_MAX_INPUT_PIXELS)  # a larger size is refused

    total = 0
    sources = [*(request.image or ()), *(request.control_image or ()), getattr(request, "mask", None)]
    for source in sources[:_MAX_PICTURES]:
        with suppress(InvalidRequestError), reading("picture"):  # preparing will say what is wrong with it
            total += _estimate_one(source, scaled_pixels)
    return total


def _estimate_one(source: object, scaled_pixels: int) -> int:
    if isinstance(source, Image.Image):
        return source.width * source.height * _BYTES_PER_PIXEL
    if isinstance(source, bytes):
        header, file_bytes = open_header(source), 0
    elif isinstance(source, str | os.PathLike) and Path(source).is_file():  # a pipe can be read only once
        header, file_bytes = open_header(os.fspath(source)), Path(source).stat().st_size
    else:
        return 0
    with header:
        pixels = header.width * header.height
    if pixels <= SMALL_PIXELS:
        return pixels * _BYTES_PER_PIXEL
    return file_bytes + max(scaled_pixels * _BYTES_PER_PIXEL, _LARGE_CALL_BYTES)


def _named(field: str, sources: list[Any] | None) -> dict[str, Any]:
    """The sources by the names that messages call them."""
    if not sources:
        return {}
    if len(sources) > _MAX_PICTURES:
        raise InvalidRequestError(f"{field} has {len(sources)} pictures, and the limit is {_MAX_PICTURES}")
    if len(sources) == 1:
        return {field: sources[0]}
    return {f"{field} {number}": source for number, source in enumerate(sources, 1)}


def _read(name: str, source: object) -> bytes | Image.Image:
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot read the {name}: {error!s:.200}") from None
    if isinstance(source, bytes) or (isinstance(source, Image.Image) and source.width and source.height):
        return source
    raise InvalidRequestError(f"the {name} must be a PIL picture with pixels, a file's bytes or a path")


def _check_header(name: str, source: bytes | Image.Image) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    with reading(name):
        open_header(source).verify()
        return open_header(source)  # verifying uses a picture up


def _lazy(name: str, source: bytes | Image.Image, header: Image.Image) -> LazyPicture:
    with reading(name):
        if isinstance(source, Image.Image):
            source.load()
            size = upright_size(source)
        elif orientation_may_follow_pixels(header, source):
            with decoding_turn(header.size):
                header.load()
                size = upright_size(header)
                header.close()
        else:
            size = upright_size(header)
    return LazyPicture(name, source, "L" if name == "mask" else "RGB", size)
