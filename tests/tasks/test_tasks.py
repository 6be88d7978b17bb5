"""Every task on a tiny model, against transformers' pipeline; and the inputs, the command and the route."""

import asyncio
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from PIL import Image

from omni_core import AsyncOmni, ContextLengthError, InvalidRequestError, Omni, SetupError
from omni_transformers import tiny
from omni_transformers.tasks.catalogue import TASKS
from omni_transformers.tasks.stock_pipeline import StockPipeline
from support.helpers import omni_in_process
from support.pictures import noise_picture
from support.serving import data_url, in_process, png
from support.speech import audio_file, tone
from support.tasks import assert_same_output

pytestmark = pytest.mark.xdist_group("tasks/tasks")
TEXTS = ["Ann met Bo.", "A much longer text than that one.", "Bo met Al."]
PICTURES = [noise_picture(0), noise_picture(1).resize((50, 30))]
TONES = [tone(0.2), tone(0.3), tone(0.2, 500)]
LABELS = {"candidate_labels": ["cat", "a large dog"]}
LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
TEXT = {**LAYERS, "vocab_size": 259, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
AUDIO = {**LAYERS, "conv_dim": [8, 8], "conv_stride": [8, 8], "conv_kernel": [8, 8], "initializer_range": 0.2}
SQUARE = {"size": {"height": 32, "width": 32}}
T = transformers


def saver(auto_name, config, *processors):
    def save(folder):
        tiny._save_model(getattr(T, f"AutoModel{auto_name}"), config(), folder)
        for processor in processors:
            processor(folder).save_pretrained(folder)

    return save


def tokenizer(folder):
    made = tiny._tokenizer_with_ends()
    made.mask_token = "$"
    return made


def untyped_tokenizer(folder):
    return tiny._byte_tokenizer(model_input_names=["input_ids", "attention_mask"])


def letters(folder):
    (folder / "vocab.json").write_text(json.dumps({sign: number for number, sign in enumerate(["<pad>", *"|ABCDEF"])}))
    return T.Wav2Vec2CTCTokenizer(folder / "vocab.json")


def bert(**changes):
    return lambda: T.BertConfig(**TEXT, initializer_range=0.2, **changes)


def vit_processor(folder):
    return T.ViTImageProcessorPil(**SQUARE)


def samples(folder):
    return T.Wav2Vec2FeatureExtractor()


STAGES = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4, "decoder_hidden_size": 8}
STAGES |= {"initializer_range": 0.5}
CLAP_AUDIO = {"depths": [1] * 4, "num_attention_heads": [1] * 4, "patch_embeds_hidden_size": 4, "hidden_size": 32}
# The model, the inputs and the parameters of each task, and whether it must be asked for.
CASES = {
    "token-classification": (lambda folder: tiny.save_tagger("bert", folder), TEXTS, {}, False),
    "fill-mask": (saver("ForMaskedLM", bert(), tokenizer), ["A $ sat.", "Two $ and a $."], {"top_k": 2}, True),
    "zero-shot-classification": (
        saver(
            "ForSequenceClassification",
            bert(id2label={0: "contradiction", 1: "entailment"}, label2id={"contradiction": 0, "entailment": 1}),
            tokenizer,
        ),
        TEXTS,
        {**LABELS, "multi_label": True},
        True,
    ),
    "text-classification": (saver("ForSequenceClassification", bert(), tokenizer), TEXTS, {}, True),
    "feature-extraction": (saver("", bert(), tokenizer), TEXTS, {}, True),
    "image-classification": (tiny.save_picture_classifier, PICTURES, {"top_k": 2}, False),
    "image-feature-extraction": (
        saver("", lambda: T.ViTConfig(**VISION), vit_processor),
        PICTURES,
        {"pool": True},
        False,
    ),
    "object-detection": (
        saver(
            "ForObjectDetection",
            lambda: T.YolosConfig(**VISION | {"image_size": [32, 32]}, num_detection_tokens=3),
            lambda folder: T.YolosImageProcessorPil(**SQUARE),
        ),
        PICTURES,
        {"threshold": 0},
        False,
    ),
    "image-segmentation": (
        saver(
            "ForSemanticSegmentation",
            lambda: T.SegformerConfig(**STAGES),
            lambda folder: T.SegformerImageProcessorPil(**SQUARE),
        ),
        PICTURES,
        {},
        False,
    ),
    "depth-estimation": (
        saver("ForDepthEstimation", lambda: T.GLPNConfig(**STAGES), lambda folder: T.DPTImageProcessorPil(**SQUARE)),
        PICTURES,
        {},
        False,
    ),
    "zero-shot-image-classification": (
        saver("", lambda: T.CLIPConfig(text_config=TEXT, vision_config=VISION), vit_processor, tokenizer),
        PICTURES,
        {**LABELS, "hypothesis_template": "{}!"},
        False,
    ),
    "zero-shot-object-detection": (
        saver(
            "ForZeroShotObjectDetection",
            lambda: T.OwlViTConfig(text_config=TEXT, vision_config=VISION, projection_dim=32),
            lambda folder: T.OwlViTImageProcessorPil(**SQUARE),
            untyped_tokenizer,
        ),
        PICTURES,
        {**LABELS, "threshold": 0, "top_k": 2},
        False,
    ),
    "automatic-speech-recognition": (
        saver("ForCTC", lambda: T.Wav2Vec2Config(**AUDIO, vocab_size=8), samples, letters),
        [*TONES, tone(2.5)],
        {"chunk_length_s": 1},
        False,
    ),
    "audio-classification": (
        saver("ForAudioClassification", lambda: T.Wav2Vec2Config(**AUDIO), samples),
        TONES,
        {},
        False,
    ),
    "zero-shot-audio-classification": (
        saver(
            "",
            lambda: T.ClapConfig(text_config=TEXT, audio_config=CLAP_AUDIO),
            lambda folder: T.ClapFeatureExtractor(truncation="rand_trunc"),
            untyped_tokenizer,
        ),
        TONES[:1],
        LABELS,
        False,
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, task):
            self[task] = tmp_path_factory.mktemp(task)
            CASES[task][0](self[task])
            return self[task]

    return Folders()


@pytest.fixture(scope="module")
def engines(folders):
    tasks = ("token-classification", "image-classification", "audio-classification")
    with (
        Omni(folders[tasks[0]], platform="cpu") as text,
        Omni(folders[tasks[1]], platform="cpu", max_input_pixels=10_000) as picture,
        Omni(folders[tasks[2]], platform="cpu") as audio,
    ):
        yield {"text": text, "picture": picture, "audio": audio}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_inferred_and_gives_what_the_pipeline_gives(task, folders, load):
    _, inputs, parameters, is_asked_for = CASES[task]
    pipeline = transformers.pipeline(task, str(folders[task]))
    expected = [pipeline(each, **parameters) for each in inputs]
    omni = load(folders[task], task="auto" if is_asked_for else None)
    assert_same_output([result.data["output"] for result in omni.run(inputs, **parameters)], expected)


def test_a_long_text_is_tagged_in_windows_or_refused(engines, folders):
    text, parameters = "Ann met Bo. " * 200, {"stride": 16, "aggregation_strategy": "simple"}
    pipeline = transformers.pipeline("ner", str(folders["token-classification"]))
    pipeline.tokenizer.model_max_length = 256
    assert_same_output(engines["text"].run(text, **parameters)[0].data["output"], pipeline(text, **parameters))
    with pytest.raises(ContextLengthError, match="give the parameter stride"):
        engines["text"].run(text)


def test_a_short_text_passes_a_long_one_whose_tags_are_being_read(engines, monkeypatch):
    stock = StockPipeline.postprocess
    is_reading, may_end = threading.Event(), threading.Event()

    def slowly(self, given, outputs):
        if len(outputs) > 1:
            is_reading.set()
            assert may_end.wait(60)
        return stock(self, given, outputs)

    monkeypatch.setattr(StockPipeline, "postprocess", slowly)
    with ThreadPoolExecutor(1) as caller:
        long = caller.submit(engines["text"].run, "Ann met Bo. " * 200, stride=16, aggregation_strategy="simple")
        assert is_reading.wait(60)
        assert engines["text"].run(TEXTS[0])[0].finish_reason == "stop"
        may_end.set()
        assert long.result()[0].data["output"]


def test_a_picture_may_come_in_any_form_but_a_text(engines, tmp_path):
    PICTURES[0].save(tmp_path / "a.png")
    forms = [PICTURES[0], png(PICTURES[0]), data_url(PICTURES[0]), tmp_path / "a.png"]
    first, *others = [result.data["output"] for result in engines["picture"].run(forms)]
    assert_same_output(others, [first] * 3)
    for kind in ("picture", "audio"):
        for text in (str(tmp_path / "a.png"), "http://127.0.0.1:9/a.png"):
            with pytest.raises(InvalidRequestError, match="data URL"):
                engines[kind].run(text)


@pytest.mark.parametrize(
    ("kind", "given", "parameters", "cause"),
    [
        ("text", " ", {}, "not empty"),
        ("text", b"bytes", {}, "reads a text"),
        ("text", "a", {"top_kk": 1}, "has no 'top_kk'; it has: aggregation_strategy"),
        ("text", "a", {"stride": 4}, "needs an aggregation_strategy"),
        ("picture", b"no picture", {}, "input"),
        ("picture", Image.new("L", (200, 200)), {}, "max_input_pixels is 10000"),
        ("picture", Image.new("L", (1, 200)), {}, "100 times"),
        ("picture", PICTURES[0], {"top_k": 0}, "top_k"),
        ("audio", tone(0.01), {}, "shorter than"),
        ("audio", np.zeros(16000 * 121, np.float32), {}, "longer than 120 s"),
        ("audio", np.full(8000, np.nan, np.float32), {}, "finite|NaN"),
    ],
    ids=range(11),
)
def test_a_bad_input_is_refused_with_its_cause(engines, kind, given, parameters, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engines[kind].run(given, **parameters)


def test_a_template_cannot_reach_into_its_label(folders):
    with Omni(folders["zero-shot-classification"], platform="cpu", task="auto") as omni:
        with pytest.raises(InvalidRequestError, match="no other braces"):
            omni.run("a", **LABELS, hypothesis_template="{0.__class__} {}")
        with pytest.raises(InvalidRequestError, match="candidate_labels"):
            omni.run("a")


def test_a_task_that_the_model_cannot_do_is_refused(folders):
    with pytest.raises(SetupError, match="no class for the task object-detection"):
        Omni(folders["token-classification"], platform="cpu", task="object-detection")
    with pytest.raises(SetupError, match="bit_exact cannot run a task"):
        Omni(folders["token-classification"], platform="cpu", bit_exact=True)
    with pytest.raises(SetupError, match=r"lacks|missing|no weights"):
        Omni(folders["feature-extraction"], platform="cpu", task="ner")


def test_the_command_runs_texts_and_pictures(engines, folders, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    done = omni_in_process("run", folders["token-classification"], tmp_path / "texts.txt")
    outputs = [json.loads(line)["output"] for line in done.stdout.splitlines()]
    assert_same_output(outputs, [result.data["output"] for result in engines["text"].run(TEXTS)])

    PICTURES[0].save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("no picture")
    command = ["run", folders["image-classification"], "--parameters", '{"top_k": 1}', tmp_path / "a.png"]
    record = json.loads(omni_in_process(*command).stdout)
    assert_same_output(record["output"], engines["picture"].run(PICTURES[0], top_k=1)[0].data["output"])
    failed = omni_in_process(*command, tmp_path / "b.png")
    assert (failed.returncode, "b.png" in failed.stderr) == (2, True)


def test_the_route_takes_json_and_uploads(engines, folders, tmp_path):
    (tmp_path / "a.wav").write_bytes(audio_file(TONES[0]))

    async def ask():
        async with (
            AsyncOmni(folders["token-classification"], platform="cpu") as text,
            AsyncOmni(folders["audio-classification"], platform="cpu") as audio,
            AsyncOmni(folders["image-segmentation"], platform="cpu") as masks,
            in_process({"text": text, "audio": audio, "masks": masks}) as http,
        ):
            upload = {"input": ("a.wav", io.BytesIO(audio_file(TONES[0])))}
            return [
                await http.post("/v1/run", json={"model": "text", "input": TEXTS}),
                await http.post("/v1/run", data={"model": "audio", "parameters": '{"top_k": 1}'}, files=upload),
                await http.post("/v1/run", json={"model": "masks", "input": data_url(PICTURES[0])}),
                await http.post("/v1/run", json={"model": "audio", "input": str(tmp_path / "a.wav")}),
                await http.post("/v1/run", json={"model": "audio", "input": {"path": str(tmp_path / "a.wav")}}),
            ]

    tags, labels, masks, *by_path = asyncio.run(ask())
    expected = [result.data["output"] for result in engines["text"].run(TEXTS)]
    assert_same_output([item["output"] for item in tags.json()["data"]], expected)
    assert_same_output(labels.json()["data"][0]["output"], engines["audio"].run(TONES[0], top_k=1)[0].data["output"])
    assert masks.json()["data"][0]["output"][0]["mask"].startswith("data:image/png;base64,")
    assert [response.status_code for response in by_path] == [400, 400]
