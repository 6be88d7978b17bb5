"""Rerankers, classifiers and plain encoders, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from omni_core import ContextLengthError, InvalidRequestError, Omni
from omni_transformers.tiny import save_classifier
from support.helpers import omni as command
from support.texts import MINILM, Tally

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin has 3.5 million inhabitants.",
    "Paris is lovely in spring, they say.",
    "",
    "Berlin is large. " * 200,
]
TEXTS = ["a", "a longer text than that", "three words here"]


def test_a_real_reranker(load):
    omni = load(RERANKER)
    results = omni.rerank(QUERY, DOCUMENTS, truncate_prompt_tokens=-1)
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, document) for document in DOCUMENTS])
    np.testing.assert_allclose([result.score for result in results], expected, rtol=0, atol=1e-4)
    with pytest.raises(ContextLengthError, match="truncate_prompt_tokens") as refusal:
        omni.rerank(QUERY, DOCUMENTS)
    assert (refusal.value.index, refusal.value.limit) == (3, 512)


def test_coheres_fields_and_defaults(load):
    omni = load(RERANKER)
    stock = CrossEncoder(RERANKER, device="cpu")

    def rerank(path, documents, options=None, **fields):
        route = next(route for route in omni.engine.kind.routes if route.path == path)
        options = route.options_type(query=QUERY, **options or {})
        return omni.generate([route.request_fields({"input": each, **fields}, options) for each in documents])

    def check(results, pairs, **options):
        np.testing.assert_allclose([each.score for each in results], stock.predict(pairs, **options), atol=1e-4)

    results = rerank("/v2/rerank", DOCUMENTS)
    check(results, [(QUERY, document) for document in DOCUMENTS], activation_fn=torch.sigmoid)
    assert [len(result.warnings) for result in results] == [0, 0, 0, 1]

    results = rerank("/v1/rerank", DOCUMENTS, max_tokens_per_doc=2, max_tokens_per_query=3)
    check(results, [("How many people", start) for start in ("Berlin has", "Paris is", "", "Berlin is")])
    assert not any(result.warnings for result in results)

    document = {"title": "Berlin", "text": "It is large.", "id": 7}
    check(rerank("/v1/rerank", [document]), [(QUERY, "It is large.")])
    results = rerank("/v1/rerank", [document], {"rank_fields": ["title", "text"]})
    check(results, [(QUERY, "title: Berlin\ntext: It is large.")])

    long = DOCUMENTS[3]
    check(omni.rerank(long, [long, "Berlin"], max_tokens_per_doc=4096)[1:], [(long, "Berlin")])
    with pytest.raises(ContextLengthError):
        rerank("/v2/rerank", [long], {"max_chunks_per_doc": 5})
    with pytest.raises(InvalidRequestError, match="rank_fields"):
        rerank("/v2/rerank", [{"title": "Berlin"}])


def test_a_real_classifier(load):
    texts = ["What a wonderful film.", "It was dull, and far too long."]
    omni = load(SENTIMENT)
    expected = transformers.pipeline("text-classification", SENTIMENT, device="cpu")(texts)
    for result, stock in zip(omni.classify(texts), expected, strict=True):
        assert result.data["label"] == stock["label"]
        assert result.score == pytest.approx(stock["score"], abs=1e-4)
    with pytest.raises(InvalidRequestError, match="it is a classifier"):
        omni.rerank("a", ["b"])


@pytest.mark.parametrize(
    ("model_type", "changes", "num_passes"),
    [
        ("bert", {}, 1),
        ("xlm-roberta", {"problem_type": "multi_label_classification"}, 1),
        ("electra", {"problem_type": "regression"}, 1),
        ("modernbert", {"classifier_pooling": "mean"}, 1),
        ("llama", {}, 1),
        ("deberta-v2", {"pooler_hidden_size": 64}, 3),
        ("albert", {}, 3),
    ],
)
def test_architectures_with_single_texts_and_pairs_in_one_batch(model_type, changes, num_passes, tmp_path):
    folder = save_classifier(model_type, tmp_path, num_labels=3, **changes)
    inputs = [{"text": TEXTS[0]}, {"text": TEXTS[1], "text_pair": "and its pair"}, {"text": TEXTS[2]}]
    tally = Tally()
    with Omni(folder, platform="cpu", probes=[tally]) as omni:
        results = omni.classify([{"input": each["text"], "text_pair": each.get("text_pair")} for each in inputs])
    stock = transformers.pipeline("text-classification", str(folder), device="cpu", top_k=None)
    for result, each in zip(results, inputs, strict=True):
        [scores] = stock([each])
        expected = [entry["score"] for entry in sorted(scores, key=lambda entry: entry["label"])]
        np.testing.assert_allclose(result.data["probs"], expected, rtol=0, atol=1e-4)
    assert len(tally.shapes) == num_passes


def test_a_decoders_classifier_reads_the_last_token_that_is_not_padding(tmp_path):
    folder = save_classifier("llama", tmp_path, num_labels=3, pad_token_id=2)
    texts = ["a</s>b</s>", "ab</s></s></s>", "</s></s>", "a</s>b"]
    tally = Tally()
    with Omni(folder, platform="cpu", probes=[tally]) as omni:
        results = omni.classify(texts)
    stock = transformers.pipeline("text-classification", str(folder), device="cpu", top_k=None)
    assert stock.tokenizer.encode(texts[0])[-1] == 2
    for result, scores in zip(results, stock(texts), strict=True):
        expected = [entry["score"] for entry in sorted(scores, key=lambda entry: entry["label"])]
        np.testing.assert_allclose(result.data["probs"], expected, rtol=0, atol=1e-4)
    assert len(tally.shapes) == 1


def test_a_saved_cross_encoder_keeps_its_activation_and_the_commands_write_its_scores(tmp_path):
    stock = CrossEncoder(str(save_classifier("bert", tmp_path / "plain", num_labels=1)), activation_fn=torch.nn.Tanh())
    stock.save(str(tmp_path / "saved"), create_model_card=False)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    done = command("rerank", tmp_path / "saved", tmp_path / "texts.txt", "--query", "q")
    scores = [json.loads(line)["score"] for line in done.stdout.splitlines()]
    np.testing.assert_allclose(scores, stock.predict([("q", text) for text in TEXTS]), rtol=0, atol=1e-4)

    done = command("classify", tmp_path / "saved", tmp_path / "texts.txt")
    expected = transformers.pipeline("text-classification", str(tmp_path / "plain"), device="cpu")(TEXTS)
    scores = [json.loads(line)["probs"][0] for line in done.stdout.splitlines()]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], rtol=0, atol=1e-4)


def test_a_plain_encoder_gives_the_mean_of_its_tokens(bert, tmp_path, load):
    folder = shutil.copytree(bert, tmp_path / "plain", ignore=lambda *_: ["modules.json", "1_Pooling"])
    vectors = [result.embedding for result in load(folder).embed(TEXTS)]
    np.testing.assert_allclose(vectors, SentenceTransformer(str(folder), device="cpu").encode(TEXTS), atol=1e-4)


def test_dimensions_keeps_the_first_values_at_length_one():
    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    with Omni(MINILM) as omni:
        np.testing.assert_allclose([each.embedding for each in omni.embed(TEXTS, dimensions=8)], expected, atol=1e-4)
        with pytest.raises(InvalidRequestError, match="have only 384"):
            omni.embed("a", dimensions=385)
