"""Encoder-decoder models, against `generate`."""

import asyncio
import json

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers

from omni_core import AsyncOmni, ContextLengthError, InvalidRequestError, Omni, SetupError
from omni_transformers.output.detokenizer import Detokenizer, TokenDecoder
from omni_transformers.tiny import save_encoder_decoder
from support.serving import in_process
from support.texts import edit_json, user

pytestmark = pytest.mark.xdist_group("tasks/encoder_decoders")
TEXTS = ["A river", "The sea is wide, and a little cold in the spring.", "No", "x" * 70]
PAGED = "paged attention for an encoder-decoder"


def stock_tokens(folder, text, **options):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(ids, **options)[0, 1:].tolist()


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return save_encoder_decoder("bart", tmp_path_factory.mktemp("bart"))


@pytest.fixture(scope="module")
def searching(tmp_path_factory):
    folder = save_encoder_decoder("bart", tmp_path_factory.mktemp("searching"))
    rules = {"no_repeat_ngram_size": 2, "min_length": 4, "max_length": 9, "length_penalty": 2.0}
    edit_json(folder / "generation_config.json", num_beams=3, _from_model_config=False, **rules)
    return folder


@pytest.fixture(scope="module")
def omni(bart):
    with Omni(bart, platform="cpu") as omni:
        yield omni


@pytest.mark.parametrize(
    ("model_type", "is_paged"),
    [("bart", True), ("t5", True), ("marian", True), ("led", False)],
)
def test_replies_that_join_at_different_steps_are_stocks(model_type, is_paged, load, tmp_path):
    changes = {"marian": {"decoder_vocab_size": 259}, "led": {"attention_window": 8}}.get(model_type, {})
    folder = save_encoder_decoder(model_type, tmp_path, **changes)
    lengths = [3, 20, 7, 5]
    requests = [{"prompt": text, "max_tokens": count} for text, count in zip(TEXTS, lengths, strict=True)]
    results = load(folder, max_num_seqs=2).generate(requests)
    for result, text, count in zip(results, TEXTS, lengths, strict=True):
        assert result.token_ids == stock_tokens(folder, text, max_new_tokens=count)
    assert (results[0].fast_paths[PAGED] == "on") == is_paged


def test_a_model_that_asks_for_beams_gets_them_beside_a_reply_that_samples(searching, load):
    omni = load(searching)
    sampled = {"prompt": "A", "temperature": 1, "seed": 1}
    *searched, other = omni.generate([*({"prompt": text, "logprobs": True} for text in TEXTS), sampled])
    expected = [stock_tokens(searching, text) for text in TEXTS]
    assert [result.token_ids for result in searched] == expected
    assert expected != [stock_tokens(searching, text, num_beams=1) for text in TEXTS]
    assert [len(result.logprobs) for result in searched] == list(map(len, expected))
    assert "num_beams=3 is not applied, as temperature is set" in other.warnings[0]
    assert other.token_ids == omni.generate(sampled)[0].token_ids
    assert omni.chat("No", max_tokens=5)[0].token_ids == stock_tokens(searching, "No", max_new_tokens=5)


def test_logprobs_are_stocks(omni, bart):
    [result] = omni.chat(TEXTS[1], max_tokens=6, logprobs=True)
    source = transformers.AutoTokenizer.from_pretrained(bart)(TEXTS[1], return_tensors="pt").input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(bart)
    with torch.no_grad():
        logprobs = model(source, labels=torch.tensor([result.token_ids])).logits[0].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(logprobs[:-1], result.token_ids, strict=False)]
    assert [each.logprob for each in result.logprobs[:-1]] == pytest.approx(expected, abs=1e-4)
    assert result.outputs[0].prompt_tokens == source.shape[1]


def test_a_seed_gives_one_reply_on_both_devices_and_one_digest(omni, bart):
    request = {"prompt": TEXTS[1], "temperature": 1, "seed": 4, "max_tokens": 6}
    with Omni(bart, platform="sim") as other:
        assert other.generate(request)[0].token_ids == omni.generate(request)[0].token_ids
    digests = set()
    for platform in ("cpu", "sim"):
        with Omni(bart, platform=platform, bit_exact=True) as exact:
            digests.add(exact.generate([request, "Another"], max_tokens=6)[0].digest)
    assert len(digests) == 1


def test_a_small_cache_still_ends_every_reply_rightly(omni, bart):
    expected = [result.token_ids for result in omni.chat(TEXTS * 2, max_tokens=40, ignore_eos=True)]
    with Omni(bart, platform="cpu", kv_cache_memory_bytes=256 * 1024) as small:
        assert [result.token_ids for result in small.chat(TEXTS * 2, max_tokens=40, ignore_eos=True)] == expected


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"prompt": "x" * 300}, ContextLengthError, "the model reads 256"),
        ({"prompt": "x", "max_tokens": 300}, ContextLengthError, "room for 255"),
        ({"prompt": "x", "echo": True}, InvalidRequestError, "gives its source no logits"),
        ({"messages": user("")}, InvalidRequestError, "no text"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(omni, fields, error, cause):
    with pytest.raises(error, match=cause):
        omni.generate(fields)


def test_a_setting_of_decoders_is_refused(bart):
    with pytest.raises(SetupError, match="cannot use speculative_method"):
        Omni(bart, platform="cpu", speculative_method="ngram")


def test_both_completion_routes_answer(omni, bart):
    async def ask():
        async with AsyncOmni(bart, platform="cpu") as served, in_process({"bart": served}) as http:
            chat = await http.post("/v1/chat/completions", json={"messages": user(TEXTS[0]), "max_tokens": 5})
            plain = await http.post("/v1/completions", json={"prompt": TEXTS[0], "max_tokens": 5})
        return chat.json()["choices"][0]["message"]["content"], plain.json()["choices"][0]["text"]

    assert asyncio.run(ask()) == (omni.chat(TEXTS[0], max_tokens=5)[0].text,) * 2


def test_a_reply_loses_the_spaces_that_its_tokenizer_cleans_up():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokens = tokenizer.encode("It is tall . It is n't new , and ' old ' is no word for it !", add_special_tokens=False)
    reply = Detokenizer(TokenDecoder(tokenizer), may_clean_up=True)
    pieces = [reply.add(token, is_last=False) for token in tokens] + [reply.add(None, is_last=True)]
    assert "".join(pieces) == tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def test_marian_reads_and_writes_with_its_own_tokenizer(tmp_path):
    pieces = huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
    words = sentencepiece.SentencePieceProcessor(model_file=pieces).id_to_piece(list(range(259)))
    (tmp_path / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    tokenizer = transformers.MarianTokenizer(pieces, pieces, tmp_path / "vocab.json")
    folder = save_encoder_decoder("marian", tmp_path / "model", decoder_vocab_size=259, eos_token_id=1)
    (folder / "tokenizer.json").unlink()
    tokenizer.save_pretrained(folder)
    with Omni(folder, platform="cpu") as omni:
        [result] = omni.chat("the and of", max_tokens=20)
    expected = tokenizer.decode(stock_tokens(folder, "the and of", max_new_tokens=20), skip_special_tokens=True)
    assert result.text == expected != ""
