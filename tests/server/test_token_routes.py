"""Token ids, prompt logprobs and the tokenizer's routes, as evaluation harnesses and trainers use them."""

import asyncio
import json

import pytest
import torch

from omni_core import AsyncOmni
from support.serving import in_process
from support.texts import Stock, user

pytestmark = pytest.mark.xdist_group("token_routes")
TEXT = "A prompt of some pages, é, that is read in chunks."
REPLY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def stock(llama):
    return Stock(llama)


@pytest.fixture(scope="module")
def call(llama):
    async def send(path, body):
        async with in_process({"chat": omni}) as http:
            return await (http.get(path) if body is None else http.post(path, json=body))

    with AsyncOmni(llama, platform="cpu", max_num_batched_tokens=24) as omni:
        yield lambda path, body=None: asyncio.run(send(path, body))


def assert_scored_like_stock(places, ids, stock, num_alternatives):
    table = stock.model(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert places[0] is None
    for place, token, row in zip(places[1:], ids[1:], table[:-1], strict=True):
        ranks = {str(other): rank for rank, other in enumerate(row.topk(num_alternatives).indices.tolist(), start=1)}
        assert {name: entry["rank"] for name, entry in place.items()} == {str(token): None} | ranks
        assert all(entry["logprob"] == pytest.approx(row[int(name)].item(), abs=1e-4) for name, entry in place.items())


def test_a_completion_has_its_ids_and_its_prompts_logprobs(call, stock):
    [plain] = call(COMPLETIONS, {"prompt": TEXT, **REPLY}).json()["choices"]  # this also fills the prefix cache
    assert not plain.keys() & {"token_ids", "prompt_token_ids", "prompt_logprobs"}
    body = {"prompt": [TEXT, "Hi"], "return_token_ids": True, "prompt_logprobs": 2, **REPLY}
    choices = call(COMPLETIONS, body).json()["choices"]
    assert (choices[0]["text"], choices[0]["logprobs"]) == (plain["text"], None)
    for choice, text in zip(choices, body["prompt"], strict=True):
        ids = stock.tokenizer.encode(text)
        expected = stock.model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False, eos_token_id=-1)
        assert choice["prompt_token_ids"] + choice["token_ids"] == expected[0].tolist()
        assert_scored_like_stock(choice["prompt_logprobs"], ids, stock, 2)


def test_a_chat_has_those_of_its_prompt_once(call, stock):
    reply = call(CHAT, {"messages": user("Hi"), "n": 2, "return_token_ids": True, "prompt_logprobs": 0, **REPLY}).json()
    assert reply["prompt_token_ids"] == stock.prompt("Hi")
    assert [choice["token_ids"] for choice in reply["choices"]] == [stock.tokens("Hi", 4, eos_token_id=-1)] * 2
    assert_scored_like_stock(reply["prompt_logprobs"], stock.prompt("Hi"), stock, 0)


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 3), (3, 1)])
def test_an_echo_and_prompt_logprobs_each_keep_their_own_count(logprobs, prompt_logprobs, call, stock):
    body = {"prompt": "Hello", "max_tokens": 0, "echo": True, "logprobs": logprobs, "return_tokens_as_token_ids": True}
    [alone] = call(COMPLETIONS, body).json()["choices"]
    [both] = call(COMPLETIONS, body | {"prompt_logprobs": prompt_logprobs}).json()["choices"]
    ids = stock.tokenizer.encode("Hello")
    assert (both["text"], both["logprobs"]) == (alone["text"], alone["logprobs"])
    assert both["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids]
    assert all(name.startswith("token_id:") for place in both["logprobs"]["top_logprobs"][1:] for name in place)
    assert_scored_like_stock(both["prompt_logprobs"], ids, stock, prompt_logprobs)


@pytest.mark.parametrize(("path", "given"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": user("Hi")})])
def test_a_stream_has_the_same_ids(path, given, call):
    body = given | REPLY | {"return_token_ids": True}
    whole = call(path, body).json()
    lines = call(path, body | {"stream": True}).text.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    streamed = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())]
    assert streamed == whole["choices"][0]["token_ids"]
    first, expected = ((each if path == CHAT else each["choices"][0]) for each in (chunks[0], whole))
    assert first["prompt_token_ids"] == expected["prompt_token_ids"]


def test_the_tokenizers_routes_stand_in_for_a_local_one(call, stock):
    info = call("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", stock.tokenizer.chat_template)
    tokens = call("/tokenize", {"prompt": f"{TEXT}</s>", "add_special_tokens": False}).json()["tokens"]
    assert tokens[-1] == stock.tokenizer.eos_token_id
    assert call("/detokenize", {"tokens": tokens}).json() == {"prompt": f"{TEXT}</s>"}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/detokenize", {"tokens": [5, -1]}, "tokens has the token id -1"),
        ("/detokenize", {"tokens": [2**70]}, "this model's run from 0 to 258"),
        ("/detokenize", {"tokens": ["5"]}, "tokens"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [5], "prompt": "a"}, "takes only model and tokens"),
        ("/tokenizer_info?model=other", None, "other"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1, "stream": True}, "a stream has no place"),
        (COMPLETIONS, {"prompt": ["a" * 90_000] * 64, "prompt_logprobs": 20}, "--max-total-logprobs"),
        ("/v1/responses", {"input": "a", "prompt_logprobs": 1}, "prompt_logprobs"),
        ("/v1/responses", {"input": "a", "return_token_ids": True}, "return_token_ids"),
    ],
    ids=range(10),
)
def test_refusals_name_their_cause(path, body, cause, call):
    reply = call(path, body)
    assert reply.status_code in (400, 404)
    assert cause in reply.json()["error"]["message"]
