"""One server with a model of each kind, driven by the official client."""

import io
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import numpy as np
import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image

from omni_core import Omni
from support.helpers import wait_until
from support.pictures import ask, grey_levels, noise_picture, stock
from support.pipelines import save_lora
from support.serving import Server, data_url, decoded, frames_of, is_gone, png, suspended
from support.texts import user

pytestmark = [pytest.mark.xdist_group("routes"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FAST = {"num_inference_steps": 2}
CLIP = {"prompt": "a cat", "model": "wan", "size": "16x16", "extra_body": {"num_frames": 5, "seed": 3, **FAST}}


@pytest.fixture(scope="module")
def server(tiny, llama, bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    models = {"llama": llama, "org/bert": bert, "sd": tiny["sd"], "wan": tiny["wan_ti2v"]}
    limits = ["--max-generated-image-size", 4096, "--max-num-frames", 9, "--max-inference-steps", 8, "--max-items", 300]
    # Each worker process takes seconds to start, so only one model gets one.
    config = folder / "serve.toml"
    config.write_text('distributed_executor_backend = "inline"\n[models.sd]\ndistributed_executor_backend = "process"')
    flags = ["--config", config, "--data-dir", folder, "--max-body-size", "1MB", *limits]
    with Server(models, *flags, key="s3cret") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def offline(llama):
    with Omni(llama) as omni:
        yield omni


def test_models_health_metrics_and_the_page(server):
    assert [model.id for model in server.client.models.list()] == ["llama", "org/bert", "sd", "wan"]
    assert server.client.models.retrieve("org/bert").id == "org/bert"
    assert server.url.startswith("http://127.0.0.1:")
    assert [httpx.get(server.url + path).status_code for path in ("/health", "/metrics", "/docs")] == [200] * 3
    assert 'omni_requests_total{route="/v1/models",status="200"}' in server.http.get("/metrics").text


def test_a_workers_lines_in_the_log_have_the_form_of_the_servers(server):
    assert re.search(r"^\S+ \S+ INFO omni_core: loading unet", server.log(), re.MULTILINE)


def test_a_request_has_one_line_in_the_log_with_its_own_id_and_without_its_text(server):
    body = {"prompt": "a secret", "max_tokens": 3, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body, headers={"x-request-id": "mine-1"})
    assert reply.headers["x-request-id"] == "mine-1"
    wait_until(lambda: "mine-1" in server.log())
    [line] = [line for line in server.log().splitlines() if "mine-1" in line]
    pattern = r"\S+ \S+ INFO omni_server: POST /v1/completions 200 \S+s id=mine-1 model=llama "
    assert re.fullmatch(pattern + "prompt_tokens=8 completion_tokens=3", line)
    assert "a secret" not in server.log()
    assert " " not in server.http.get("/health", headers={"x-request-id": "two words"}).headers["x-request-id"]


def test_usage_counts_the_cached_tokens_of_a_prompt_with_the_same_salt(server):
    def cached_tokens(salt):
        reply = server.client.completions.create(
            model="llama", prompt="x" * 40, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(salt) for salt in ("ours", "ours", "theirs")] == [0, 32, 0]


@pytest.mark.parametrize("key", ["", "Bearer wrong", "Basic s3cret", "Bearer s3crét".encode()])
def test_the_key(server, key):
    reply = httpx.get(f"{server.url}/v1/models", headers={"Authorization": key})
    assert reply.status_code == 401
    assert reply.json()["error"]["code"] == "invalid_api_key"


def test_chat_gives_what_the_python_api_gives(server, offline):
    fields = {"messages": user("Hi"), "seed": 0, "n": 2, "temperature": 0.8, "stop": "zz", "top_p": 0.9}
    [expected] = offline.chat({**fields, "max_tokens": 9, "top_k": 20, "logprobs": 2})
    extras = {"max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2, "extra_body": {"top_k": 20}, "user": "x"}
    reply = server.client.chat.completions.create(model="llama", **fields, **extras)
    assert [choice.message.content for choice in reply.choices] == [output.text for output in expected.outputs]
    assert reply.seed == 0
    assert reply.generator_device == "host"
    assert reply.choices[1].seed == 1
    assert reply.usage.prompt_tokens == expected.outputs[0].prompt_tokens
    assert reply.usage.completion_tokens == 18
    entry = reply.choices[0].logprobs.content[0]
    assert entry.logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert len(entry.top_logprobs) == 2
    with server.client.chat.completions.stream(
        model="llama", **fields, **extras, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert [(c.message.role, c.message.content) for c in joined.choices] == [
        ("assistant", o.text) for o in expected.outputs
    ]
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == reply.usage.total_tokens
    assert chunks[-2].choices[0].finish_reason == "length"


def test_a_stream_breaks_no_character_and_leaks_no_stop_string(server):
    def both(**fields):
        create = server.client.completions.create
        fields = {"model": "llama", "prompt": "a", "seed": 5, "extra_body": {"ignore_eos": True}, **fields}
        streamed = "".join(chunk.choices[0].text for chunk in create(stream=True, **fields))
        return streamed, create(**fields).choices[0].text

    for limit in range(1, 12):
        streamed, plain = both(max_tokens=limit)
        assert streamed == plain
        assert not plain.endswith("\ufffd")
    whole = both(max_tokens=40)[1]
    assert both(max_tokens=40, stop=whole[9:14]) == (whole[:9], whole[:9])


def test_completions_of_several_prompts(server, offline):
    expected = [result.text for result in offline.chat([{"prompt": "ab"}, {"prompt": [7, 8]}], max_tokens=16, seed=1)]
    fields = {"model": "llama", "prompt": ["ab", [7, 8]], "seed": 1, "logprobs": 0}
    reply = server.client.completions.create(**fields)
    assert [choice.text for choice in reply.choices] == expected
    assert len(reply.choices[0].logprobs.tokens) == 16
    pieces = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **fields)]
    assert ["".join(piece.text for piece in pieces if piece.index == index) for index in (0, 1)] == expected
    raw = server.http.post("/v1/completions", json={"prompt": "a", "stream": True}).text
    assert raw.endswith("\n\ndata: [DONE]\n\n")


def test_embeddings(server, bert):
    texts = [f"text {index}" for index in range(300)]  # more than the queue's limit
    with Omni(bert) as omni:
        expected = [result.embedding for result in omni.embed([*texts, [5, 6]])]
    create = server.client.embeddings.create
    for options in ({}, {"encoding_format": "float"}):
        reply = create(model="org/bert", input=texts, **options)
        np.testing.assert_allclose([item.embedding for item in reply.data], expected[:-1], atol=1e-5)
    of_ids = create(model="org/bert", input=[5, 6], extra_body={"require_special_tokens": False})
    np.testing.assert_allclose(of_ids.data[0].embedding, expected[-1], atol=1e-5)
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]: the input has 300 tokens"):
        create(model="org/bert", input=["a", "b" * 300])
    assert server.metric("waiting", "org/bert") == 0


@pytest.mark.parametrize("stream", ["host", "cuda"])
def test_one_seed_gives_one_picture_on_every_route(server, tiny, stream):
    with Omni(tiny["sd"]) as omni:
        [expected] = omni.generate(ask("sd", 42, 2, n=2, generator_device=stream))
    extra = {"seed": 42, "generator_device": stream, **FAST}
    reply = server.client.images.generate(model="sd", prompt="a cat", n=2, size="auto", extra_body=extra)
    assert reply.size == "16x16"
    assert [item.seed for item in reply.data] == [42, 43]
    assert reply.generator_device == expected.generator_device
    assert (
        max(grey_levels(decoded(item.b64_json), one) for item, one in zip(reply.data, expected.images, strict=True))
        <= 1
    )
    for body in (extra, {"extra_body": extra}):
        chat = server.http.post("/v1/chat/completions", json={"model": "sd", "messages": user("a cat"), **body}).json()
        [part] = chat["choices"][0]["message"]["content"]
        assert chat["seed"] == 42
        assert grey_levels(decoded(part["image_url"]["url"]), expected.images[0]) <= 1


def test_output_forms(server):
    def post(**fields):
        return server.http.post("/v1/images/generations", json={"prompt": "a", **FAST, **fields})

    assert decoded(post(output_format="jpg", output_compression=50).json()["data"][0]["b64_json"]).format == "JPEG"
    assert post(response_format="url", output_format="webp").json()["data"][0]["url"].startswith("data:image/webp")
    assert zipfile.ZipFile(io.BytesIO(post(response_format="file", n=2).content)).namelist() == [
        "image_0.png",
        "image_1.png",
    ]
    assert [item["seed"] for item in post(seed=[9, 3], n=2).json()["data"]] == [9, 3]


def test_edits(server, tiny):
    picture = noise_picture(0, (24, 16))
    holed = picture.convert("RGBA")
    holed.paste((0, 0, 0, 0), (0, 0, 12, 16))
    white = Image.new("L", (24, 16))
    white.paste(255, (0, 0, 12, 16))
    with Omni(tiny["sd"]) as omni:
        plain, masked = omni.generate(
            [ask("sd", 1, 2, image=picture, size="auto", mask=mask) for mask in (None, white)]
        )
    fields = {"model": "sd", "prompt": "a cat", "extra_body": {"seed": 1, **FAST}}
    edit = server.client.images.edit
    assert grey_levels(decoded(edit(image=[png(picture)], **fields).data[0].b64_json), plain.images[0]) <= 1
    reply = edit(image=png(picture), mask=png(holed), **fields)
    assert grey_levels(decoded(reply.data[0].b64_json), masked.images[0]) <= 1
    body = {"prompt": "a cat", "seed": 1, **FAST, "images": [{"image_url": data_url(picture)}]}
    [item] = server.http.post("/v1/images/edits", json=body).json()["data"]
    assert grey_levels(decoded(item["b64_json"]), plain.images[0]) <= 1
    assert edit(image=png(holed), size="48x32", output_format="jpeg", **fields).size == "48x32"
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    turned = io.BytesIO()
    picture.save(turned, "JPEG", exif=exif)
    assert edit(image=turned.getvalue(), **fields).size == "16x24"
    deep, grey = (edit(image=png(Image.new(*form)), **fields) for form in (("I;16", (8, 8), 32768), ("L", (8, 8), 128)))
    assert grey_levels(decoded(deep.data[0].b64_json), decoded(grey.data[0].b64_json)) == 0


def test_videos(server, tiny, tmp_path):
    with Omni(tiny["wan_ti2v"]) as omni:
        omni.generate(ask("wan", 3, 2, image=noise_picture(0)))[0].outputs[0].save_video(tmp_path / "expected.mp4")
    expected, videos = frames_of((tmp_path / "expected.mp4").read_bytes()), server.client.videos
    job = videos.create_and_poll(input_reference=png(noise_picture(0)), **CLIP)
    assert job.status == "completed"
    assert job.progress == 100
    assert job.size == "16x16"
    assert job.seed == 3
    assert job.generator_device == "host"
    assert grey_levels(frames_of(videos.download_content(job.id).read()), expected) <= 2
    form = {
        "prompt": "a cat",
        "size": "16x16",
        **CLIP["extra_body"],
        "image_reference": json.dumps({"image_url": data_url(noise_picture(0))}),
    }
    direct = server.http.post("/v1/videos/sync", data=form)
    assert direct.headers["x-seed"] == "3"
    assert grey_levels(frames_of(direct.content), expected) <= 2

    ids = [job.id, *(videos.create(**CLIP).id for _ in range(4))]
    assert [one.id for one in videos.list(limit=2, order="asc") if one.id in ids] == ids
    assert [videos.delete(one.id).id for one in videos.list(limit=2) if one.id in ids] == ids[::-1]  # while paging
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


CHAT, PICTURE = {"model": "llama", "messages": user("Hi")}, {"prompt": "a", **FAST}
VIDEO = {**PICTURE, "size": "16x16", "num_frames": 5}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat/completions", {**CHAT, "tools": [{"type": "function"}]}, 400, "tools.0.function"),
        ("chat/completions", {**CHAT, "response_format": {"type": "yaml"}}, 400, "response_format"),
        ("chat/completions", {**CHAT, "on_error": "return"}, 400, "on_error"),
        ("chat/completions", {**CHAT, "stream_options": {"include_usage": True}}, 400, "stream_options"),
        ("chat/completions", {**CHAT, "stream": True, "max_tokens": 999}, 400, "would do"),
        ("chat/completions", {**CHAT, "n": 17}, 400, "--max-n"),
        ("chat/completions", {**CHAT, "messages": user("\ud800")}, 400, "Unicode"),
        ("chat/completions", {**CHAT, "model": "gpt"}, 404, "no model named 'gpt'"),
        ("chat/completions", {**CHAT, "model": "wan"}, 400, "does not serve this route"),
        ("embeddings", {"input": [[57668, 53901]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": "a", "dimensions": 65}, 400, "dimensions"),
        ("embeddings", {"input": []}, 400, "0 items"),
        ("embeddings", {"input": ["a"] * 301}, 400, "--max-items"),
        ("embeddings", {"input": "a" * 10**6}, 413, "--max-body-size"),
        ("images/generations", {**PICTURE, "size": "128x128"}, 400, "--max-generated-image-size"),
        ("images/generations", {"prompt": "a"}, 400, "50 is over this server's limit of 8"),
        ("images/generations", {**PICTURE, "size": "20x16"}, 400, "use width 16 or 24"),
        ("images/generations", {**PICTURE, "stream": True}, 400, "stream"),
        ("images/generations", {**PICTURE, "quality": "best"}, 400, "quality"),
        ("images/generations", {**PICTURE, "lora": {"name": "a", "path": "a.safetensors"}}, 400, "can name no file"),
        ("images/edits", PICTURE, 400, "an edit needs one"),
        ("images/edits", {**PICTURE, "image": "data:image/png;base64,AAAA"}, 400, "not a picture"),
        ("videos", {**VIDEO, "num_frames": 13}, 400, "--max-num-frames"),
        ("videos", {**VIDEO, "num_frames": 8}, 400, "use num_frames 5 or 9"),
        ("videos", {**VIDEO, "n": 2}, 400, "one video"),
        ("nothing", {}, 404, "Not Found"),
    ],
)
def test_refusals_name_their_cause(server, path, body, status, cause):
    reply = server.http.post(f"/v1/{path}", content=json.dumps(body), headers={"content-type": "application/json"})
    assert reply.status_code == status, reply.text
    assert cause in reply.json()["error"]["message"], reply.text
    assert reply.headers["x-request-id"]


@pytest.mark.parametrize("field", ["image", "mask", "url", "input_reference", "control_image"])
def test_a_request_can_name_no_file_and_no_address(server, field, tmp_path):
    noise_picture(0).save(path := tmp_path / "secret.png")
    for value in (str(path), path.as_uri(), f"{server.url}/docs"):
        for route in ("images/generations", "images/edits", "videos"):
            reply = server.http.post(
                f"/v1/{route}", json={**PICTURE, "image": data_url(noise_picture(0)), field: value}
            )
            assert "opens no file or address" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("application/json", b"{"),
        ("application/json", b"[" * 10**5),
        ("application/json", b"\xff"),
        ("text/plain", b"{}"),
        ("multipart/form-data", b"x"),
        ("multipart/form-data; boundary=b", b"--b\r\nbroken"),
    ],
    ids=range(6),
)
def test_a_malformed_body(server, kind, content):
    assert server.http.post("/v1/images/edits", content=content, headers={"content-type": kind}).status_code == 400


def test_a_body_of_unstated_length_is_limited_too(server):
    chunks = (b" " * 10**5 for _ in range(11))
    assert (
        server.http.post("/v1/embeddings", content=chunks, headers={"content-type": "application/json"}).status_code
        == 413
    )


@pytest.mark.slow
def test_schemathesis_finds_no_5xx(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    valid = {"/v1/chat/completions": CHAT, "/v1/completions": {"prompt": "a"}, "/v1/embeddings": {"input": "a"}}
    statuses = set()

    @settings(max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def fuzz(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        replies = [case.call(base_url=server.url, headers={"Authorization": "Bearer s3cret"})]
        if isinstance(case.body, dict) and case.media_type == "application/json":  # one field at a time goes deeper
            base = valid.get(operation.path, PICTURE)
            for name, value in list(case.body.items())[:3]:
                replies.append(server.http.post(operation.path, json=base | {name: value}))
        statuses.update(reply.status_code for reply in replies)
        assert all(reply.status_code < 500 for reply in replies), [reply.text for reply in replies]

    for operation in (found.ok() for found in schema.get_all_operations()):
        fuzz(operation, schemathesis.GenerationMode.POSITIVE)
    # Schemathesis raises when it checks a wrong body that has an upload, so those bodies get texts in their place.
    page = server.http.get("/openapi.json").text.replace('"format":"binary",', "")
    without_uploads = schemathesis.openapi.from_dict(json.loads(page))
    for operation in (found.ok() for found in without_uploads.get_all_operations()):
        if operation.body:
            fuzz(operation, schemathesis.GenerationMode.NEGATIVE)
    assert {200, 400, 404} <= statuses


@pytest.mark.slow
def test_a_lora_by_name_in_a_form(tiny, tmp_path):
    adapters = f"ink={save_lora(stock(tiny['sd']), tmp_path / 'a.safetensors', 0)}"
    lora, picture = {"name": "ink", "scale": 0.5}, noise_picture(0)
    with Omni(tiny["sd"], lora_modules=adapters) as omni:
        [expected] = omni.generate(ask("sd", 1, 2, image=picture, lora=lora, extra_params={"eta": 0.5}))
    with Server({"sd": tiny["sd"]}, "--lora-modules", adapters, "--distributed-executor-backend", "inline") as server:
        for form in (lora, json.dumps(lora)):
            extra = {"seed": 1, "lora": form, "extra_params": {"eta": 0.5}, **FAST}
            reply = server.client.images.edit(image=png(picture), prompt="a cat", extra_body=extra)
            assert grey_levels(decoded(reply.data[0].b64_json), expected.images[0]) <= 1


def test_sigterm_to_the_server_and_its_worker_lets_a_request_finish(server):
    """It ends the shared server, so it is the last test to use that."""
    [worker] = server.workers()
    with ThreadPoolExecutor(1) as pool, suspended(worker):
        draining = pool.submit(server.http.post, "/v1/images/generations", json=PICTURE)
        server.wait_for("running", "sd", 1)
        worker.terminate()  # as a service manager would
        server.process.terminate()
    assert draining.result().status_code == 200
    assert server.process.wait(30) == 0
    assert is_gone(worker)
