"""Trained models from the hub give stock's results, alone and among other callers, and parity can compare them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import transformers
from PIL import Image

from omni_parity.report.text import as_text
from omni_parity.target import Target
from support.speech import SENTENCES, speak
from support.tasks import assert_same_output

TOWER = (
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest structure in Paris. "
    "Its base is square, measuring 125 metres on each side. It was the first structure to reach 300 metres."
)
PROMPTS = [
    "translate English to German: The house is wonderful.",
    f"summarize: {TOWER}",
    "translate English to French: No.",
]
NEWS = ["Wolfgang lives in Berlin.", TOWER, "Apple opened a shop in Lagos on Monday."]


def pictures():
    fractal = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50)
    return [fractal.convert("RGB"), Image.radial_gradient("L"), fractal.rotate(90, expand=True).convert("P")]


class Published(NamedTuple):
    name: str
    task: str | None  # an encoder-decoder has none
    inputs: object  # a function that makes them
    fields: dict
    fault: tuple[str, str] | None = None  # one of sim's, and the op that it spoils
    settings: dict = {}  # noqa: RUF012


MODELS = [
    Published("google-t5/t5-small", None, PROMPTS.copy, {"max_tokens": 10}, ("tf32", "linear")),
    Published("google/flan-t5-small", None, PROMPTS.copy, {"max_tokens": 4}),
    Published("facebook/bart-large-cnn", None, NEWS[:2].copy, {}),
    Published(
        "dslim/bert-base-NER",
        "token-classification",
        NEWS.copy,
        {"parameters": {"aggregation_strategy": "simple"}},
        ("layer_norm_eps", "layer_norm"),
    ),
    Published(
        "facebook/bart-large-mnli",
        "zero-shot-classification",
        NEWS.copy,
        {"parameters": {"candidate_labels": ["travel", "business news"]}},
        settings={"task": "auto"},
    ),
    Published("google/vit-base-patch16-224", "image-classification", lambda: pictures()[:2], {}),
    Published("facebook/dinov2-small", "image-feature-extraction", pictures, {}, ("last_tile", "conv2d")),
    Published(
        "facebook/wav2vec2-base-960h",
        "automatic-speech-recognition",
        lambda: [speak(text) for text in (SENTENCES[0], "Hello")],
        {"parameters": {"return_timestamps": "word"}},
    ),
]


def stock_results(model, inputs):
    if model.task:
        pipeline = transformers.pipeline(model.task, model.name)
        return [pipeline(each, **model.fields.get("parameters", {})) for each in inputs]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(model.name)
    length = {"max_new_tokens": model.fields["max_tokens"]} if model.fields else {}
    replies = [stock.generate(**tokenizer(each, return_tensors="pt"), **length)[0] for each in inputs]
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in replies]


def require_stock_results(omni, model, inputs, expected):
    def run(each):
        if model.task:
            return omni.run(each, **model.fields)[0].data["output"]
        return omni.chat(each, **model.fields)[0].text

    assert_same_output(run(inputs[0]), expected[0], 1e-3)
    with ThreadPoolExecutor(len(inputs)) as callers:
        assert_same_output(list(callers.map(run, inputs)), expected, 1e-3)


@pytest.mark.parametrize(
    "model", [pytest.param(each, id=each.name, marks=[pytest.mark.slow] * ("large" in each.name)) for each in MODELS]
)
@pytest.mark.timeout(900)
def test_a_model_gives_stocks_results_on_both_devices_and_parity_agrees(model):
    inputs = model.inputs()
    expected = stock_results(model, inputs)
    settings = {"dtype": "float32", **model.settings}
    case = ({"input": inputs[0]} if model.task else inputs[0], model.fields)
    with Target(model.name, platform="cpu", **settings) as reference:
        require_stock_results(reference.omni, model, inputs, expected)
        recording = reference.record([case], 2e8)
    with Target(model.name, platform="sim", **settings) as sound:
        require_stock_results(sound.omni, model, inputs, expected)
        report = sound.check(recording)
    assert report.verdict in ("identical", "rounding"), as_text(report)
    if model.fault:
        with Target(model.name, platform="sim", sim_faults=model.fault[0], **settings) as faulty:
            report = faulty.check(recording)
        assert (report.verdict, report.causes[0].op) == ("differs", model.fault[1]), as_text(report)


def test_the_rounding_of_an_encoder_is_not_held_against_its_decoder():
    name = "google/flan-t5-small"
    with Target(name, platform="cpu", dtype="float32") as reference:
        recording = reference.record([("Answer the question: why is the sky blue?", {"max_tokens": 12})], 2e8)
    with Target(name, platform="cpu", dtype="bfloat16") as candidate:
        report = candidate.check(recording)
    assert report.verdict == "rounding", as_text(report)
