"""What a client must not learn: the prompts of another key or user, and the server's paths."""

import asyncio
import json

import pytest

from omni_core import AsyncOmni, GenerationError, SetupError
from omni_core.sdk import resolve_settings
from omni_server.local_paths import PathFilter
from omni_server.settings import ServerSettings
from support.serving import in_process
from support.texts import user

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann", "bob"))
KEYS = {"api_key": ["ann", "bob"]}


@pytest.fixture(scope="module")
def chat(llama):
    with AsyncOmni(llama, platform="cpu") as omni:
        yield omni


def keys_in(**given):
    return [key.get_secret_value() for key in resolve_settings(given).section(ServerSettings).api_key]


def test_several_keys_from_each_source(monkeypatch, tmp_path):
    config = tmp_path / "serve.toml"
    config.write_text('api_key = ["a", "b"]')
    assert keys_in(config=config) == keys_in(api_key=["a", "b"]) == ["a", "b"]
    for variable, keys in [('["c", "d"]', ["c", "d"]), ("c,d", ["c,d"]), ("[c", ["[c"]), ("12", ["12"])]:
        monkeypatch.setenv("OMNI_API_KEY", variable)
        assert keys_in(config=config) == keys


@pytest.mark.parametrize(
    ("variable", "line"),
    [(None, '["secret", ""]'), (None, "[]"), (None, '" "'), ('["secret", ""]', '"a"'), ("[]", '"a"'), ("", '"secret"')],
)
def test_any_empty_key_is_an_error_that_shows_no_other(monkeypatch, tmp_path, variable, line):
    (tmp_path / "serve.toml").write_text(f"api_key = {line}")
    if variable is not None:
        monkeypatch.setenv("OMNI_API_KEY", variable)
    with pytest.raises(SetupError, match="api_key") as raised:
        keys_in(config=tmp_path / "serve.toml")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a" * 40, "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": user("b" * 40), "max_tokens": 1}),
        ("/v1/responses", {"input": "c" * 40, "max_output_tokens": 1}),
    ],
)
def test_prompts_are_shared_only_under_one_key_and_one_user(chat, path, body):
    async def scenario():
        async with in_process({"chat": chat}, **KEYS) as http:

            async def is_cached(headers, **fields):
                usage = (await http.post(path, json=body | fields, headers=headers)).json()["usage"]
                return usage.get("prompt_tokens_details", usage.get("input_tokens_details"))["cached_tokens"] > 0

            anns_salt = http.service.api_keys.client_of("Bearer ann").cache_salt("", None)
            scopes = [{}, {"user": "x"}, {"user": "y"}, {"user": 7}, {"safety_identifier": "x"}, {"cache_salt": "x"}]
            scopes += [{"user": "x", "cache_salt": "x"}, {"extra_body": {"user": "z"}}, {"cache_salt": anns_salt}]
            for headers in (ANN, BOB):
                for fields in scopes:
                    assert [await is_cached(headers, **fields) for _ in range(2)] == [False, True], fields
            refused = await http.post(path, json=body | {"cache_salt": ""}, headers=ANN)
            assert refused.json()["error"]["param"] == "cache_salt"
            assert (await http.post(path, json=body, headers={"Authorization": "Bearer eve"})).status_code == 401

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("cannot load {folder}: it is gone", "cannot load my model: it is gone"),
        ("{folder}/config.json, line 3", "config.json, line 3"),
        ("No such file: '/usr/my files/a.bin'", "No such file: 'a.bin'"),
        ("see file:///tmp/x/y.so (in /usr/lib/z)", "see file://y.so (in z)"),
        ("/v1/completions takes #/usr/a, org/tmp/b and </think>", None),
    ],
)
def test_a_path_in_a_message_is_shortened(tmp_path, message, shown):
    folder = tmp_path / "my model"
    folder.mkdir()
    assert PathFilter([{"lora": [folder]}])(message.format(folder=folder)) == (shown or message)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses"])
@pytest.mark.parametrize("streams", [False, True])
def test_an_error_holds_no_path(chat, llama, monkeypatch, path, streams):
    generate = chat.generate

    async def fail_late(*arguments, **keywords):
        await generate(*arguments, **keywords)
        raise GenerationError(f"cannot read {llama}/model.safetensors")

    async def scenario():
        async with in_process({"chat": chat}) as http:
            body = {"prompt" if path == "/v1/completions" else "input": "a", "max_tokens": 1, "stream": streams}
            return (await http.post(path, json=body)).text

    monkeypatch.setattr(chat, "generate", fail_late)
    text = asyncio.run(scenario())
    assert json.dumps("cannot read model.safetensors") in text
    assert str(llama.parent) not in text
