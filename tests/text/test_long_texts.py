"""A text far over the limit is refused or cut without being tokenized whole."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from omni_core import ChatRequest, EmbedRequest, InvalidRequestError, Omni, PreparerSpec, get_platform
from omni_core.sdk import prefix_over_limit, resolve_settings, suffix_over_limit
from omni_transformers.families import ChatFamily, EmbeddingFamily
from support.texts import MINILM, edit_json, user

HUGE = "a quick brown fox " * 10**6


@pytest.fixture
def lengths(monkeypatch):
    """The length of each text that any tokenizer is given."""
    seen = []
    encode = transformers.PreTrainedTokenizerBase.encode

    def spy(self, text, *rest, **options):
        seen.append(len(text))
        return encode(self, text, *rest, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "encode", spy)
    return seen


@pytest.mark.parametrize("kind", ["message", "prompt", "embedding", "picture"])
def test_it_is_refused_from_its_start(kind, llama, bert, tiny, lengths):
    model = {"message": llama, "prompt": llama, "embedding": bert}.get(kind) or tiny["sd"]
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
    assert prefix_over_limit(text, 8, str.split) == text


@pytest.fixture(scope="module")
def minilm():
    with Omni(MINILM, platform="cpu") as omni:
        yield omni


@pytest.mark.parametrize("cut", [None, -1])
def test_a_flood_of_spaces_is_refused_at_the_character_limit(cut, minilm, lengths):
    with pytest.raises(InvalidRequestError, match=r"has 30000001 characters, and the limit .* is 1048576; shorten"):
        minilm.embed(" " * 30_000_000 + "a", truncate_prompt_tokens=cut)
    assert sum(lengths) < 3 * 2**20


@pytest.mark.parametrize("item", [{"prompt": " " * 2**21}, user(" " * 2**21), user("a" + " " * 2**19 + "a") * 4])
def test_a_prompt_of_few_tokens_has_a_character_limit_too(item, llama, tmp_path, lengths):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": " "}, "content": ""})
    with Omni(folder, platform="cpu") as omni, pytest.raises(InvalidRequestError, match=r"limit .* is 1048576"):
        omni.chat([item])
    assert max(lengths) <= 2**20


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_cut_as_its_tokenizer_would_cut_it(side, tmp_path, lengths):
    SentenceTransformer(MINILM, device="cpu").save(str(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    start = "first of all, " * 200
    end = " and in the end" * 200
    with Omni(tmp_path, platform="cpu") as omni:
        for cut in (3, 40, 256):
            ids = tokenizer.encode(start + end, truncation=True, max_length=cut)
            results = omni.embed([ids, start + end, start + HUGE + end], truncate_prompt_tokens=cut)
            for result in results[1:]:
                np.testing.assert_allclose(result.embedding, results[0].embedding, atol=1e-6)
    assert max(lengths) < len(HUGE) / 100


def test_an_end_whose_tokens_depend_on_the_start_is_not_cut_off():
    def in_threes(text):
        return [text[index : index + 3] for index in range(0, len(text), 3)]

    digits = "1234567" * 10**4
    assert suffix_over_limit(digits, 8, in_threes) == digits


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (user("") * 10**5, "100000 messages, and the limit .* is 256"),
        (user("ab") * 256, "far more tokens"),
        (user(HUGE), "far more tokens"),
    ],
    ids=["too many", "too long together", "too long"],
)
def test_messages_that_cannot_fit_are_refused_before_the_template_runs(messages, cause, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('the template ran') }}")
    with Omni(folder, platform="cpu") as omni, pytest.raises(InvalidRequestError, match=cause):
        omni.chat([messages])


def test_threads_that_cut_to_other_lengths_do_not_disturb_each_other(minilm):
    def token_count(cut):
        return minilm.embed("word " * 200, truncate_prompt_tokens=cut)[0].outputs[0].prompt_tokens

    cuts = [5, None, 9, 17] * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(token_count, cuts)) == [cut or 202 for cut in cuts]


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (ChatFamily, lambda text: ChatRequest(messages=user(text))),
        (EmbeddingFamily, lambda text: EmbedRequest(input=text)),
    ],
)
def test_the_memory_for_tokens_is_stated_before_tokenizing(kind, make, llama, bert, lengths):
    model = llama if kind is ChatFamily else bert
    spec = PreparerSpec(str(model), resolve_settings({}), get_platform("cpu"), lambda request: None, Future())
    preparer = kind().make_preparer(spec)
    lengths.clear()
    short, long, huge = (preparer.memory_needed(make(text)) for text in ("a" * 10, "a" * 200, HUGE))
    assert lengths == []
    assert 0 < short < long < huge < 2 * long  # no more tokens are kept than the model reads
