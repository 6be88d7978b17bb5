"""The pieces of a streamed reply, with stop strings and with characters of several tokens."""

import asyncio

import pytest
import transformers
from hypothesis import given, settings, strategies as st

from omni_core import AsyncOmni, Progress
from omni_transformers.output.detokenizer import Detokenizer, TokenDecoder
from omni_transformers.structured.delta import ReplyEnd
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.reply_parser import ReplyParser
from support.helpers import wait_until
from support.texts import Script, Tally, user


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


async def streamed(omni, **fields):
    *steps, result = [event async for event in omni.stream(user("Hi"), temperature=0, **fields)]
    [plain] = await omni.chat(user("Hi"), temperature=0, **fields)
    assert "".join(step.text for step in steps) == result.text == plain.text
    return [step.text for step in steps], result


def test_pieces_join_to_the_reply_and_break_no_character_at_any_max_tokens(llama, tokenizer, platform):
    text = "é😀 x漢"
    with AsyncOmni(llama, platform=platform, probes=[Script(tokenizer.encode(text))]) as omni:
        for limit in range(1, len(text.encode()) + 2):
            _, result = asyncio.run(streamed(omni, max_tokens=limit))
            assert result.text == text.encode()[:limit].decode(errors="ignore")
            assert result.finish_reason == ("stop" if limit > len(text.encode()) else "length")


@pytest.mark.parametrize(
    ("said", "limit", "pieces", "reason"),
    [
        ("ABCDEFGHIJK", 20, ["A", "B", "C"], "stop"),
        ("CDEFxG", 20, ["C", "DEFx", "G"], "stop"),
        ("CDEFGHIJ", 4, ["C", "DEF"], "length"),
        ("DDEFGHIJ", 8, ["D"], "stop"),
    ],
)
def test_the_start_of_a_stop_string_is_held_back(said, limit, pieces, reason, llama, tokenizer):
    with AsyncOmni(llama, platform="cpu", probes=[Script(tokenizer.encode(said))]) as omni:
        seen, result = asyncio.run(streamed(omni, max_tokens=limit, stop="DEFGHIJ"))
    assert [piece for piece in seen if piece] == pieces
    assert result.finish_reason == reason


@settings(derandomize=True, deadline=None, database=None)
@given(
    text=st.text("ab😀 ", min_size=1, max_size=12), stops=st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2)
)
def test_the_text_ends_before_the_first_stop_string_to_be_completed(tokenizer, text, stops):
    stream, parser = Detokenizer(TokenDecoder(tokenizer)), ReplyParser(ReplyFormat(), tokenizer)
    parser.set_stop_strings(stops)
    tokens = tokenizer.encode(text)
    streamed = ""
    for index, token in enumerate(tokens, start=1):
        if not parser.found_stop_string:
            end = ReplyEnd(is_cut=True) if index == len(tokens) else None
            streamed += parser.add(stream.add(token, is_last=bool(end)), end=end).content
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert streamed == (text[: min(found)[1]] if found else text)


def test_a_continued_prompt_keeps_the_space_that_sentencepiece_drops():
    pieces = ["<pad>", "</s>", "<unk>", "▁a", "▁cat", "s"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    stream = Detokenizer(TokenDecoder(tokenizer), [3])
    assert [stream.add(token, is_last=False) for token in (4, 5, 0, 3)] == [" cat", "s", "", " a"]


def test_a_tokenizer_that_is_written_in_python_is_streamed_too():
    tokenizer = transformers.ByT5Tokenizer()
    stream = Detokenizer(TokenDecoder(tokenizer))
    tokens = tokenizer.encode("aé", add_special_tokens=False)
    assert [stream.add(token, is_last=False) for token in tokens] == ["a", "", "é"]


def test_leaving_a_stream_aborts_its_request(llama, platform):
    async def leave(omni):
        async for event in omni.stream({"prompt": "a"}, ignore_eos=True, n=64):
            assert isinstance(event, Progress)
            break
        # The event loop must go on running, as it is what closes the abandoned generator.
        await asyncio.to_thread(wait_until, lambda: not omni.engine.has_unfinished())

    tally = Tally()
    with AsyncOmni(llama, platform=platform, probes=[tally]) as omni:
        asyncio.run(leave(omni))
        wait_until(lambda: not omni.engine.scheduler.running)
    assert tally.tokens < 64 * 255  # which the replies would take to fill their contexts
