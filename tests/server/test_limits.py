"""The limits on a body, the fields that reach the core, and what the metrics count. The routes run in this process."""

import asyncio
import gc
import json
import re
import tracemalloc
from urllib.parse import urlencode

import numpy as np
import pytest
import tokenizers
from PIL import Image

from omni_core import AsyncOmni, InvalidRequestError, QueueFullError
from omni_server.garbage import FullCollections
from omni_transformers.tiny import save_encoder
from support.paged import LAYER_BYTES
from support.pictures import grey_levels, noise_picture
from support.serving import ExecutorControl, count_in, data_url, decoded, eventually, in_process, png
from support.texts import user

pytestmark = pytest.mark.xdist_group("limits")
JSON = {"content-type": "application/json"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
CHAT = {"model": "llama", "messages": user("Hi"), "max_tokens": 1}
PICTURE = {"model": "sd", "prompt": "a cat", "num_inference_steps": 2, "seed": 1}
DEEP = "[" * 2000 + "]" * 2000


@pytest.fixture(scope="module")
def marked_bert(tmp_path_factory):
    """An encoder whose tokenizer puts the ids 1 and 2 around each text."""
    folder = save_encoder("bert", tmp_path_factory.mktemp("marked"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def models(llama, marked_bert, tiny):
    folders = {
        "llama": llama,
        "bert": marked_bert,
        "sd": tiny["sd"],
        "control": tiny["sd_controlnet"],
        "flux": tiny["flux"],
    }
    opened = {name: AsyncOmni(folder, platform="cpu") for name, folder in folders.items()}
    yield opened
    for omni in opened.values():
        omni.close()


@pytest.fixture
def post(models):
    async def send(path, **options):
        async with in_process(models) as http:
            return await http.post(f"/v1/{path}", **options)

    return lambda path, **options: asyncio.run(send(path, **options))


def assert_refused(reply, cause):
    assert reply.status_code == 400, reply.text
    assert cause in reply.text, reply.text


OVER_A_LIMIT = {
    "200,000 lists and objects": lambda: ("chat/completions", CHAT | {"metadata": [[]] * 200_000}),
    "400,000 texts and keys": lambda: ("embeddings", {"input": ["a"] * 400_000}),
    "400,000 numbers that are not whole": lambda: ("completions", {"prompt": [1] + [0.5] * 400_001}),
    "400,000 values that are true, false or null": lambda: ("completions", {"prompt": [None] * 400_001}),
    "extra_body is over": lambda: ("chat/completions", CHAT | {"extra_body": json.dumps({"user": [[]] * 200_000})}),
    "256 fields": lambda: ("embeddings", {"input": "a", "extra_body": dict.fromkeys(map(str, range(257)), 1)}),
    "name is over": lambda: ("embeddings", {"input": "a", "b" * 257: 1}),
    "32,768 items": lambda: ("chat/completions", CHAT | {"messages": user("") * 32_769}),
    "400,000 values": lambda: ("chat/completions", CHAT | {"messages": [{"role": "user", "x": [1] * 400_000}]}),
    "300,000 items": lambda: ("chat/completions", CHAT | {"logit_bias": dict.fromkeys(range(300_001), 1)}),
    "4,096 items": lambda: ("chat/completions", CHAT | {"stop_token_ids": [1] * 4_097}),
    "4,096 characters": lambda: ("chat/completions", CHAT | {"stop": ["a" * 4_097]}),
    "2,097,152 token ids": lambda: ("embeddings", {"input": [[1] * (2**21 + 1)]}),
    "--max-total-logprobs": lambda: ("completions", {"prompt": ["a"] * 2048, "n": 2, "logprobs": 20}),
    "or lower n": lambda: ("completions", {"prompt": "a", "n": 16, "logprobs": 20, "max_tokens": 4000}),
    "100,000 characters": lambda: ("images/generations", PICTURE | {"prompt": " " * 100_001}),
    "64 items": lambda: ("images/edits", PICTURE | {"control_image": ["data:;base64,"] * 65}),
    "10,000 values": lambda: ("images/generations", PICTURE | {"extra_params": json.dumps({"sigmas": [1] * 10_001})}),
    "for max_sequence_length": lambda: (
        "images/generations",
        PICTURE | {"model": "flux", "extra_params": {"max_sequence_length": "40000"}},
    ),
    "lora is nested": lambda: ("images/generations", PICTURE | {"lora": f'{{"name": {DEEP}}}'}),
    "image is nested": lambda: ("images/edits", PICTURE | {"image": f'{{"url": {DEEP}}}'}),
}


@pytest.mark.parametrize("cause", OVER_A_LIMIT)
def test_a_body_over_a_limit_is_refused_with_that_limit(post, cause):
    path, body = OVER_A_LIMIT[cause]()
    assert_refused(post(path, json=body), cause)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("chat/completions", CHAT | {"top_logprobs": 21}, "top_logprobs"),  # a route's option
        ("chat/completions", CHAT | {"max_tokens": 0}, "max_tokens"),  # validated by the server
        ("chat/completions", CHAT | {"stop": [""]}, "stop"),  # validated by the engine
        ("chat/completions", CHAT | {"n": 17}, "n"),  # refused by the policy
        ("chat/completions", CHAT | {"max_tokens": 999}, None),  # the preparer names no field
        ("images/generations", PICTURE | {"seed": [1] * 17, "n": 17}, "n"),
        ("images/generations", PICTURE | {"seed": [], "n": 0}, "seed"),
        ("embeddings", {"input": ["a", {}]}, "input"),
        ("embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side"),
    ],
)
def test_param_is_the_field_at_fault(post, path, body, param):
    reply = post(path, json=body)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == param


def test_param_is_never_a_word_that_is_no_field(post, models, monkeypatch):
    async def refuse(items, on_progress):
        raise InvalidRequestError("ValueError: the library did not like it")

    monkeypatch.setattr(models["llama"], "generate", refuse)
    assert post("chat/completions", json=CHAT).json()["error"]["param"] is None


def test_unseeded_prompts_share_one_seed_that_gives_them_again(post):
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 4}
    first = post("completions", json=body).json()
    again = post("completions", json=body | {"seed": first["seed"], "generator_device": "portable"}).json()
    assert first["generator_device"] == "portable"
    assert post("completions", json=body | {"seed": 1}).json()["generator_device"] == "host"
    assert again["choices"] == first["choices"]


def test_a_form_has_a_limit_on_its_parts(post):
    assert_refused(post("images/edits", content=b"a=1&" * 300, headers=FORM), "256 parts")
    assert_refused(post("images/edits", files=[("image[]", b"x")] * 257), "256 parts")


def test_what_users_send_is_within_the_limits(post):
    """The tiny models then refuse some of it, for reasons of their own."""
    bias = dict.fromkeys(range(262_144), -0.5)
    assert_refused(post("chat/completions", json=CHAT | {"logit_bias": bias}), "has the token id 259")
    turn = {"role": "user", "name": "me", "content": [{"type": "text", "text": "[{hi}]"}]}
    assert_refused(post("chat/completions", json=CHAT | {"messages": [turn] * 10_000}), "reads 256")
    ids = [1, *[5] * 1022, 2]
    reply = post("embeddings", json={"input": [ids] * 2048, "truncate_prompt_tokens": 3})
    assert [item["index"] for item in reply.json()["data"]] == list(range(2048))
    assert_refused(post("chat/completions", json=CHAT | {"functions": [{"about": "a" * 9000}]}), "not supported")
    assert post("chat/completions", json=CHAT | {"metadata": {"note": '[{"' * 300_000}}).status_code == 200


@pytest.mark.parametrize("value", [DEEP, "[" * 40 + "]" * 40, "NaN", "1e999", '"\\ud800"', '{"a": 1}', "9" * 5000])
def test_bad_extra_params_are_a_400_in_every_form(post, value):
    whole = f'{{"eta": {value}}}'
    as_object = json.dumps(PICTURE | {"extra_params": None}).replace("null", whole)
    replies = [post("images/generations", content=as_object, headers=JSON)]
    replies.append(post("images/generations", json=PICTURE | {"extra_params": whole}))
    for part in ({"extra_params": whole}, {"extra_params[eta]": value}, {"extra_body[extra_params]": whole}):
        replies.append(post("images/edits", data=PICTURE | part, files={"image": png(noise_picture(0))}))
        replies.append(post("images/generations", content=urlencode(PICTURE | part), headers=FORM))
    assert [reply.status_code for reply in replies] == [400] * 8, [reply.text for reply in replies]


def test_token_ids_need_the_tokenizers_special_tokens(post):
    assert_refused(post("embeddings", json={"input": [[5, 6]]}), "check_embedding_ctx_length=False")
    assert post("embeddings", json={"input": [[1, 5, 6, 2]]}).status_code == 200
    assert post("embeddings", json={"input": [5, 6], "require_special_tokens": False}).status_code == 200


def test_an_empty_negative_prompt_reaches_the_core(post, models, monkeypatch):
    seen = []
    generate = models["sd"].generate
    monkeypatch.setattr(models["sd"], "generate", lambda items, on_progress: seen.extend(items) or generate(items))
    post("images/generations", json=PICTURE | {"negative_prompt": ""})
    post("images/generations", data=PICTURE | {"negative_prompt": ""})
    for name in ("negative_prompt", "extra_body[negative_prompt]"):
        post("images/edits", data=PICTURE | {name: "", "sampler": ""}, files={"image": png(noise_picture(0))})
    assert [(item["negative_prompt"], "sampler" in item) for item in seen] == [("", False)] * 4


def test_a_control_image_gives_the_python_apis_picture_on_every_route(post, models):
    control, image = noise_picture(1, (32, 16)), noise_picture(2, (32, 16))
    fields = {"prompt": "a cat", "num_inference_steps": 2, "seed": 1}
    requests = [fields | {"control_image": control, "size": "32x16", "image": one} for one in (None, image)]
    guided, edited = (result.images[0] for result in asyncio.run(models["control"].generate(requests)))
    fields["model"] = "control"
    body = fields | {"control_image": data_url(control), "size": "32x16"}

    def picture_from(path, **options):
        reply = post(path, **options)
        assert reply.status_code == 200, reply.text
        return decoded(reply.json()["data"][0]["b64_json"])

    assert grey_levels(picture_from("images/generations", json=body), guided) <= 1
    uploads = {"control_image": png(control)}
    assert grey_levels(picture_from("images/edits", data=fields, files=uploads), guided) <= 1
    assert grey_levels(picture_from("images/edits", data=fields, files=uploads | {"image": png(image)}), edited) <= 1
    del body["prompt"]
    chat = post("chat/completions", json=body | {"messages": user("a cat")}).json()
    [part] = chat["choices"][0]["message"]["content"]
    assert grey_levels(decoded(part["image_url"]["url"]), guided) <= 1


def test_a_control_image_is_never_a_path(post, tmp_path):
    path = tmp_path / "secret.png"
    noise_picture(0).save(path)
    fields = PICTURE | {"model": "control"}
    chat = {"model": "control", "messages": user("a cat")}
    for value in (str(path), [str(path)], {"url": str(path)}):
        assert_refused(post("chat/completions", json=chat | {"extra_body": {"control_image": value}}), "opens no file")
    for name in ("control_image", "control_image[]", "control_image[url]", "extra_body[control_image]"):
        assert_refused(post("images/edits", data=fields | {name: str(path)}), "opens no file")
    with_control = fields | {"control_image": data_url(noise_picture(1))}
    for name in ("control_image", "image"):
        assert_refused(post("images/generations", json=with_control | {"extra_params": {name: str(path)}}), name)


def test_the_openapi_page_has_control_image(models):
    async def page():
        async with in_process(models) as http:
            return (await http.get("/openapi.json")).json()["paths"]

    paths = asyncio.run(page())
    for path in ("images/generations", "images/edits", "chat/completions", "videos", "videos/sync"):
        [body] = paths[f"/v1/{path}"]["post"]["requestBody"]["content"].values()
        assert body["schema"]["properties"]["control_image"]["type"] == "string"


def test_logprobs_keep_the_bytes_of_half_characters(post, models):
    """The tiny tokenizer has a token for each byte, so half of its tokens are parts of characters."""
    fields = {"model": "llama", "max_tokens": 60, "n": 2, "seed": 1, "ignore_eos": True}
    core_fields = {name: value for name, value in fields.items() if name != "model"}
    [expected] = asyncio.run(models["llama"].chat([user("Hi")], logprobs=20, **core_fields))
    chat = post("chat/completions", json=CHAT | fields | {"logprobs": True, "top_logprobs": 20}).json()
    for choice, output in zip(chat["choices"], expected.outputs, strict=True):
        for entry, logprob in zip(choice["logprobs"]["content"], output.logprobs, strict=True):
            assert entry["bytes"] == list(logprob.bytes)
            assert [other["bytes"] for other in entry["top_logprobs"]] == [list(other.bytes) for other in logprob.top]

    table = post("completions", json=fields | {"prompt": "a", "logprobs": 20}).json()["choices"][0]["logprobs"]
    assert any(token.startswith("bytes:\\x") for token in table["tokens"])
    for token, logprob, top in zip(table["tokens"], table["token_logprobs"], table["top_logprobs"], strict=True):
        assert len(top) >= 20
        assert top[token] == logprob


def test_full_collections_resume_after_a_reply_with_many_logprobs(post, models, monkeypatch):
    before = gc.get_threshold()
    during = []

    async def note(items, on_progress):
        during.append(gc.get_threshold())
        raise QueueFullError("enough")

    monkeypatch.setattr(models["llama"], "generate", note)
    post("completions", json={"prompt": ["a"] * 2048, "logprobs": 5})
    assert during[0][2] > before[2]
    assert gc.get_threshold() == before


def test_the_logprobs_of_several_replies_add_up_and_each_counts_once():
    before = gc.get_threshold()
    collections = FullCollections()
    with collections.holding("a", 60_000), collections.holding("a", 60_000):
        with collections.holding("b", 60_000):
            assert gc.get_threshold()[2] > before[2]
        assert gc.get_threshold() == before


@pytest.mark.parametrize("streams", [False, True])
def test_work_that_is_cut_short_has_its_errors_status_in_the_metrics_and_its_tokens(llama, streams):
    control = ExecutorControl()
    control.stall_after = 3

    async def scenario(omni):
        async with in_process({"llama": omni}) as http:
            body = {"prompt": [5, 6], "max_tokens": 200, "ignore_eos": True, "stream": streams, "logprobs": 0}
            asking = asyncio.create_task(http.post("/v1/completions", json=body))
            await eventually(lambda: control.num_batches > 3)
            http.service.shutdown.out_of_time.set()
            reply = await asking
            assert reply.status_code == (200 if streams else 503)
            assert "shutting_down" in reply.text
            await eventually(lambda: not omni.engine.has_unfinished())
            return (await http.get("/metrics")).text

    with control.open(llama) as omni:
        metrics = asyncio.run(scenario(omni))
    assert [count_in(metrics, "requests", route="/v1/completions", status=code) for code in (200, 503)] == [0, 1]
    assert [count_in(metrics, "tokens", model="llama", kind=kind) for kind in ("prompt", "completion")] == [2, 3]


def test_a_crowded_cache_shows_in_the_metrics(llama):
    control = ExecutorControl()

    async def scenario(omni):
        fields = {"max_tokens": 50, "ignore_eos": True}
        await omni.chat([{"prompt": letter * 20} for letter in "abc"], **fields)
        control.stall_after = control.num_batches + 1
        stalled = asyncio.create_task(omni.chat({"prompt": "d" * 40}, **fields))
        await eventually(lambda: control.num_batches > control.stall_after)
        async with in_process({"llama": omni}) as http:
            metrics = (await http.get("/metrics")).text
        stalled.cancel()
        return metrics

    with control.open(llama, kv_cache_memory_bytes=144 * 3 * LAYER_BYTES) as omni:
        metrics = asyncio.run(scenario(omni))
    assert count_in(metrics, "preemptions", model="llama") > 0
    usage = re.search(r'^omni_kv_cache_usage{model="llama"} (\S+)', metrics, re.MULTILINE)[1]
    assert float(usage) == pytest.approx(48 / 144)  # three pages of nine


@pytest.mark.parametrize("path", ["images/edits", "chat/completions"])
def test_a_waiting_request_holds_its_pictures_but_not_its_body(models, path, monkeypatch):
    size = 3 * 2**20
    url = data_url(Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)))
    body = PICTURE | {"image": url}
    if path == "chat/completions":
        body = {"model": "sd", "messages": [{"role": "user", "content": [{"image_url": {"url": url}}]}]}
    content = json.dumps(body).encode()
    held = []

    async def measure(items, on_progress):
        held.append(tracemalloc.get_traced_memory()[0])
        raise QueueFullError("enough")

    async def scenario():
        async with in_process(models) as http:
            await http.post(f"/v1/{path}", json={})  # the first request builds the routes
            tracemalloc.start()
            assert (await http.post(f"/v1/{path}", content=content, headers=JSON)).status_code == 503
            await eventually(lambda: tracemalloc.get_traced_memory()[0] < 0.3 * size)  # with no garbage collection

    monkeypatch.setattr(models["sd"], "generate", measure)
    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        tracemalloc.stop()
        gc.enable()
    [while_waiting] = held
    assert size < while_waiting < 1.3 * size
