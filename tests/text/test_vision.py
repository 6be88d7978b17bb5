"""Pictures in a chat, against `generate` on the stock processor's inputs."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from omni_core import InvalidRequestError, Omni
from omni_transformers.tiny import save_vision_model
from support.helpers import drain, omni as command
from support.paged import LAYER_BYTES, OpenEngine
from support.pictures import noise_picture
from support.serving import data_url, png
from support.texts import Tally

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"temperature": 0, "ignore_eos": True}


def asking(text, *pictures):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def stock_tokens(folder, conversations, count):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    replies = []
    for conversation in conversations:
        inputs = processor.apply_chat_template(conversation, **options)
        [made] = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
        replies.append(made[-count:].tolist())
    return replies


@pytest.fixture(scope="session", params=["llava", "gemma3"])
def model(request, tmp_path_factory):
    return save_vision_model(request.param, tmp_path_factory.mktemp(request.param))


CONVERSATIONS = [
    asking("What is this?", noise_picture(0)),
    asking("What is this?", Image.new("RGB", (40, 9), "red")),
    asking("No picture here."),
    asking("And these two?", noise_picture(2), Image.new("RGB", (9, 9), "blue")),
]


def test_greedy_tokens_alone_in_a_mixed_batch_in_chunks_and_from_the_cache(model, load):
    expected = stock_tokens(model, CONVERSATIONS, 6)
    assert expected[0] != expected[1]
    omni = load(model, max_num_batched_tokens=13)
    assert [result.token_ids for result in omni.chat(CONVERSATIONS, max_tokens=6, **GREEDY)] == expected
    alone = [omni.chat([conversation], max_tokens=6, **GREEDY)[0] for conversation in CONVERSATIONS]
    assert [result.token_ids for result in alone] == expected
    assert alone[2].outputs[0].cached_tokens > 0


def test_pictures_share_a_pass_where_they_are_only_vectors(tmp_path):
    tally = Tally()
    with Omni(save_vision_model("llava", tmp_path), probes=[tally]) as omni:
        omni.chat(CONVERSATIONS, max_tokens=2, **GREEDY)
    assert len(tally.shapes) == 2


def test_a_suspended_reply_sees_its_picture_again(model):
    with OpenEngine(model, platform="cpu", kv_cache_memory_bytes=96 * 3 * LAYER_BYTES) as opened:
        opened.engine.scheduler._caches[0]._size = 10_000  # so that both start, and only the runner finds it full
        ids = opened.engine.add([{"messages": each} for each in CONVERSATIONS[:2]], max_tokens=20, **GREEDY)
        results = drain(opened.engine)
    assert opened.num_suspended > 0
    assert [results[request_id].token_ids for request_id in ids] == stock_tokens(model, CONVERSATIONS[:2], 20)


def test_the_forms_of_a_picture_and_what_is_refused(tmp_path):
    folder = save_vision_model("llava", tmp_path / "model")
    picture = noise_picture(0)
    picture.save(tmp_path / "a.png")
    by_url = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(picture)}}, {"text": "a"}]}
    ]
    refused = [
        (asking("a", str(tmp_path / "a.png")), "no address is fetched"),
        (asking("a", "data:image/png;base64,!"), "not base64"),
        (asking("a", b"nothing"), "not a picture"),
        (asking("a", png(picture)[:-99]), "damaged"),
        (asking("a", *[picture] * 3), "max_chat_pictures is 2"),
        (asking("a", Image.new("1", (1, 1500))), "at most 100 times"),
        (asking("a", Image.new("1", (99, 99))), "max_input_pixels is 5000"),
    ]
    with Omni(folder, max_chat_pictures=2, max_input_pixels=5000) as omni:
        forms = [by_url, *(asking("a", each) for each in (picture, png(picture), tmp_path / "a.png"))]
        [text] = {result.text for result in omni.chat(forms, max_tokens=5, **GREEDY)}
        for conversation, cause in refused:
            with pytest.raises(InvalidRequestError, match=cause):
                omni.chat([conversation])
    with (
        Omni(folder, language_model_only=True) as omni,
        pytest.raises(InvalidRequestError, match="language_model_only"),
    ):
        omni.chat([by_url])
    flags = ["--prompt", "a", "--image", tmp_path / "a.png", "--max-tokens", 5, "--temperature", 0, "--ignore-eos"]
    assert command("chat", folder, *flags, input="").stdout.split() == text.split()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_smolvlm(load):
    picture = Image.new("RGB", (400, 90), "white")
    ImageDraw.Draw(picture).ellipse((160, 5, 240, 85), fill="red")
    conversations = [asking("What colour is the circle?", picture), asking("Name a river.")]
    omni = load(SMOLVLM)
    results = omni.chat(conversations, max_tokens=6, **GREEDY)
    assert [result.token_ids for result in results] == stock_tokens(SMOLVLM, conversations, 6)
    assert "red" in results[0].text.lower()
    assert omni.chat(conversations[:1], max_tokens=6, **GREEDY)[0].token_ids == results[0].token_ids
