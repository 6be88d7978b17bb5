"""The parsers that work in slices give what the standard library gives, wherever a slice ends."""

import base64
import json
from unittest import mock
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings, strategies as st

from omni_core import InvalidRequestError, Logprob
from omni_server.protocol import forms, json_parser, json_strings, logprobs, pictures

AWKWARD_TEXT = st.text(alphabet='\\"[]{},:us é\n%+&=', max_size=8)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AWKWARD_TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just(""), inner, max_size=4),
    max_leaves=12,
)
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def values_in(value):
    yield value
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for inner in value:
            yield from values_in(inner)


@seeded
@given(DOCUMENTS, st.integers(1, 9))
def test_json_is_counted_exactly(document, slice_size):
    kinds = {"containers": list | dict, "texts": str, "fractions": float, "constants": bool | None}
    counts = {name: sum(isinstance(value, kind) for value in values_in(document)) for name, kind in kinds.items()}
    text = json.dumps(document, ensure_ascii=False)
    with mock.patch.object(json_parser, "_SLICE", slice_size):
        assert json_parser.parse_json("it", text, json_parser.JsonLimits(**counts)) == document
        for name in filter(counts.get, counts):
            with pytest.raises(InvalidRequestError, match="over this server's limit"):
                json_parser.parse_json("it", text, json_parser.JsonLimits(**counts | {name: counts[name] - 1}))


@seeded
@given(st.lists(st.text(alphabet='a\\"\né😀\ud83d', max_size=40), max_size=3), st.integers(13, 30), st.booleans())
def test_strings_in_slices(texts, slice_size, ensure_ascii):
    document = json.dumps(texts, ensure_ascii=ensure_ascii)
    with mock.patch.multiple(json_strings, _FIRST_SLICE=slice_size, _LARGEST_SLICE=slice_size):
        assert json.loads(document, cls=json_strings.SlicingDecoder) == json.loads(document)
        for wrong in (f'["{"a" * 20}\\x{"a" * 40}"]', f'["{"a" * 50}'):
            with pytest.raises(json.JSONDecodeError, match=r"Invalid \\escape|Unterminated"):
                json.loads(wrong, cls=json_strings.SlicingDecoder)


def test_a_long_text_is_read_and_a_long_key_is_refused():
    document = {"text": 'é😀\n"' * 250_000, "numbers": [1, 0.5]}
    assert json_parser.parse_json("it", json.dumps(document), json_parser.BODY_LIMITS) == document
    with pytest.raises(InvalidRequestError, match="has a key that is over"):
        json_parser.parse_json("it", json.dumps({document["text"]: 1}), json_parser.BODY_LIMITS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_nesting_is_limited_in_any_encoding(encoding):
    assert json_parser.parse_json("it", ("[" * 32 + "]" * 32).encode(encoding), json_parser.BODY_LIMITS)
    with pytest.raises(InvalidRequestError, match="nested more than 32 deep"):
        json_parser.parse_json("it", ("[" * 33 + "]" * 33).encode(encoding), json_parser.BODY_LIMITS)


@seeded
@given(st.binary(max_size=40), st.integers(1, 9))
def test_base64_in_slices(data, slice_size):
    text = base64.b64encode(data).decode()
    with mock.patch.object(pictures, "_BASE64_SLICE", slice_size):
        assert pictures.picture_bytes("image", f"data:image/png;base64,{text[:5]}\r\n{text[5:]}") == data
        for wrong in (f"{text}A", f"QQ=={text}QUJD", f"é{text}", f"{text}!!!!"):
            with pytest.raises(InvalidRequestError, match="not base64"):
                pictures.picture_bytes("image", f"data:image/png;base64,{wrong}")


@seeded
@given(AWKWARD_TEXT.filter(bool), st.integers(3, 9))
def test_an_urlencoded_form_in_slices(prompt, slice_size):
    body = bytearray(urlencode({"prompt": prompt, "negative_prompt": "", "size": ""}).encode())
    with mock.patch.object(forms, "_SLICE", slice_size):
        assert forms.parse_form(forms.URLENCODED, "", body) == {"prompt": prompt, "negative_prompt": ""}


def test_no_alternative_hides_another():
    def token(number, text, data):
        return Logprob(number, text, -float(number), bytes=tuple(data))

    top = (token(1, "a", b"a"), token(2, "\ufffd", b"\xe2"), token(3, "\ufffd", b"\xe2\x82"), token(4, "a", b"a"))
    chosen = Logprob(4, "a", -4.0, top, tuple(b"a"))
    assert logprobs.alternatives(chosen) == {"token_id:1": -1, r"bytes:\xe2": -2, r"bytes:\xe2\x82": -3, "a": -4}
