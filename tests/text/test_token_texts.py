"""Logprob tokens and stop strings, with each kind of tokenizer."""

from collections import Counter

import pytest
import torch
import transformers

from omni_core import Omni, Probe
from omni_transformers.tiny import save_language_model
from support.texts import sentencepiece_tokenizer, user


class Ranking(Probe):
    """Makes the model say `tokens`, with `runners_up` as the next likeliest at every step."""

    def __init__(self):
        self.tokens = []
        self.runners_up = []
        self._steps = Counter()

    def on_step_output(self, ticket, logits):
        step = self._steps[ticket]
        self._steps[ticket] += 1
        logits = torch.zeros_like(logits)
        for rank, token in enumerate(self.runners_up):
            logits[token] = 10 - rank
        logits[self.tokens[step]] = 20
        return logits


class Speaker:
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._ranking = Ranking()
        self.omni = Omni(folder, platform="cpu", probes=[self._ranking])

    def say(self, pieces, runners_up=(), item=None, **fields):
        """Makes the model say these tokens, and checks that the streamed pieces join to the result's text."""
        self._ranking.tokens = self.tokenizer.convert_tokens_to_ids(pieces)
        self._ranking.runners_up = self.tokenizer.convert_tokens_to_ids(list(runners_up))
        streamed = []
        [result] = self.omni.chat(
            [item or user("a")],
            temperature=0,
            max_tokens=len(pieces),
            on_progress=lambda step: streamed.append(step.text),
            **fields,
        )
        assert "".join(streamed) == result.text
        return result


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = save_language_model("llama", tmp_path_factory.mktemp("sentencepiece"), vocab_size=270)
    sentencepiece_tokenizer().save_pretrained(folder)
    speaker = Speaker(folder)
    with speaker.omni:
        yield speaker


@pytest.fixture(scope="module")
def byte_level(llama):
    speaker = Speaker(llama)
    with speaker.omni:
        yield speaker


def fallback_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def assert_joins(result, text):
    assert result.text == text
    assert "".join(entry.token for entry in result.logprobs) == text
    assert b"".join(bytes(entry.bytes) for entry in result.logprobs) == text.encode()


@pytest.mark.parametrize(("item", "start"), [({"prompt": "a"}, " "), (user("a"), "")])
def test_sentencepiece_tokens_join_to_the_text(item, start, sentencepiece):
    pieces = ["▁one", "▁two", "two", *fallback_bytes("😀é\n"), "▁", "▁one"]
    result = sentencepiece.say(pieces, item=item, logprobs=True)
    assert_joins(result, f"{start}one twotwo😀é\n  one")
    assert [entry.bytes for entry in result.logprobs[3:7]] == [(byte,) for byte in "😀".encode()]


def test_byte_level_tokens_join_to_the_text(byte_level):
    text = "a 漢\ufffd😀b"
    result = byte_level.say(byte_level.tokenizer.tokenize(text), logprobs=True)
    assert_joins(result, text)
    assert [entry.bytes for entry in result.logprobs] == [(byte,) for byte in text.encode()]


def test_a_reply_that_ends_in_half_a_character_keeps_its_bytes(byte_level):
    result = byte_level.say(byte_level.tokenizer.tokenize("a漢")[:3], logprobs=True)
    assert [entry.token for entry in result.logprobs] == ["a", "", ""]
    assert [entry.bytes for entry in result.logprobs] == [(0x61,), (0xE6,), (0xBC,)]


def test_alternatives_are_distinct(sentencepiece):
    runners_up = ["▁two", "two", "a", "<0x61>", "<0xE6>", "<0xE7>", "</s>"]
    first, second = sentencepiece.say(["two", "▁one"], runners_up, logprobs=8).logprobs
    twin = sentencepiece.tokenizer.convert_tokens_to_ids("<0x61>")
    assert [(entry.token, bytes(entry.bytes)) for entry in second.top] == [
        (" one", b" one"),
        (" two", b" two"),
        ("two", b"two"),
        ("a", b"a"),
        (f"token_id:{twin}", b"a"),
        ("bytes:\\xe6", b"\xe6"),
        ("bytes:\\xe7", b"\xe7"),
        ("</s>", b"</s>"),
    ]
    assert [entry.token for entry in first.top[:2]] == ["two", " two"]


TURNS = ["▁one", "<|turn|>", "▁two", "a", "</s>", "two"]


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|turn|>", "one", 2),
        ("ne<|turn|>", "o", 2),
        ("<|turn|> tw", "one", 3),
        ("e<|turn|> twoa", "on", 4),
        ("turn", "one", 2),
        ("a</s>", "one two", 5),
        ("</s>", "one twoa", 5),
    ],
)
def test_a_stop_string_may_be_or_span_a_special_token(stop, text, count, sentencepiece):
    result = sentencepiece.say(TURNS, stop=stop, ignore_eos=stop == "</s>")
    assert result.text == text
    assert result.finish_reason == "stop"
    ids = torch.tensor([sentencepiece.tokenizer.convert_tokens_to_ids(TURNS)])
    stock = transformers.StopStringCriteria(sentencepiece.tokenizer, [stop])
    assert len(result.token_ids) == count == next(end for end in range(1, 7) if stock(ids[:, :end], None))


def test_a_stop_string_also_counts_in_the_text_without_special_tokens(sentencepiece):
    assert sentencepiece.say(TURNS, stop="ne tw").text == "o"


def test_text_that_was_held_for_a_stop_string_comes_without_its_special_tokens(sentencepiece):
    assert sentencepiece.say(TURNS, stop="one<|turn|> three").text == "one twoa"
