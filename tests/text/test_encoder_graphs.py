"""On an accelerator an encoder's pass is one graph launch, and the host's work for a batch does not grow with it."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from omni_core import Engine, SetupError
from omni_sim.attention import PagedAttention
from omni_transformers.embed.row_graphs import ENCODER_GRAPHS, row_size
from omni_transformers.tiny import save_classifier, save_encoder
from support.helpers import drain

TEXTS = [f"text {number} " + "ab" * (number * 7 % 40) for number in range(40)]


@pytest.fixture
def platform():
    return "sim"


def vectors(results):
    return np.stack([result.embedding for result in results])


def counted(work):
    torch.sim.reset_counters()
    work()
    return torch.sim.counters()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("bert", {}), ("roberta", {}), ("modernbert", {"local_attention": 16, "cls_token_id": 1}), ("qwen3", {})],
)
def test_a_known_size_is_one_launch_and_gives_stocks_vectors(kind, changes, load, tmp_path):
    pooling = modules.Pooling(64, ("cls", "max", "weightedmean", "mean_sqrt_len_tokens", "mean", "lasttoken"))
    encoder = modules.Transformer(str(save_encoder(kind, tmp_path, **changes)))
    stock = SentenceTransformer(modules=[encoder, pooling], device="cpu")
    stock.save(str(tmp_path / "saved"))
    omni = load(tmp_path / "saved")
    launches = set()
    for texts in (TEXTS[:1], TEXTS[:2], TEXTS, TEXTS[1:]):
        results = omni.embed(texts)
        np.testing.assert_allclose(vectors(results), stock.encode(texts), atol=1e-4)
        assert results[0].fast_paths[ENCODER_GRAPHS] == results[0].fast_paths["pooling in one kernel"] == "on"
        counts = counted(lambda texts=texts: omni.embed(texts))
        assert (counts.graph_launches, counts.graph_captures, counts.syncs.total()) == (1, 0, 1)
        launches.add(counts.kernel_launches)
    assert len(launches) == 1


def test_pairs_and_single_texts_of_a_classifier(load, tmp_path):
    folder = save_classifier("bert", tmp_path, num_labels=1)
    scores = []
    for omni in (load(folder, device_graphs=False), load(folder, device_graphs=True)):
        results = omni.rerank("a query", TEXTS[:9]) + omni.classify(TEXTS[:9])
        scores.append([result.score for result in results])
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert counted(lambda: omni.rerank("a query", TEXTS[:9])).graph_launches == 1


def test_a_graph_that_is_wrong_gives_way(bert, load, monkeypatch):
    expected = vectors(load(bert, device_graphs=False).embed(TEXTS))
    plan = PagedAttention.plan_row_graph
    monkeypatch.setattr(PagedAttention, "plan_row_graph", lambda self, layer, starts, _: plan(self, layer, starts, 20))
    results = load(bert).embed(TEXTS)
    np.testing.assert_allclose(vectors(results), expected, atol=1e-5)
    assert results[0].fast_paths[ENCODER_GRAPHS].startswith("off: its results are off")
    monkeypatch.setattr(PagedAttention, "plan_row_graph", lambda *arguments: None)
    with pytest.raises(SetupError, match=r"device_graphs cannot be used.*no attention kernel"):
        load(bert, device_graphs=True)


def test_the_next_batch_is_launched_before_a_full_one_ends(bert, load):
    expected = vectors(load(bert, device_graphs=False).embed(TEXTS))
    with Engine(bert, platform="sim", max_num_batched_tokens=512) as engine:
        ids = engine.add(TEXTS)
        assert engine.step() == []
        engine.abort(ids[0])
        results = drain(engine)
    assert results[ids[0]].finish_reason == "abort"
    np.testing.assert_allclose(vectors([results[each] for each in ids[1:]]), expected[1:], atol=1e-5)


def test_a_list_is_tokenized_in_a_few_calls_and_a_bad_text_fails_alone(bert, load, monkeypatch):
    omni = load(bert)
    inputs = [*TEXTS * 8, "\ud800", "x" * 5000, {"input": 3}, [5, 6], TEXTS[0]]
    alone = vectors([omni.embed(text)[0] for text in TEXTS[:3]])
    tokenizer = type(omni.engine._admission.preparer._tokenizer)
    calls = []
    call = tokenizer.__call__
    monkeypatch.setattr(tokenizer, "__call__", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    omni.embed(TEXTS * 8)
    assert len(calls) == 2
    results = omni.embed(inputs, on_error="return")
    assert [result.finish_reason for result in results[-6:]] == ["stop", *["rejected"] * 3, "stop", "stop"]
    np.testing.assert_allclose(vectors([*results[280:283], results[-1]]), [*alone, alone[0]], atol=1e-5)


def test_there_are_few_sizes_and_a_large_row_has_little_padding():
    sizes = {count: row_size(count) for count in range(1, 16385)}
    assert len(set(sizes.values())) == 23
    assert all(count <= size <= max(1.25 * count, 3072) for count, size in sizes.items())
