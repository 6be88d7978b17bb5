"""Opens a request's pictures and checks their headers. They are decoded only once nothing else can refuse it."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from omni_core import InvalidRequestError, Settings
from omni_diffusers.payload import Size, VisualRequest, mask_of
from omni_diffusers.pictures.lazy import SMALL_PIXELS, LazyPicture, PictureSource, decoding_lock
from omni_diffusers.pictures.orientation import orientation_may_follow_pixels, upright_size
from omni_io import open_picture_header, refusing_bad_picture

_DEFAULT_MAX_PIXELS = Settings.model_fields["max_input_pixels"].default
_MAX_PICTURES = 1024  # in one field; a video has a control picture for each frame
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB
_LARGE_CALL_BYTES = 2**20  # the engine prepares a call of this size or more on a thread where it delays no small one
_LANCZOS = Image.Resampling.LANCZOS  # what diffusers scales with


@dataclass(frozen=True)
class Pictures:
    """The picture fields of a request."""

    image: list[Image.Image]
    control_image: list[Image.Image]
    mask: Image.Image | None = None

    def all(self) -> list[Image.Image]:
        pictures = self.image + self.control_image
        if self.mask is not None:
            pictures.append(self.mask)
        return pictures

    def first_size(self) -> Size | None:
        """The size of the first image, or else of the first control picture, or None if there is no picture."""
        pictures = self.all()
        if not pictures:
            return None
        return pictures[0].size

    def map(self, change: Callable[[Image.Image], Image.Image]) -> "Pictures":
        """The same fields, with each picture changed."""
        mask = None
        if self.mask is not None:
            mask = change(self.mask)
        images = [change(picture) for picture in self.image]
        controls = [change(picture) for picture in self.control_image]
        return Pictures(images, controls, mask)

    def scaled_to(self, size: Size) -> "Pictures":
        return self.map(lambda picture: picture.resize(size, _LANCZOS))

    def as_request_fields(self) -> dict[str, object]:
        """The fields that have pictures, for the result's request. It has no use for the scaled copies."""
        pictures = self.map(_without_scaled_copies)
        return {name: value for name, value in vars(pictures).items() if value}


def _without_scaled_copies(picture: Image.Image) -> Image.Image:
    if isinstance(picture, LazyPicture):
        return picture.without_scaled_copies()
    return picture


def open_pictures(request: VisualRequest, max_pixels: int) -> Pictures:
    """The request's pictures, checked as far as their headers allow, and not decoded yet."""
    images = _by_name("image", request.image)
    controls = _by_name("control_image", request.control_image)
    given = images | controls
    if mask_of(request) is not None:
        given["mask"] = mask_of(request)
    sources = {name: _read(name, value) for name, value in given.items()}
    headers = {name: _checked_header(name, source) for name, source in sources.items()}

    # A mask has the size of its image, so it does not count a second time.
    areas = {name: header.width * header.height for name, header in headers.items()}
    mask_pixels = areas.pop("mask", 0)
    pixels = max(sum(areas.values()), mask_pixels)
    if pixels > max_pixels:
        raise InvalidRequestError(f"the input has {pixels} pixels, and max_input_pixels is {max_pixels}")

    opened = {name: _lazy_picture(name, sources[name], headers[name]) for name in sources}
    pictures = Pictures([opened[name] for name in images], [opened[name] for name in controls], opened.get("mask"))
    mask = pictures.mask
    if mask is not None and mask.size != pictures.first_size():
        image = pictures.all()[0]
        raise InvalidRequestError(
            f"the mask is {mask.width}x{mask.height}, and the image {image.width}x{image.height}; give them one size"
        )
    return pictures


def check_scaling(pictures: Pictures, size: Size, max_pixels: int) -> None:
    """Refuse a size that would take gigabytes to scale a picture to."""
    limit = max(max_pixels, _DEFAULT_MAX_PIXELS)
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
    """Decode the pictures from `open_pictures`, so that a damaged one is refused now.

    A large file stays lazy, and keeps only a copy that is scaled to `size`.
    """

    def decoded(picture: Image.Image) -> Image.Image:
        assert isinstance(picture, LazyPicture)
        is_large_file = isinstance(picture.source, bytes) and picture.width * picture.height > SMALL_PIXELS
        if not is_large_file:
            return picture.decode()
        if size:
            picture.resize(size, _LANCZOS)
        else:
            picture.decode((1, 1), Image.Resampling.NEAREST)  # only to see that it can be decoded
        return picture

    return pictures.map(decoded)


def estimate_memory(request: VisualRequest) -> int:
    """The bytes that a prepared request will hold for its pictures, beyond those of its own fields."""
    scaled_pixels = SMALL_PIXELS
    if request.width and request.height:
        scaled_pixels = request.width * request.height
    elif request.size and request.size != "auto":
        width, height = request.size.split("x")
        scaled_pixels = int(width) * int(height)
    scaled_pixels = min(scaled_pixels, _DEFAULT_MAX_PIXELS)  # a larger size is refused

    given = list(request.image or ())
    given += request.control_image or ()
    given.append(mask_of(request))
    total = 0
    for value in given[:_MAX_PICTURES]:
        with suppress(InvalidRequestError), refusing_bad_picture("picture"):  # `open_pictures` will say what is wrong
            total += _memory_of_picture(value, scaled_pixels)
    return total


def _memory_of_picture(value: object, scaled_pixels: int) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * _BYTES_PER_PIXEL
    if isinstance(value, bytes):
        header = open_picture_header(value)
        file_bytes = 0  # they are counted already, as the value of a field
    elif isinstance(value, str | os.PathLike) and Path(value).is_file():  # a pipe can be read only once
        header = open_picture_header(os.fspath(value))
        file_bytes = Path(value).stat().st_size
    else:
        return 0
    with header:
        pixels = header.width * header.height
    if pixels <= SMALL_PIXELS:
        return pixels * _BYTES_PER_PIXEL
    return file_bytes + max(scaled_pixels * _BYTES_PER_PIXEL, _LARGE_CALL_BYTES)


def _by_name(field: str, values: Sequence[object] | None) -> dict[str, object]:
    """The pictures of one field, by the names that error messages call them, such as "image 2"."""
    if not values:
        return {}
    if len(values) > _MAX_PICTURES:
        raise InvalidRequestError(f"{field} has {len(values)} pictures, and the limit is {_MAX_PICTURES}")
    if len(values) == 1:
        return {field: values[0]}
    return {f"{field} {number}": value for number, value in enumerate(values, 1)}


def _read(name: str, value: object) -> PictureSource:
    """The bytes of a path's file, or the value itself if it is bytes or a picture."""
    if isinstance(value, str | os.PathLike):
        try:
            return Path(value).read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot read the {name}: {error!s:.200}") from None
    if isinstance(value, bytes):
        return value
    if isinstance(value, Image.Image) and value.width and value.height:
        return value
    raise InvalidRequestError(f"the {name} must be a PIL picture with pixels, a file's bytes or a path")


def _checked_header(name: str, source: PictureSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    with refusing_bad_picture(name):
        open_picture_header(source).verify()
        return open_picture_header(source)  # Pillow cannot go on with a picture that it has verified


def _lazy_picture(name: str, source: PictureSource, header: Image.Image) -> LazyPicture:
    with refusing_bad_picture(name):
        size = _upright_size_of(source, header)
    mode = "L" if name == "mask" else "RGB"
    return LazyPicture(name, source, mode, size)


def _upright_size_of(source: PictureSource, header: Image.Image) -> Size:
    """A picture's upright size. A file is decoded for it only if its header cannot tell."""
    if isinstance(source, Image.Image):
        source.load()
        return upright_size(source)
    if not orientation_may_follow_pixels(header, source):
        return upright_size(header)
    with decoding_lock(header.size):
        header.load()
        size = upright_size(header)
        header.close()
    return size
