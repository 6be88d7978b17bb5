"""The parsers of bodies. Those that work in slices give the same result wherever a slice ends."""

import base64
import json
from unittest import mock
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings, strategies as st

from omni_core import InvalidRequestError, Logprob
from omni_server.protocol.parsing import data_urls, forms, json_text
from omni_server.protocol.replies import logprobs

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
    def count(kind):
        return sum(isinstance(value, kind) for value in values_in(document))

    counts = {"containers": count(list | dict), "scalars": max(count(str), count(float), count(bool | None))}
    text = json.dumps(document, ensure_ascii=False)
    with mock.patch.object(json_text, "_SLICE", slice_size):
        assert json_text.parse_json("it", text, json_text.JsonLimits(**counts)) == document
        for name in filter(counts.get, counts):
            with pytest.raises(InvalidRequestError, match="over this server's limit"):
                json_text.parse_json("it", text, json_text.JsonLimits(**counts | {name: counts[name] - 1}))


def test_equal_token_ids_share_their_memory():
    first, second = json_text.parse_json("it", "[30000, 30000]", json_text.BODY_LIMITS)
    assert first is second


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_nesting_is_limited_in_any_encoding(encoding):
    assert json_text.parse_json("it", ("[" * 32 + "]" * 32).encode(encoding), json_text.BODY_LIMITS)
    with pytest.raises(InvalidRequestError, match="nested more than 32 deep"):
        json_text.parse_json("it", ("[" * 33 + "]" * 33).encode(encoding), json_text.BODY_LIMITS)


@seeded
@given(st.binary(max_size=40))
def test_base64_may_have_line_breaks_and_nothing_else(data):
    text = base64.b64encode(data).decode()
    assert data_urls.picture_bytes("image", f"data:image/png;base64,{text[:5]}\r\n{text[5:]}") == data
    for wrong in (f"{text}A", f"QQ=={text}QUJD", f"é{text}", f"{text}!!!!"):
        with pytest.raises(InvalidRequestError, match="not base64"):
            data_urls.picture_bytes("image", f"data:image/png;base64,{wrong}")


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
