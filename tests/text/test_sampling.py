"""The sampler at the ends of its ranges, and with large fields that many requests share."""

import sys

import pytest
import torch
from hypothesis import example, given, settings, strategies as st

from omni_core import ChatRequest, Omni, Probe
from omni_transformers.sampling import token_tables
from support.texts import Stock

FLOATS = [-1e39, -2, -1, 0, 5e-324, 1e-46, 1e-38, 1e-7, 0.9, 1 - 1e-16, 1, 2, 3e38, 1e39, sys.float_info.max]
INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 20, 258, 259, 2**31, 2**63 - 1, 2**63, 10**30]
EXTREMES = {
    "temperature": [value for value in FLOATS if value >= 0],
    "top_p": [value for value in FLOATS if 0 < value <= 1],
    "min_p": [value for value in FLOATS if 0 <= value <= 1],
    "repetition_penalty": [value for value in FLOATS if value > 0],
    "presence_penalty": [-2, 5e-324, 2],
    "frequency_penalty": [-2, 5e-324, 2],
    "top_k": [value for value in INTEGERS if value >= -1],
    "seed": [0, 2**63 - 1],
    "n": [1, 2],
    "logprobs": [0, 20],
    "logit_bias": [{0: 100}, dict.fromkeys(range(259), -100)],
}
WHOLE_VOCABULARY = list(range(3, 259))


@pytest.fixture(scope="module")
def omni(llama):
    with Omni(llama, platform="cpu") as omni:
        yield omni


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in EXTREMES.items()}))
@example({"temperature": 1e39, "repetition_penalty": 1e39, "top_p": 0.9})
def test_any_mix_of_valid_extremes_gives_a_reply(omni, fields):
    [result] = omni.chat({"prompt": WHOLE_VOCABULARY[:20]}, **{"seed": 0, **fields}, max_tokens=3, ignore_eos=True)
    assert len(result.token_ids) == 3


def test_each_numeric_field_at_each_extreme_gives_a_reply_or_a_refusal(omni):
    numeric = [name for name, field in ChatRequest.model_fields.items() if _is_numeric(field.annotation)]
    assert {*EXTREMES, "max_tokens", "stop_token_ids", "prompt"} <= set(numeric)
    requests = []
    for value in [*FLOATS, *INTEGERS, float("inf"), float("nan")]:
        forms = {"prompt": [value], "stop_token_ids": [value], "logit_bias": {value: value}}
        requests += [{"prompt": "a", "max_tokens": 2, name: forms.get(name, value)} for name in numeric]
    reasons = {result.finish_reason for result in omni.chat(requests, on_error="return")}
    assert reasons - {"stop"} == {"length", "rejected"}


def _is_numeric(annotation):
    return annotation in (int, float) or any(map(_is_numeric, getattr(annotation, "__args__", ())))


def test_a_token_whose_penalty_overflows_is_never_sampled(omni, llama):
    prompt = WHOLE_VOCABULARY[:200]
    logits = Stock(llama).model(torch.tensor([prompt])).logits[0, -1]
    banned = {token for token in prompt if logits[token] < 0}
    [result] = omni.chat({"prompt": prompt}, temperature=1e39, repetition_penalty=1e39, n=24, seed=0, max_tokens=1)
    sampled = {output.token_ids[0] for output in result.outputs}
    assert len(sampled) > 12
    assert not sampled & banned


def test_when_the_penalty_overflows_for_every_token_the_likeliest_is_taken(llama):
    class Negative(Probe):
        def on_step_output(self, ticket, logits):
            logits = torch.full_like(logits, -torch.inf)
            logits[5], logits[6] = -3, -2
            return logits

    with Omni(llama, platform="cpu", probes=[Negative()]) as omni:
        assert omni.chat({"prompt": [5, 6]}, repetition_penalty=1e39, top_p=0.5, max_tokens=2)[0].token_ids == [6, 6]


RELEASED = [
    ({"temperature": 0.7, "top_p": 0.3}, [179, 179, 108, 113, 7, 60, 35, 35, 44, 148, 187, 117]),
    (
        {"presence_penalty": 1.5, "frequency_penalty": -0.7, "logit_bias": {70: 6.5, 9: -3}},
        [116, 70, 231, 216, 168, 125, 1, 110, 148, 70, 70, 130],
    ),
    ({"repetition_penalty": 1e39, "top_k": 9, "min_p": 0.1}, [116, 90, 187, 173, 194, 125, 162, 40, 144, 43, 58, 134]),
    ({"temperature": 1e39, "top_p": 0.9}, [210, 2, 3, 216, 257, 101, 18, 121, 148, 55, 230, 130]),
    ({"temperature": 1e-30, "repetition_penalty": 1e-46}, [42, 42, 42, 81, 42, 81, 71, 81, 78, 42, 71, 71]),
]


@pytest.mark.parametrize(("fields", "tokens"), RELEASED)
def test_seeds_keep_the_tokens_of_the_first_release(fields, tokens, omni):
    assert omni.chat({"prompt": "Hello"}, seed=11, max_tokens=12, ignore_eos=True, **fields)[0].token_ids == tokens


def test_fields_that_a_call_shares_are_checked_and_converted_once(omni, monkeypatch):
    checked = []
    monkeypatch.setattr(token_tables, "check_token_ids", lambda name, *_: checked.append(name))
    bias = dict.fromkeys(range(259), -100) | {77: 100}
    results = omni.chat([{"prompt": "a"}] * 40, logit_bias=bias, stop_token_ids=WHOLE_VOCABULARY, max_tokens=3)
    assert sorted(checked) == ["logit_bias", "stop_token_ids"]
    assert [result.token_ids for result in results] == [[77]] * 40


def test_a_bias_that_is_edited_between_calls_is_read_again(omni):
    request = ChatRequest(prompt="a", logit_bias={70: 100}, max_tokens=1)
    assert omni.chat(request)[0].token_ids == [70]
    request.logit_bias.update({70: -100, 71: 100})
    assert omni.chat(request)[0].token_ids == [71]
