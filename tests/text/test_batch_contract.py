"""A call gives one outcome for each input, and refuses what it cannot honour."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import ChatRequest, InvalidRequestError, Omni, SetupError
from support.texts import user

FIELDS = {"max_tokens": 3, "temperature": 0}


def test_split_and_retry_gives_one_outcome_for_each_input(load, llama):
    omni = load(llama)
    too_long = {4, 17, 31}
    conversations = [user(f"{index} " * (200 if index in too_long else 2)) for index in range(32)]

    def run(batch):
        try:
            return omni.chat(batch, **FIELDS)
        except InvalidRequestError as error:
            assert not omni.engine.has_unfinished()
            assert len(batch[error.index][0]["content"]) > 256  # noqa: PT017
            if len(batch) == 1:
                return [error]
            middle = len(batch) // 2
            return run(batch[:middle]) + run(batch[middle:])

    outcomes = run(conversations)
    returned = omni.chat(conversations, on_error="return", **FIELDS)
    assert len(outcomes) == len(returned) == 32
    for index, (conversation, outcome, result) in enumerate(zip(conversations, outcomes, returned, strict=True)):
        if index in too_long:
            assert "the model reads 256" in str(outcome)
            assert result.finish_reason == "rejected"
            assert result.error.index == index
        else:
            assert outcome.request.messages == conversation
            assert outcome.token_ids == result.token_ids == omni.chat(conversation, **FIELDS)[0].token_ids


def test_an_interrupted_call_keeps_what_had_finished(load, llama):
    def interrupt(step):
        if step.done == 20:
            raise KeyboardInterrupt

    omni = load(llama)
    with pytest.raises(KeyboardInterrupt) as stopped:
        omni.chat([{"prompt": "a", "max_tokens": 2}, {"prompt": "b"}], on_progress=interrupt, ignore_eos=True)
    assert [result.finish_reason for result in stopped.value.results] == ["length", "abort"]
    assert not omni.engine.has_unfinished()
    assert len(omni.chat("a", **FIELDS)[0].token_ids) == 3


def test_threads_get_their_own_replies(load, llama):
    omni = load(llama)
    texts = [f"text {index}" for index in range(12)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda text: omni.chat(text, **FIELDS)[0].token_ids, texts))
    assert replies == [result.token_ids for result in omni.chat(texts, **FIELDS)]


@pytest.fixture(scope="module")
def omni(llama):
    with Omni(llama, platform="cpu") as omni:
        yield omni


def test_every_form_of_input(omni):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    inputs = ["Hi", user("Hi"), parts, {"messages": user("Hi")}, {"prompt": "<s>user:Hi</s><s>assistant:"}]
    results = omni.chat([*inputs, ChatRequest(messages=user("Hi"))], **FIELDS)
    assert len({tuple(result.token_ids) for result in results}) == 1
    assert len(omni.chat(ChatRequest(prompt="a", max_tokens=2), **FIELDS)[0].token_ids) == 2
    assert omni.chat([]) == []
    [full] = omni.chat({"prompt": "a" * 250}, ignore_eos=True)
    assert len(full.token_ids) == 6
    assert full.finish_reason == "length"


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({}, "either messages or a prompt"),
        ({"prompt": "a", "messages": user("a")}, "either messages or a prompt"),
        ([], "messages"),
        (7, "takes ChatRequest"),
        ([{"content": "a"}], "messages.0 needs a role"),
        ([{"role": "user"}], "needs text"),
        (user("\ud800"), "not valid Unicode"),
        (user([{"type": "image_url"}]), "text only"),
        ({"prompt": [259]}, "token id 259"),
        ({"prompt": "a", "logit_bias": {-1: 1}}, "token id -1"),
        ({"prompt": "a", "max_tokens": 256}, "max_tokens=255 would do"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a", "stop": ""}, "stop"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "generator_device": "cuda-h100"}, "cannot sample tokens"),
        ({"messages": user("a"), "chat_template_kwargs": {"persona": "pirate"}}, "takes no 'persona'"),
        ({"messages": user("a"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "takes no 'chat_template'"),
    ],
)
def test_refusals(item, cause, omni):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        omni.chat(["fine", item])
    assert refusal.value.index == 1
    assert not omni.engine.has_unfinished()


def test_the_wrong_kind_of_call(omni):
    with pytest.raises(InvalidRequestError, match="takes ChatRequest, not EmbedRequest"):
        omni.embed("a")


def test_models_that_would_load_wrongly(llama, bert, tmp_path):
    def refused(folder, cause, **settings):
        with pytest.raises(SetupError, match=cause):
            Omni(folder, platform="cpu", **settings)

    refused(llama, "reads 256 tokens at most", max_model_len=257)
    refused(shutil.copytree(bert, tmp_path / "bert", ignore=lambda *_: ["modules.json"]), "not a language model")
    folder = shutil.copytree(llama, tmp_path / "llama")
    weights = load_file(llama / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "norm" not in name}, folder / "model.safetensors")
    refused(folder, "would be random")
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    refused(folder, "allow_pickle")
    Omni(folder, platform="cpu", allow_pickle=True).close()
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    refused(folder, "trust_remote_code", allow_pickle=True)
