"""Learns a model's tags from its chat template, which is given calls with known names and values to write."""

import json
import re
from collections.abc import Callable
from os.path import commonprefix

from omni_transformers.prompt.messages import Message
from omni_transformers.tools.keyed_formats import TaggedFormat

_CONTENT = "Probing."
_TEXT = ' a <b> & "c"\n d '  # a form that escapes or trims this is not served
_CALLS = {"probe_1": {"key_1": _TEXT, "key_2": 7351}, "probe_2": {"key_3": 7352}}
_LANDMARKS = (_CONTENT, "probe_1", "key_1", _TEXT, "key_2", "7351", "probe_2", "key_3", "7352")


def learn_tags(render: Callable[[list[Message]], str]) -> TaggedFormat | None:
    """The template's form of calls, if it puts each argument between tags, and what it writes can be read back."""
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": _CALLS[name]}} for name in _CALLS]
    text = render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _CONTENT, "tool_calls": calls}])
    gaps = re.search("".join(f"{re.escape(landmark)}(.*?)" for landmark in _LANDMARKS) + r"\Z", text, re.DOTALL)
    if gaps is None:
        return None
    head, after_name, before_text, after_text, before_value, between_calls, _, _, tail = gaps.groups()

    before_name = _shared_tag(head, between_calls)
    before_key = _shared_tag(after_name, after_text)
    after_text = after_text.removesuffix(before_key)
    closing = between_calls.removeprefix(after_text).removesuffix(before_name)
    start = head.lstrip().removesuffix(before_name)
    end = re.match(r"\s*<[^<>]+>", tail.removeprefix(after_text + closing.rstrip()))
    opener = re.match(r"<[^<>]*[^<>\s]>?", head.lstrip())
    if not (opener and before_name and before_key and after_text.strip() and closing.strip()) or (start and not end):
        return None
    form = TaggedFormat(
        opener=opener[0],
        markers=(head, after_name, before_text, after_text, closing, end[0] if start and end else ""),
        start=start,
        before_name=before_name,
        after_name=after_name.removesuffix(before_key),
        after_arguments=closing.rstrip(),
        separator=closing[len(closing.rstrip()) :],
        end=end[0] if start and end else "",
        before_key=before_key,
        around_value=(before_value, after_text),
        around_text=(before_text, after_text),
    )
    found = form.read(text[gaps.start(1) :].lstrip(), is_last=False)
    return form if found and json.loads(found[0][0].arguments) == _CALLS["probe_1"] else None


def _shared_tag(first: str, second: str) -> str:
    """The end that two texts share, from where a tag opens in it."""
    shared = commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071
    return shared[shared.find("<") :] if "<" in shared else ""
