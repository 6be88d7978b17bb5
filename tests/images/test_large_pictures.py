"""Large uploads cost little to refuse and to queue, and give the same picture as stock."""

import pickle
import struct
import threading
import zlib
from contextlib import closing

import numpy as np
import pytest
from diffusers.pipelines.flux import pipeline_flux_kontext
from PIL import Image, ImageFile, ImageOps

from omni_core import ImageRequest, InvalidRequestError, Omni, VideoRequest
from omni_diffusers.pictures import lazy
from omni_diffusers.pictures.inputs import decode_pictures, estimate_memory, open_pictures
from omni_io import without_alpha
from support.helpers import drain
from support.pictures import grey_levels, noise_picture, saved, stock_call, stock_class

LANCZOS = Image.Resampling.LANCZOS
LARGE = (1200, 900)  # over the size that is kept decoded
PHOTO = noise_picture(0, (40, 30)).resize(LARGE, Image.Resampling.NEAREST)
UPLOAD = saved(PHOTO)
FIELDS = {"prompt": "a cat", "num_inference_steps": 2, "width": 16, "height": 16}


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def with_exif_at_its_end(png, exif):
    body = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return png[:-12] + chunk + png[-12:]


def translucent():
    picture = PHOTO.convert("RGBA")
    picture.putalpha(Image.linear_gradient("L").resize(LARGE))
    return picture


FILES = {
    **{f"JPEG turned {n}": lambda n=n: saved(PHOTO, "JPEG", exif=orientation(n)) for n in range(1, 9)},
    "TIFF turned": lambda: saved(PHOTO, "TIFF", exif=orientation(6)),
    "PNG turned at its end": lambda: with_exif_at_its_end(UPLOAD, orientation(8)),
    "translucent": lambda: saved(translucent(), exif=orientation(6)),
    "transparent colour": lambda: saved(PHOTO, transparency=PHOTO.getpixel((0, 0))),
    "palette": lambda: saved(PHOTO.convert("P"), transparency=PHOTO.convert("P").getpixel((0, 0))),
}


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))


@pytest.mark.parametrize("form", FILES)
def test_frugal_decoding_gives_the_pixels_of_the_plain_way(form, tmp_path):
    path = tmp_path / "upload"
    path.write_bytes(FILES[form]())
    with path.open("rb") as file:
        expected = without_alpha(ImageOps.exif_transpose(Image.open(file)).convert("RGBA"))
    [picture] = decode_pictures(open_pictures(ImageRequest(image=path), 10**7), (48, 32)).image
    picture = pickle.loads(pickle.dumps(picture))
    assert picture.size == expected.size
    assert grey_levels(picture.resize((48, 32), LANCZOS), expected.resize((48, 32), LANCZOS)) == 0
    assert grey_levels(picture.resize((8, 700)), expected.resize((8, 700))) == 0
    assert np.array_equal(picture, expected)


def test_a_large_edit_is_stocks_and_its_result_has_the_whole_picture(shared, tiny):
    mask = Image.linear_gradient("L").resize(LARGE)
    [result] = shared["sd"].generate({**FIELDS, "image": UPLOAD, "mask": saved(mask), "seed": 0})
    pipeline = stock_class(tiny["sd"], "StableDiffusionInpaintPipeline")
    assert grey_levels(result.images[0], stock_call(pipeline, **FIELDS, image=PHOTO, mask_image=mask)) <= 1
    assert result.request.image == [PHOTO]
    assert result.request.mask == mask


def test_a_pipeline_that_needs_all_the_pixels_gets_them(shared, tiny):
    mask = Image.new("L", LARGE)
    mask.paste(255, (100, 100, 160, 160))
    fields = {**FIELDS, "image": UPLOAD, "mask": saved(mask), "extra_params": {"padding_mask_crop": 4}}
    [result] = shared["sd"].generate({**fields, "seed": 0, "n": 2})
    pipeline = stock_class(tiny["sd"], "StableDiffusionInpaintPipeline")
    expected = stock_call(pipeline, 1, **FIELDS, image=PHOTO, mask_image=mask, padding_mask_crop=4)
    assert grey_levels(result.images[1], expected) <= 1


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_what_waits_and_goes_to_the_worker_is_the_file_and_a_small_copy(name, tiny, shared, monkeypatch):
    request = ImageRequest(**FIELDS, image=UPLOAD, seed=0)
    with closing(shared[name].engine.new_call(request, {})) as call:
        call.prepare()
        assert len(pickle.dumps(call.requests[0].prepared)) < len(UPLOAD) + 10_000

    decodings, decode = [], lazy.decode_picture
    monkeypatch.setattr(lazy, "decode_picture", lambda *arguments: decodings.append(1) or decode(*arguments))
    shared[name].generate(request)
    assert len(decodings) == 1


def test_others_go_on_while_the_worker_decodes_a_picture(tiny, monkeypatch):
    """Kontext scales its input to a size of its own, which the scaled copy does not have."""
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(24, 16)])
    may_decode, decode = threading.Event(), lazy.decode_picture
    with Omni(tiny["kontext"], platform="cpu") as omni:
        [large, cancelled] = omni.engine.add([{**FIELDS, "image": UPLOAD, "seed": 0}] * 2)
        [small] = omni.engine.add({**FIELDS, "image": noise_picture(0)})
        monkeypatch.setattr(lazy, "decode_picture", lambda *arguments: may_decode.wait(60) and decode(*arguments))
        first = []
        while not first:
            first = omni.engine.step()
        omni.abort(cancelled)
        may_decode.set()
        results = drain(omni.engine)
    assert [(result.request_id, result.finish_reason) for result in first] == [(small, "stop")]
    assert results[cancelled].finish_reason == "abort"
    expected = stock_call(stock_class(tiny["kontext"], "FluxKontextPipeline"), **FIELDS, image=PHOTO, max_area=256)
    assert grey_levels(results[large].images[0], expected) <= 1


@pytest.mark.usefixtures("no_decoding")
def test_the_memory_needed_comes_from_the_headers(tmp_path):
    (tmp_path / "photo.png").write_bytes(UPLOAD)
    assert estimate_memory(ImageRequest()) == 0
    assert estimate_memory(ImageRequest(image=b"<html>", mask="missing.png")) == 0
    assert estimate_memory(ImageRequest(control_image=saved(Image.new("RGB", (100, 50))))) == 100 * 50 * 4
    assert estimate_memory(ImageRequest(image=UPLOAD, size="1024x512")) == 1024 * 512 * 4
    assert estimate_memory(ImageRequest(image=tmp_path / "photo.png", size="64x32")) == len(UPLOAD) + 2**20


@pytest.mark.usefixtures("no_decoding")
@pytest.mark.parametrize("name", ["sd", "flux"])
@pytest.mark.parametrize("sides", [{"width": 16384}, {"width": 16384, "height": 16}])
def test_a_sliver_is_not_scaled_to_gigabytes(name, sides, shared):
    with pytest.raises(InvalidRequestError, match="scaling a 8x200000 picture to 16384x"):
        shared[name].engine.validate({"prompt": "a cat", "image": saved(Image.new("1", (8, 200_000))), **sides})


@pytest.mark.usefixtures("no_decoding")
def test_the_limits_see_the_settled_size_before_anything_is_decoded(shared, monkeypatch):
    def refuse_tall(request):
        if (request.height or 0) > 500:
            raise InvalidRequestError(f"{request.width}x{request.height} is too tall")

    monkeypatch.setattr(shared["sd"].engine, "policy", refuse_tall)
    with pytest.raises(InvalidRequestError, match="64x900 is too tall"):
        shared["sd"].engine.validate({"prompt": "a cat", "image": UPLOAD, "width": 64})
    with pytest.raises(InvalidRequestError, match="1200x900 is too tall"):
        shared["sd"].engine.validate(
            {**FIELDS, "image": UPLOAD, "mask": UPLOAD, "extra_params": {"padding_mask_crop": 4}}
        )


def test_a_large_truncated_jpeg_is_refused_before_queueing(shared):
    with pytest.raises(InvalidRequestError, match="truncated or damaged"):
        shared["flux"].engine.validate({**FIELDS, "image": saved(PHOTO, "JPEG")[:-400]})


@pytest.mark.parametrize(
    ("name", "upload", "size"),
    [
        ("flux", (1200, 900), (296, 220)),  # it makes 256x256 by default
        ("flux", (300, 200), (300, 200)),
        ("sd", (900, 1600), (12, 20)),  # 16x16
        ("sd", (24, 40), (24, 40)),
    ],
)
def test_auto_shrinks_a_large_upload_to_the_default_area(name, upload, size, shared):
    [request] = shared[name].engine.validate({"prompt": "a cat", "image": Image.new("RGB", upload), "size": "auto"})
    assert (request.width, request.height) == size


@pytest.mark.parametrize(
    ("upload", "size"), [((720, 1280), (464, 832)), ((1280, 720), (832, 480)), ((64, 64), (624, 624))]
)
def test_a_video_takes_the_shape_of_its_first_frame(upload, size, shared):
    [request] = shared["wan_i2v"].engine.validate(VideoRequest(prompt="a cat", image=Image.new("RGB", upload)))
    assert (request.width, request.height) == size
