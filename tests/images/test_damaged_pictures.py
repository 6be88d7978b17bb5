"""A damaged or costly picture gives a result or a quick refusal, as a pipeline's input and in a chat."""

import struct
import zlib

import pytest
from PIL import Image

from omni_core import ImageRequest, InvalidRequestError
from omni_core.sdk import resolve_settings
from omni_diffusers.pictures.inputs import decode_pictures, estimate_memory, open_pictures
from omni_transformers.tiny import save_vision_model
from omni_transformers.vision.reader import load_picture_reader
from support.mutations import capped, mutations, results_of
from support.pictures import noise_picture, saved

MAX_PIXELS = 2**21
COUNT = 100
PICTURE = noise_picture(0).resize((24, 16))
TURNED = Image.Exif()
TURNED[0x0112] = 6
FILES = {
    "PNG": saved(PICTURE.convert("RGBA"), exif=TURNED),
    "animated PNG": saved(PICTURE.convert("P"), save_all=True, append_images=[PICTURE.rotate(9)]),
    "JPEG": saved(PICTURE, "JPEG", exif=TURNED, progressive=True),
    "WebP": saved(PICTURE, "WEBP", exif=TURNED),
    "GIF": saved(PICTURE, "GIF", transparency=0),
    "BMP": saved(PICTURE.convert("P"), "BMP"),
    "TIFF": saved(PICTURE.convert("F"), "TIFF"),
    "compressed TIFF": saved(PICTURE.convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "AVIF": saved(PICTURE, "AVIF", exif=TURNED),
    "animated AVIF": saved(PICTURE, "AVIF", save_all=True, append_images=[PICTURE.rotate(9)]),
}


def read_for_a_pipeline(file):
    request = ImageRequest(image=file, mask=file)
    estimate_memory(request)
    opened = open_pictures(request, MAX_PIXELS)
    assert decode_pictures(opened, (16, 16)).image[0].copy().size == opened.image[0].size


@pytest.fixture(scope="module", params=["pipeline", "chat"])
def read(request, tmp_path_factory):
    if request.param == "pipeline":
        return read_for_a_pipeline
    folder = save_vision_model("llava", tmp_path_factory.mktemp("llava"))
    reader, _ = load_picture_reader(str(folder), resolve_settings({"max_input_pixels": MAX_PIXELS}))
    return lambda file: reader.read("<image>", [file])


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about damaged metadata
@pytest.mark.parametrize("form", FILES)
def test_mutations(form, read):
    read(FILES[form])
    assert len(results_of(read, mutations(FILES[form], COUNT))) < COUNT


def with_a_float_for_an_offset():
    return FILES["TIFF"].replace(struct.pack("<HH", 273, 4), struct.pack("<HH", 273, 11))


def with_many_scans():
    whole = saved(Image.new("L", (1000, 1000)), "JPEG", progressive=True)
    return whole[:-2] + whole[whole.rindex(b"\xff\xda") : -2] * 5000 + whole[-2:]


def with_many_chunks():
    whole = saved(PICTURE)
    return whole[:33] + (bytes(4) + b"teSt" + struct.pack(">I", zlib.crc32(b"teSt"))) * 130_000 + whole[33:]


def with_a_huge_tile():
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 2**13, 323: 2**13, 324: 8, 325: 8}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def with_empty_runs():
    header = struct.pack("<IHHIIiiHHI20x", 0, 0, 0, 1078, 40, 7000, 7000, 1, 8, 1)
    return b"BM" + header + bytes(1024) + b"\1\0\0\0" * 7000


def with_a_huge_frame():
    whole = saved(Image.new("L", (2100, 2100)), "AVIF", speed=10)
    return whole.replace(struct.pack(">II", 2100, 2100), struct.pack(">II", 16, 16))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (with_many_scans, "scans"),
        (with_many_chunks, "pieces"),
        (with_a_huge_tile, "tiles"),
        (with_a_huge_frame, "frames"),
        (with_empty_runs, "BMP"),
        (with_a_float_for_an_offset, "damaged"),
    ],
)
def test_a_file_whose_header_misleads(make, cause, read):
    file = make()
    with capped(), pytest.raises(InvalidRequestError, match=cause):
        read(file)
