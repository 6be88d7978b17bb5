"""One server, set up by a TOML file, with a model of each kind that applications use besides plain chat."""

import base64
import json
import re
import signal
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies as st

from omni_core import Omni
from omni_core.cli import main
from omni_core.sdk import resolve_settings
from omni_server.loading import load_models, service_awaiting
from omni_server.served_models import served_models
from omni_server.settings import ServerSettings
from omni_transformers.tiny import save_classifier, save_vision_model, save_whisper
from support.pictures import noise_picture
from support.serving import ThreadServer, data_url
from support.speech import StockWhisper, audio_file, tone
from support.texts import user

pytestmark = pytest.mark.xdist_group("applications")
ORIGIN = "http://localhost:3000"
CONFIG = """
allowed_origins = ["{origin}/"]
truncate_inputs = true
distributed_executor_backend = "inline"
[models.chat]
model = "{llama}"
max_model_len = 128
request_defaults = {{ temperature = 0, max_tokens = 3, ignore_eos = true }}
[models.vision]
model = "{vision}"
[models.embed]
model = "{bert}"
[models.rerank]
model = "{rerank}"
truncate_inputs = false
[models.classify]
model = "{classify}"
[models.speech]
model = "{speech}"
"""
CHAT = {"model": "chat", "messages": user("Hi")}


@pytest.fixture(scope="module")
def folders(llama, bert, tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "llama": llama,
        "bert": bert,
        "vision": save_vision_model("llava", new("vision")),
        "rerank": save_classifier("bert", new("rerank"), num_labels=1),
        "classify": save_classifier("bert", new("classify"), id2label={0: "bad", 1: "good"}),
        "speech": save_whisper(new("speech")),
    }


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.toml"
    config.write_text(CONFIG.format(origin=ORIGIN, **folders))
    given = {"config": config}
    settings = resolve_settings(given).section(ServerSettings)
    models = served_models([], given)
    service = service_awaiting(models, settings)
    with ExitStack() as stack:
        for loaded in load_models(models, given, service, stack):
            service.add(loaded)
        yield stack.enter_context(ThreadServer(service))


def test_rerank_and_classify(server, folders):
    documents = ["one", "and two", "three of them"]
    with Omni(folders["rerank"]) as offline:
        scores = [result.score for result in offline.rerank("q", documents)]
    body = {"query": "q", "documents": [documents[0], {"text": documents[1]}, documents[2]], "top_n": 2}
    ranked = server.client.post("/rerank", body=body, cast_to=object)["results"]
    best = np.argsort(scores)[::-1][:2].tolist()
    assert [(item["index"], item["document"]["text"]) for item in ranked] == [(at, documents[at]) for at in best]
    np.testing.assert_allclose([item["relevance_score"] for item in ranked], [scores[at] for at in best], atol=1e-5)

    reply = server.client.post(f"{server.url}/classify", body={"model": "classify", "input": documents}, cast_to=object)
    for item in reply["data"]:
        assert item["label"] == ["bad", "good"][np.argmax(item["probs"])]
        assert sum(item["probs"]) == pytest.approx(1)


def test_transcription_in_each_format(server, folders):
    def transcribe(**options):
        return server.client.audio.transcriptions.create(model="speech", file=("a.wav", audio_file(tone(2))), **options)

    text = StockWhisper(folders["speech"]).text(tone(2))
    assert transcribe(temperature=0).text == text
    assert transcribe(response_format="text") == text + "\n"
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.model_dump())
    assert (verbose.text, verbose.duration) == (text, 2)
    assert re.match(r"1\n00:00:0\d,\d{3} --> ", transcribe(response_format="srt"))
    assert re.match(r"WEBVTT\n\n00:00:0\d\.\d{3} --> ", transcribe(response_format="vtt"))
    for options in ({"timestamp_granularities": ["word"]}, {"stream": True}, {"extra_body": {"audio": "a.wav"}}):
        with pytest.raises(openai.BadRequestError):
            transcribe(**options)


@pytest.mark.parametrize("file_format", ["json", "text"])
def test_a_cut_transcript_says_so_in_a_header(server, file_format):
    form = {"response_format": file_format, "chunking_strategy": "auto"}
    reply = server.http.post("/v1/audio/transcriptions", data=form, files={"file": audio_file(tone(0.5))})
    assert "cut short" in reply.headers["x-warnings"]


def test_coheres_route_cuts_a_long_document_and_scores_from_0_to_1(server):
    reply = server.http.post("/v2/rerank", json={"query": "q", "documents": ["a", "b" * 999]})
    assert [0 <= item["relevance_score"] <= 1 for item in reply.json()["results"]] == [True, True]


def test_a_picture_in_a_chat_and_in_a_response(server):
    url = data_url(noise_picture(0))
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "a"}]
    chat = server.client.chat.completions.create(model="vision", messages=user(parts), max_tokens=4, temperature=0)
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "a"}]
    response = server.client.responses.create(model="vision", input=user(parts), max_output_tokens=4, temperature=0)
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens > 16


def test_tokenize_counts_what_the_model_reads_even_past_its_limit(server):
    def tokenize(**body):
        return server.client.post(f"{server.url}/tokenize", body=body, cast_to=object)

    assert tokenize(**CHAT)["count"] == server.client.chat.completions.create(**CHAT).usage.prompt_tokens
    counted = tokenize(model="chat", prompt="a" * 999, return_token_strs=True)
    assert (counted["count"], counted["max_model_len"], set(counted["token_strs"])) == (999, 128, {"a"})
    assert [tokenize(model="rerank", prompt="a", add_special_tokens=add)["count"] for add in (True, False)] == [3, 1]


def test_echo_whole_and_streamed(server):
    request = {"model": "chat", "prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 1}
    [choice] = server.client.completions.create(**request).choices
    logprobs = choice.logprobs
    assert choice.text.startswith("abc")
    assert (logprobs.tokens[:3], logprobs.text_offset) == (["a", "b", "c"], [0, 1, 2, 3])
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert all(value < 0 for value in logprobs.token_logprobs[1:])
    [first, _] = server.client.completions.create(**request, stream=True)
    assert first.choices[0].logprobs == logprobs


def test_each_model_has_its_own_settings_and_defaults_and_hints_are_accepted(server):
    hints = {"prompt_cache_retention": "24h", "reasoning_effort": "low", "enable_thinking": False, "min_tokens": 1}
    lengths = [
        server.client.chat.completions.create(**CHAT, extra_body=extra).usage.completion_tokens
        for extra in (hints, {"max_completion_tokens": 5}, {"max_tokens": -1})
    ]
    assert lengths == [3, 5, 128 - 20]
    reply = server.client.embeddings.create(model="embed", input=["a", "b" * 999], dimensions=8)
    assert [len(item.embedding) for item in reply.data] == [8, 8]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "chat", "messages": user("a" * 200)}),
        ("/v1/responses", {"model": "chat", "input": "a" * 99999, "stream": True}),
        ("/v1/rerank", {"query": "q", "documents": ["a", "b" * 999]}),
    ],
)
def test_an_overflow_has_openais_code_and_words(server, path, body):
    error = server.http.post(path, json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert re.search("maximum context length is (128|256) tokens", error["message"])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/audio/transcriptions", {"file": __file__}, "opens no file or address"),
        ("/v1/audio/transcriptions", {}, "takes its input as file"),
        (
            "/v1/chat/completions",
            {"model": "vision", "messages": user([{"type": "image", "image": __file__}])},
            "data URL",
        ),
        (
            "/v1/chat/completions",
            CHAT | {"guided_json": {"type": "nothing"}, "ignore_eos": False},
            "cannot be compiled",
        ),
        ("/v1/responses", {"model": "chat", "input": "a", "previous_response_id": "b"}, "stores nothing"),
        ("/v1/responses", {"model": "chat", "input": "a", "tools": [{"type": "computer"}]}, "not 'computer'"),
        ("/v1/responses", {"model": "chat", "input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ("/v1/rerank", {"query": "q", "documents": ["a", 1]}, "documents[1]"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/tokenize", {"model": "embed", "messages": user("a")}, "no chat template"),
    ],
    ids=range(10),
)
def test_refusals_name_their_cause(server, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_metrics_by_model(server):
    names = ("time_to_first_token_seconds", "time_per_output_token_seconds", "queue_seconds")
    server.client.chat.completions.create(**CHAT)
    before = [server.metric(f"{name}_count", "chat") for name in names]
    server.client.chat.completions.create(**CHAT)
    assert [server.metric(f"{name}_count", "chat") - 1 for name in names] == before
    assert 0 < server.metric("queue_seconds_sum", "chat") < server.metric("time_to_first_token_seconds_sum", "chat")
    assert server.count("model_requests", model="chat", route="/v1/chat/completions", status=200) >= 2
    assert server.count("tokens", model="chat", kind="cached") >= 16
    assert server.metric("kv_cache_usage", "chat") == server.metric("preemptions_total", "chat") == 0


def test_cors_is_for_the_named_origins_only(server):
    def preflight(origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return server.http.options("/v1/responses", headers=asking).headers.get("access-control-allow-origin")

    assert [preflight(origin) for origin in (ORIGIN, "http://localhost:3001")] == [ORIGIN, None]
    refusal = server.http.post("/v1/responses", json={}, headers={"origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (400, ORIGIN)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("[models.typo]\nmax_model_len = 8", "models.typo: no served model has this name"),
        ("[models.b]\nport = 1", "models.b: port belongs to the whole server"),
        ("[models.b]\nmax_model_length = 8", "models.b: unknown setting"),
        ("[models.a.request_defaults]\ndimensions = 0", "a: request_defaults: dimensions"),
        ("[models.b]\nmax_model_len = 999", "b: max_model_len is 999"),
    ],
    ids=range(5),
)
def test_an_error_at_start_up_names_its_model(bert, tmp_path, monkeypatch, capsys, caplog, table, cause):
    config = tmp_path / "serve.toml"
    config.write_text(f'distributed_executor_backend = "inline"\nport = 0\n{table}')
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)  # this process keeps its own handlers
    arguments = ["omni", "serve", bert, bert, "--served-model-name", "a,b", "--config", config]
    monkeypatch.setattr("sys.argv", list(map(str, arguments)))
    with pytest.raises(SystemExit, match="2"):
        main()
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert "loading" not in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_5xx(server):
    """Each generated field is also sent alone, beside a valid body, which goes deeper."""
    valid = {
        "/v1/chat/completions": CHAT | {"ignore_eos": False},
        "/v1/completions": {"model": "chat", "prompt": "a"},
        "/v1/responses": {"model": "chat", "input": "a", "ignore_eos": False},
        "/tokenize": CHAT,
        "/detokenize": {"model": "chat", "tokens": [5]},
        "/v1/embeddings": {"input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/classify": {"model": "classify", "input": "a"},
        "/v1/audio/transcriptions": {
            "file": "data:audio/wav;base64," + base64.b64encode(audio_file(tone(0.1))).decode()
        },
    }
    page = (
        server.http.get("/openapi.json")
        .text.replace('"format":"binary",', "")
        .replace("multipart/form-data", "application/json")
    )
    statuses = set()

    @settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def fuzz(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        replies = [case.call(base_url=server.url)]
        if isinstance(case.body, dict):
            for name, value in case.body.items():
                content = json.dumps(valid[operation.path] | {name: value})
                replies.append(
                    server.http.post(operation.path, content=content, headers={"content-type": "application/json"})
                )
        statuses.update(reply.status_code for reply in replies)
        assert all(reply.status_code < 500 for reply in replies), [reply.text for reply in replies]

    schema = schemathesis.openapi.from_dict(json.loads(page))
    for path in valid:
        for mode in schemathesis.GenerationMode:
            fuzz(schema[path]["POST"], mode)
    assert {200, 400} <= statuses
