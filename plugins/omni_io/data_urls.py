"""Gets the bytes of a picture or a recording that a request gives as a data URL or as a path."""

import base64
from os import PathLike
from pathlib import Path

from omni_core import InvalidRequestError


def read_data_url(field: str, url: str) -> bytes:
    head, _, data = url.partition(",")
    try:
        if head.endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        pass
    raise InvalidRequestError(f"{field}: its data URL is not base64")


def read_file(field: str, path: str | PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{field}: cannot read {str(path)!r:.200}: {error.strerror}") from None


def media_suffixes() -> set[str]:
    """The endings by which a command tells a picture or a recording from a file of text inputs."""
    names = "png jpg jpeg webp avif gif bmp tif tiff wav mp3 flac ogg oga opus m4a aac aiff mp4 webm"
    return {f".{name}" for name in names.split()}
