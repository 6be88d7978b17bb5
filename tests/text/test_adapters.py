"""Each request of a batch gets what peft gives with its own LoRA adapters."""

import asyncio
import shutil

import openai
import peft
import pytest
import torch

from omni_core import AsyncOmni, InvalidRequestError, Omni, SetupError
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import OpenEngine
from support.serving import in_process
from support.texts import Stock, edit_json, user

CONFIGS = {
    "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "b": {"r": 8, "use_rslora": True, "target_modules": "all-linear", "rank_pattern": {"down_proj": 2}},
    "c": {"r": 2, "target_modules": ["up_proj", "lm_head"], "alpha_pattern": {"lm_head": 3}},
}
REPLY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
TEXT = "A prompt that is long enough to fill some pages of the cache."
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(model, folder, seed=0, **config):
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(Stock(model).model, peft.LoraConfig(init_lora_weights=False, **config))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def pefts_tokens(model, adapters, **scales):
    stock = Stock(model)
    for name in scales:
        stock.model.load_adapter(adapters[name], adapter_name=name)
    for layer in stock.model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_adapter(list(scales))
            for name, scale in scales.items():
                layer.set_scale(name, scale)
    return stock.tokens(TEXT, 8, eos_token_id=-1)


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    return {name: save_adapter(llama, tmp_path_factory.mktemp(name), **config) for name, config in CONFIGS.items()}


@pytest.fixture(scope="module")
def cases(llama, adapters):
    """Each value of `lora`, with peft's tokens."""
    scales = [{}, {"a": 1}, {"b": 1}, {"c": 1}, {"a": -0.5, "b": 0.25}]
    expected = [pefts_tokens(llama, adapters, **each) for each in scales]
    assert len({tuple(tokens) for tokens in expected}) == len(scales)
    loras = [[{"name": name, "scale": scale} for name, scale in each.items()] for each in scales]
    return [{"messages": user(TEXT), "lora": lora} for lora in loras], expected


def test_one_batch_and_one_graph_and_no_cached_page_of_another_adapter(llama, adapters, cases, load, platform):
    requests, expected = cases
    omni = load(llama, lora_modules=adapters, max_num_seqs=8)
    for is_cached in (False, True):
        if platform == "sim":
            torch.sim.reset_counters()
        results = omni.chat(requests, **REPLY)
        assert [result.token_ids for result in results] == expected
        assert [result.outputs[0].cached_tokens > 0 for result in results] == [is_cached] * 5
    assert set(results[0].fast_paths.values()) == {"on"}
    assert platform == "cpu" or torch.sim.counters().graph_launches == 7
    with pytest.raises(InvalidRequestError, match="no LoRA named 'd'; lora_modules has: a, b, c"):
        omni.chat(TEXT, lora="d")


def test_on_two_stages(llama, adapters, cases):
    requests, expected = cases
    with OpenEngine(llama, stages=2, platform="cpu", lora_modules=adapters) as opened:
        ids = opened.engine.add(requests, **REPLY)
        results = drain(opened.engine)
    assert [results[each].token_ids for each in ids] == expected


@pytest.mark.parametrize(("kind", "changes"), [("gpt2", {"head_dim": None}), ("bloom", {"head_dim": None})])
def test_other_layers_and_the_plain_path(kind, changes, tmp_path):
    model = save_language_model(kind, tmp_path / "model", **changes)
    adapters = {"a": save_adapter(model, tmp_path / "a", target_modules="all-linear")}
    with Omni(model, platform="cpu", lora_modules=adapters) as omni:
        results = omni.chat([{"messages": user(TEXT), "lora": lora} for lora in ("a", None)], **REPLY)
    assert [each.token_ids for each in results] == [pefts_tokens(model, adapters, a=1), pefts_tokens(model, adapters)]
    assert (results[0].fast_paths["packed batches"] == "on") == (kind == "gpt2")


def test_a_digest_stands_for_the_adapter_and_is_the_same_on_another_device(llama, adapters, cases):
    requests, expected = cases
    digests = []
    for platform, names in (("cpu", "ab"), ("sim", "ab"), ("cpu", "a")):
        chosen = {name: adapters[name] for name in names}
        with Omni(llama, platform=platform, bit_exact=True, lora_modules=chosen, max_num_seqs=2) as omni:
            results = omni.chat(requests[:2], logprobs=True, **REPLY)
        assert [result.token_ids for result in results] == expected[:2]
        digests.append([result.digest for result in results])
    assert digests[0] == digests[1]
    assert digests[0][1].split(":")[1] != digests[2][1].split(":")[1]


def test_an_adapters_folder_loads_as_a_model_with_its_own_chat_template(llama, adapters, cases, tmp_path):
    with Omni(adapters["a"], platform="cpu") as omni:
        assert omni.chat(TEXT, **REPLY)[0].token_ids == cases[1][1]
    folder = shutil.copytree(adapters["a"], tmp_path / "a")
    tokenizer = Stock(llama).tokenizer
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    with Omni(folder, platform="cpu") as omni:
        assert omni.chat("four", **REPLY)[0].outputs[0].prompt_tokens == 4
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/no/such/model")
    with pytest.raises(SetupError, match="adapter for /no/such/model, which is not there"):
        Omni(folder)


def test_over_http_an_adapters_name_is_a_models(llama, adapters):
    async def run():
        async with AsyncOmni(llama, platform="cpu", lora_modules=adapters) as omni, in_process({"base": omni}) as http:
            client = openai.AsyncOpenAI(api_key="none", base_url="http://in-process/v1", http_client=http)
            assert [model.id async for model in client.models.list()] == ["base", "a", "b", "c"]
            fields = {"messages": user(TEXT), "max_tokens": 8, "temperature": 0}
            texts = set()
            for model, lora in (("base", None), ("b", "b")):
                reply = await client.chat.completions.create(model=model, **fields)
                [expected] = await omni.chat(fields, lora=lora)
                assert (reply.model, reply.choices[0].message.content) == (model, expected.text)
                texts.add(expected.text)
            assert len(texts) == 2
            with pytest.raises(openai.BadRequestError, match="names an adapter already"):
                await client.chat.completions.create(model="a", extra_body={"lora": "b"}, **fields)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("config", "edits", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, {}, "not a linear layer"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"r": 3}, "does not fit this model"),
        ({}, {"target_modules": ["q_proj"]}, "no place for"),
        ({}, {"target_modules": ["q_proj", "v_proj", "k_proj"]}, "missing"),
    ],
)
def test_an_adapter_that_cannot_be_switched_is_refused(config, edits, cause, llama, tmp_path):
    save_adapter(llama, tmp_path, **config)
    edit_json(tmp_path / "adapter_config.json", **edits)
    with pytest.raises(SetupError, match=cause):
        Omni(llama, platform="cpu", lora_modules={"x": str(tmp_path)})
