"""A text far over the limit is refused or cut without being tokenized whole."""

import numpy as np
import pytest
import transformers

from omni_core import InvalidRequestError, Omni
from omni_core.long_texts import enough_of
from support.texts import MINILM

HUGE = "a quick brown fox " * 10**6


@pytest.fixture
def lengths(monkeypatch):
    """Of the texts that any tokenizer is given."""
    seen, encode = [], transformers.PreTrainedTokenizerBase.encode

    def spy(self, text, *rest, **options):
        seen.append(len(text))
        return encode(self, text, *rest, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "encode", spy)
    return seen


@pytest.mark.parametrize("kind", ["message", "prompt", "embedding", "picture"])
def test_it_is_refused_from_its_start(kind, llama, bert, tiny, lengths):
    model = tiny["sd"] if kind == "picture" else bert if kind == "embedding" else llama
    with Omni(model) as omni, pytest.raises(InvalidRequestError, match=r"(far more|over \d+) tokens.*shorten it"):
        omni.generate({"prompt": HUGE} if kind == "prompt" else HUGE)
    assert 0 < max(lengths) < len(HUGE) / 100


def test_truncation_gives_the_vector_of_the_whole(lengths):
    with Omni(MINILM) as omni:
        huge, short = omni.embed([HUGE, HUGE[:2000]], truncate_prompt_tokens=-1)
    np.testing.assert_allclose(huge.embedding, short.embedding, atol=1e-6)
    assert max(lengths) < len(HUGE) / 100


def test_a_long_text_of_few_tokens_is_kept_whole():
    text = "a" + " " * 10**6 + "b"
    assert enough_of(text, 8, str.split) == text
