"""Finds out from a picture's header which way is up."""

from PIL import ExifTags, Image

from omni_diffusers.payload import Size

_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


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
    if exif.get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
        return picture.height, picture.width
    return picture.size
