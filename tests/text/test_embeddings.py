"""Embeddings against sentence-transformers, and the inputs and models that are refused."""

import json
import shutil
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

from omni_core import Engine, GenerationError, InvalidRequestError, Omni, SetupError
from omni_transformers.tiny import save_encoder
from support.helpers import drain
from support.texts import MINILM, Tally

TEXTS = ["A cat.", "A dog.", " Größe 😀 漢字 ", "x", "the river under the old bridge " * 7]


@lru_cache(maxsize=1)
def stock_model(model):
    return SentenceTransformer(str(model), device="cpu")


def assert_like_stock(omni, model, texts=TEXTS, stock_options=(), **fields):
    expected = stock_model(model).encode(texts, **dict(stock_options))
    results = omni.embed(texts, **fields)
    assert {result.finish_reason for result in results} == {"stop"}
    assert {result.embedding.dtype.name for result in results} == {"float32"}
    np.testing.assert_allclose(np.stack([result.embedding for result in results]), expected, rtol=0, atol=1e-4)
    return results


@pytest.mark.parametrize("model", [MINILM, "intfloat/e5-small-v2"])
def test_real_weights(model, load):
    tally = Tally()
    omni = load(model, tally)
    results = assert_like_stock(omni, model, [*TEXTS, ""])
    assert tally.shapes == [(1, sum(result.outputs[0].prompt_tokens for result in results))]
    assert_like_stock(omni, model, ["many words " * 400], truncate_prompt_tokens=-1)


@pytest.mark.parametrize("pooling", ["cls", "max", "lasttoken", ("weightedmean", "mean_sqrt_len_tokens", "mean")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_folder_that_sentence_transformers_saved(pooling, include_prompt, bert, load, tmp_path):
    pool = modules.Pooling(64, pooling, include_prompt)
    head = [modules.Dense(pool.pooling_output_dimension, 24, use_residual=True), modules.LayerNorm(24)]
    parts = [modules.Transformer(str(bert)), pool, *head, modules.Dropout(), modules.Normalize()]
    prompts = {"query": "Q: ", "document": "Doc: "}
    SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="query", device="cpu").save(str(tmp_path))
    omni = load(tmp_path)
    assert_like_stock(omni, tmp_path)
    assert_like_stock(omni, tmp_path, stock_options={"prompt_name": "document"}, prompt_name="document")


@pytest.mark.parametrize(
    ("kind", "changes", "packed"),
    [
        ("roberta", {}, True),
        ("modernbert", {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}, True),
        ("qwen3", {}, True),
        ("mpnet", {}, False),
        ("t5", {"d_ff": 64, "initializer_range": None}, False),
    ],
)
def test_other_encoders(kind, changes, packed, load, tmp_path):
    model = save_encoder(kind, tmp_path, **changes)
    tally = Tally()
    assert_like_stock(load(model, tally), model)
    assert (len(tally.shapes) == 1) == packed


def test_callers_share_a_batch_within_the_token_budget(bert, platform):
    lengths = (8, 9, 8, 30, 5)
    tally = Tally()
    with Engine(bert, platform=platform, probes=[tally], max_num_batched_tokens=20) as engine:
        for length in lengths:
            engine.add("a" * length)
        assert len(drain(engine)) == len(lengths)
    widths = [width for _, width in tally.shapes]
    assert len(widths) < len(lengths)
    assert sum(widths) == sum(lengths)
    assert [width for width in widths if width > 20] == [30]  # a text over the budget runs alone


@pytest.fixture(scope="module")
def idle_engine(bert):
    """An engine that is given only calls that it refuses, and the tally of its passes."""
    tally = Tally()
    with Omni(bert, platform="cpu", probes=[tally]) as omni:
        yield omni, tally


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("a" * 257, "257 tokens, and the model reads 256.*truncate_prompt_tokens"),
        ([57668, 53901], "check_embedding_ctx_length=False"),
        ([], "no tokens"),
        ({"input": "a", "prompt_name": "query"}, "no prompt named 'query'"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "from 1 to 256"),
        (None, "takes EmbedRequest"),
    ],
)
def test_refusals_queue_nothing(item, cause, idle_engine):
    omni, tally = idle_engine
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        omni.embed(["fine", item])
    assert refusal.value.index == 1
    assert tally.shapes == []
    assert not omni.engine.has_unfinished()


def test_a_vector_that_is_not_finite_is_an_error(bert, load):
    def overflow(model):
        model.get_input_embeddings().weight[5] = torch.inf

    omni = load(bert, Tally(overflow), dtype="float16")
    bad, good = omni.embed([[5] * 9, [6] * 9], on_error="return")
    assert isinstance(bad.error, GenerationError)
    assert "try dtype='bfloat16'" in str(bad.error)
    assert np.isfinite(good.embedding).all()


def test_a_module_that_is_not_understood_is_refused(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    parts = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*parts, {"path": "2", "type": "own.Normalize"}]))
    with pytest.raises(SetupError, match=r"own\.Normalize"):
        Omni(folder, platform="cpu")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")], ids=["missing", "empty"])
def test_pooling_is_never_guessed(damage, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    damage(folder / "1_Pooling/config.json")
    with pytest.raises(SetupError, match=r"lacks the settings of its Pooling part, 1_Pooling/config\.json"):
        Omni(folder, platform="cpu")


def test_a_tokenizer_that_sets_token_types_is_refused(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_input_names=["input_ids", "token_type_ids"])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s>:1 $A", special_tokens=[("<s>", 1)])
    tokenizer.save_pretrained(folder)
    with pytest.raises(SetupError, match="sets token types"):
        Omni(folder, platform="cpu")


def test_ids_of_another_tokenizer_are_refused_on_request():
    own = [101, 7592, 2088, 102]
    foreign = [15339, 1917]
    with Omni(MINILM, platform="cpu") as omni:
        from_ids, from_text = omni.embed([own, "hello world"], require_special_tokens=True)
        np.testing.assert_allclose(from_ids.embedding, from_text.embedding, atol=1e-6)
        assert omni.embed(own, require_special_tokens=True, truncate_prompt_tokens=3)[0].finish_reason == "stop"
        assert omni.embed(foreign)[0].finish_reason == "stop"
        for ids in (foreign, own[1:], own[:-1]):
            with pytest.raises(InvalidRequestError, match=r"\[101, \.\.\., 102\].*check_embedding_ctx_length=False"):
                omni.embed(ids, require_special_tokens=True)
