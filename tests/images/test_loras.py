"""Several LoRA adapters in one request: in Python, as flags and over HTTP."""

import asyncio
import json

import openai
import pytest
import typer
from PIL import Image

from omni_core import AsyncOmni, ImageRequest, InvalidRequestError, Lora
from omni_diffusers.cli import generate
from support.pictures import ask, grey_levels, noise_picture, on_both_platforms, stock, stock_picture
from support.pipelines import save_lora
from support.serving import decoded, in_process, png

BOTH = [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": -0.75}]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """`oil` leaves the text encoder alone, so some layers have only one of the two."""
    folder = tmp_path_factory.mktemp("adapters")
    pipeline = stock(tiny["sd"])
    return {
        "ink": save_lora(pipeline, folder / "ink.safetensors", 0),
        "oil": save_lora(pipeline, folder / "oil.safetensors", 1, components=["unet"]),
    }


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    """A function that gives stock's picture with these scales."""
    pipeline = stock(tiny["sd"])
    for name, path in adapters.items():
        pipeline.load_lora_weights(path, adapter_name=name)

    def picture(**scales):
        scales = dict.fromkeys(adapters, 0) | scales
        pipeline.set_adapters(list(scales), list(scales.values()))
        return stock_picture(pipeline, ask("sd", 1, 2))

    return picture


@on_both_platforms
def test_each_request_has_its_own_adapters(tiny, adapters, expected, load):
    cases = [
        (BOTH, {"ink": 0.5, "oil": -0.75}),
        (["oil", Lora(name="ink", scale=0.5)], {"ink": 0.5, "oil": 1}),
        ("oil", {"oil": 1}),
        ([], {}),
    ]
    omni = load(tiny["sd"], lora_modules=adapters)
    results = omni.generate([ask("sd", 1, 2, lora=lora) for lora, _ in cases])
    for result, (_, scales) in zip(results, cases, strict=True):
        assert grey_levels(result.images[0], expected(**scales)) <= 1
    assert all(grey_levels(results[0].images[0], other.images[0]) > 1 for other in results[1:])

    [again] = omni.generate(json.loads(results[0].images[0].info["omni"])["request"])
    assert again.request.lora == [Lora(**lora) for lora in BOTH]
    with pytest.raises(InvalidRequestError, match="no LoRA named 'wax'"):
        omni.generate(ask("sd", 1, lora=["ink", "wax"]))


@pytest.mark.parametrize("given", ["ink", ["ink"], '{"name": "ink"}', '["ink"]', ('[{"name": "ink"}]',)])
def test_one_adapter_is_never_a_list(given):
    request = ImageRequest(lora=given)
    assert request.lora == Lora(name="ink")
    assert request.model_dump(mode="json")["lora"] == {"name": "ink", "scale": 1}


def test_a_name_may_start_with_a_bracket():
    assert ImageRequest(lora="[v2] ink").lora == Lora(name="[v2] ink")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["ink", {"name": "ink", "scale": 2}], "'ink' is given twice"),
        ([str(number) for number in range(17)], "17 adapters; give at most 16"),
        (["ink", {"name": "oil", "scale": 101}], r"lora\.scale"),
        ({"name": "oil", "scale": 101}, r"lora\.scale"),
        ([["ink"]], "lora"),
        ([None], "lora"),
        ('["ink"', "lora"),
    ],
)
def test_a_bad_list_is_refused(given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ImageRequest(lora=given)


def test_repeated_flags(tiny, adapters, expected, tmp_path):
    flags = ["--lora-modules", json.dumps(adapters), "--lora", "ink", "--lora", json.dumps(BOTH[1])]
    request = ["--prompt", "a cat", "--seed", "1", "--steps", "2", "--platform", "cpu"]
    app = typer.Typer()
    app.command()(generate)
    app([str(tiny["sd"]), *request, *flags, "-o", str(tmp_path / "cat.png")], standalone_mode=False)
    assert grey_levels(Image.open(tmp_path / "cat.png"), expected(ink=1, oil=-0.75)) <= 1


def test_json_and_forms(tiny, adapters, expected):
    fields = {"seed": 1, "num_inference_steps": 2}
    picture = noise_picture(0)

    async def run():
        async with (
            AsyncOmni(tiny["sd"], platform="cpu", lora_modules=adapters) as omni,
            in_process({"sd": omni}) as http,
        ):
            client = openai.AsyncOpenAI(api_key="none", base_url="http://in-process/v1", http_client=http)
            reply = await client.images.generate(prompt="a cat", extra_body={**fields, "lora": BOTH})
            assert grey_levels(decoded(reply.data[0].b64_json), expected(ink=0.5, oil=-0.75)) <= 1

            [edited] = await omni.generate(ask("sd", 1, 2, image=picture, lora=BOTH))
            for form in (BOTH, json.dumps(BOTH), [json.dumps(lora) for lora in BOTH]):
                extra = {**fields, "lora": form}
                reply = await client.images.edit(image=png(picture), prompt="a cat", extra_body=extra)
                assert grey_levels(decoded(reply.data[0].b64_json), edited.images[0]) <= 1

            for lora, cause in [(["ink", {"name": "a", "path": "a"}], "can name no file"), (["ink"] * 2, "twice")]:
                with pytest.raises(openai.BadRequestError, match=cause):
                    await client.images.generate(prompt="a cat", extra_body={"lora": json.dumps(lora)})
            extra = {"lora": [{"name": "ink"}, BOTH[1]]}  # the form would not say whose scale it has
            with pytest.raises(openai.BadRequestError, match="the same keys"):
                await client.images.edit(image=png(picture), prompt="a cat", extra_body=extra)

    asyncio.run(run())
