"""Speculation changes no reply, whatever is drafted."""

import pytest

from omni_core import Omni, SetupError
from omni_transformers.speculation.drafters import NgramDrafter
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import LAYER_BYTES, WINDOWED, OpenEngine
from support.texts import SMOL, sentencepiece_tokenizer

LONG = {"max_tokens": 40, "ignore_eos": True}
REQUESTS = [
    {"prompt": "greedy", "temperature": 0, "logprobs": 2, **LONG},
    {"prompt": "host noise", "seed": 1, "temperature": 0.9, "top_p": 0.9, **LONG},
    {"prompt": "penalties", "seed": 2, "generator_device": "portable", "frequency_penalty": 1, **LONG},
    {"prompt": "a grammar", "seed": 3, "structured_outputs": {"regex": "[a-f]{25}"}},
    {"prompt": "a stop", "seed": 4, "stop": ["e", "a"], "min_tokens": 9, "max_tokens": 40},
]


def replies(omni):
    """Each request alone, and then two at a time."""
    calls = [*REQUESTS, REQUESTS[:2], REQUESTS[2:4]]
    pieces = []
    results = [each for call in calls for each in omni.chat(call, on_progress=lambda event: pieces.append(event.text))]
    assert sum(map(len, pieces)) == sum(len(result.text) for result in results)
    return results


def essentials(results):
    return [(each.token_ids, each.text, each.finish_reason, len(each.logprobs), each.digest) for each in results]


def foresee(monkeypatch, omni, results):
    """Make the drafter guess these replies, with a wrong token now and then."""
    whole = [omni.engine.tokenize(result.request).ids + result.token_ids for result in results]

    def draft(self, spans, counts):
        drafts = []
        for span, count in zip(spans, counts, strict=True):
            known = next(tokens for tokens in whole if tokens[: span.end] == span.tokens)
            places = range(span.end, min(span.end + count, len(known)))
            drafts.append([known[place] if place % 11 else 5 for place in places])
        return drafts

    monkeypatch.setattr(NgramDrafter, "draft", draft)
    monkeypatch.setattr(NgramDrafter, "expects_draft", lambda self, span: span.end % 7)


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"bit_exact": True}], ids=str)
def test_replies_are_those_without_it(settings, load, monkeypatch, tmp_path):
    model = save_language_model("mistral", tmp_path, **WINDOWED)
    expected = replies(load(model, max_num_seqs=8, **settings))
    omni = load(model, speculative_method="ngram", max_num_seqs=8, **settings)
    foresee(monkeypatch, omni, expected)
    results = replies(omni)
    assert essentials(results) == essentials(expected)
    assert all(each.outputs[0].accepted_draft_tokens > 0 for each in results)
    assert results[0].outputs[0].accepted_draft_tokens < results[0].outputs[0].draft_tokens


def test_a_draft_model(llama, load, tmp_path):
    expected = replies(load(llama, max_num_seqs=8))
    results = replies(load(llama, speculative_model=str(llama), max_num_seqs=8))
    assert essentials(results) == essentials(expected)
    assert results[0].outputs[0].accepted_draft_tokens == results[0].outputs[0].draft_tokens > 25

    unrelated = save_language_model("qwen2", tmp_path, num_hidden_layers=1)
    [result] = load(llama, speculative_model=str(unrelated), max_num_seqs=8).chat(REQUESTS[0])
    assert result.token_ids == expected[0].token_ids
    assert 0 < result.outputs[0].draft_tokens < 16  # it has backed off


def test_in_a_cache_that_is_too_small_for_all_no_page_is_leaked(llama, platform, monkeypatch):
    with Omni(llama, platform="cpu") as omni:
        expected = omni.chat(REQUESTS[:3])
        foresee(monkeypatch, omni, expected)
    settings = {"kv_cache_memory_bytes": 3 * LAYER_BYTES * 80, "max_num_seqs": 4}
    with OpenEngine(llama, platform=platform, speculative_method="ngram", **settings) as opened:
        ids = opened.engine.add(REQUESTS[:3])
        results = drain(opened.engine)
        assert opened.num_suspended
    assert opened.pages_in_use() == 0
    assert [results[each].token_ids for each in ids] == [result.token_ids for result in expected]


def test_a_real_model_copies_a_passage_in_few_passes_and_a_large_batch_gets_no_drafts():
    passage = "The old bridge over the river was built of stone in the year of the great flood, and it still stands."
    request = {"prompt": f"{passage}\n\n{passage}\n\nThe old", "max_tokens": 20, "temperature": 0}
    with Omni(SMOL, platform="cpu", speculative_method="ngram") as omni:
        [alone] = omni.chat(request)
        together = omni.chat([request | {"max_tokens": 3}] * 8)
    assert passage.removeprefix("The old").startswith(alone.text)
    assert alone.outputs[0].accepted_draft_tokens >= 15
    assert sum(result.outputs[0].draft_tokens for result in together[1:]) == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculative_method": "draft"}, "needs speculative_model"),
        ({"num_speculative_tokens": 3}, "needs speculative_method"),
        ({"speculative_method": "ngram", "deterministic": True}, "deterministic"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, cause, llama):
    with pytest.raises(SetupError, match=cause):
        Omni(llama, platform="cpu", **settings)


def test_another_vocabulary_and_the_plain_path_are_refused(llama, tmp_path):
    other = save_language_model("bloom", tmp_path, head_dim=None)
    with pytest.raises(SetupError, match="plain path"):
        Omni(other, platform="cpu", speculative_method="ngram")
    sentencepiece_tokenizer().save_pretrained(other)
    with pytest.raises(SetupError, match="another vocabulary"):
        Omni(llama, platform="cpu", speculative_model=str(other))
