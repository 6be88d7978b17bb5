import numpy as np
import pytest
from PIL import Image, ImageFile

from omni_core import ImageRequest, InvalidRequestError
from omni_diffusers.pictures.inputs import decode_pictures, open_pictures
from omni_io import without_alpha
from support.pictures import ask, noise_picture, saved


def read(source, mask=None):
    pictures = decode_pictures(open_pictures(ImageRequest(image=source, mask=mask), 10_000), None)
    assert pictures.image[0].mode == "RGB"
    return pictures.image[0] if mask is None else pictures.mask


def palette(index):
    picture = Image.new("P", (4, 4), index)
    picture.putpalette([255, 0, 0, 0, 0, 255])
    return picture


def turned(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(picture, "JPEG", exif=exif)


def plain(mode, colour):
    return Image.new(mode, (4, 4), colour)


WHITE = (255, 255, 255)
FORMS = {
    "RGBA": (saved(plain("RGBA", (0, 0, 255, 0))), WHITE),
    "half transparent": (saved(plain("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "grey with alpha": (saved(plain("LA", (0, 0))), WHITE),
    "palette": (saved(palette(1)), (0, 0, 255)),
    "transparent palette entry": (saved(palette(1), transparency=1), WHITE),
    "transparent GIF": (saved(palette(0), "GIF", transparency=0), WHITE),
    "transparent colour": (saved(plain("RGB", (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
    "transparent grey": (saved(plain("L", 9), transparency=9), WHITE),
    "transparent 16-bit grey": (saved(plain("I;16", 900), transparency=900), WHITE),
    "premultiplied": (plain("RGBa", (0, 0, 0, 0)), WHITE),
    "one bit": (saved(plain("1", 1)), WHITE),
    "grey": (saved(plain("L", 70), "JPEG"), (70, 70, 70)),
    "16-bit grey": (saved(plain("I;16", 32768)), (128, 128, 128)),
    "16-bit TIFF": (saved(plain("I;16B", 32768), "TIFF"), (128, 128, 128)),
    "float TIFF": (saved(plain("F", 0.25), "TIFF"), (64, 64, 64)),
    "CMYK": (saved(plain("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    "WebP": (saved(plain("RGBA", (9, 9, 9, 0)), "WEBP", lossless=True), WHITE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_it_looks(form, tmp_path):
    source, colour = FORMS[form]
    if isinstance(source, bytes):
        (tmp_path / "wrong.bmp").write_bytes(source)
        source = tmp_path / "wrong.bmp"
    assert read(source).getpixel((0, 0)) == pytest.approx(colour, abs=1)


def test_rotation_comes_before_the_size_and_the_mask(tiny, load):
    sideways = Image.new("RGB", (24, 16))
    sideways.paste("white", (0, 0, 8, 16))
    assert read(turned(sideways)).getpixel((8, 2))[0] > 240
    omni = load(tiny["sd"])
    [result] = omni.generate(ask("sd", 0, image=turned(sideways), mask=Image.new("L", (16, 24), 255), size="auto"))
    assert result.images[0].size == (16, 24)
    with pytest.raises(InvalidRequestError, match="the mask is 24x16, and the image 16x24"):
        omni.generate(ask("sd", 0, image=turned(sideways), mask=sideways))


def test_a_mask_marks_by_white_or_else_by_transparency():
    holed = plain("RGBA", (255, 255, 255, 255))
    holed.putpixel((0, 0), (0, 0, 0, 0))
    assert np.flatnonzero(read(plain("RGB", 0), saved(holed))).tolist() == [0]
    assert np.asarray(read(plain("RGB", 0), saved(plain("RGBA", (255, 255, 255, 255))))).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (saved(noise_picture(0))[:-40], "truncated or damaged"),
        (saved(noise_picture(0), "WEBP")[:-40], "truncated or damaged"),
        (b"<html>", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (b"", "not a picture"),
        (saved(Image.new("1", (101, 100))), "10100 pixels, and max_input_pixels is 10000"),
        (b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2", "too many pixels"),
        ("missing.png", "cannot read the image"),
        (7, "must be a PIL picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_any_decoding(source, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequestError, match=cause):
        read(source)


def test_a_truncated_jpeg():
    with pytest.raises(InvalidRequestError, match="truncated or damaged"):
        read(saved(noise_picture(0), "JPEG")[:-40])


def test_an_output_with_alpha_goes_onto_white():
    assert without_alpha(plain("RGBA", 0)).getpixel((0, 0)) == WHITE
