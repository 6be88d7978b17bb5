"""Tool calls and reasoning, through the chat templates of published models."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings, strategies as st

from omni_core import InvalidRequestError, Omni
from omni_transformers.structured.delta import ReplyEnd
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.reply_parser import ReplyParser
from omni_transformers.tools import formats as tool_formats
from omni_transformers.tools.messages import TOOLS_PROMPT
from support.scripted import Scripted, calls_in
from support.texts import user

CITY = {"type": "string", "enum": ["Oslo", "Rome"], "description": "Where."}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "sights", "description": "What to see.", "parameters": SCHEMA}},
]
CALLS = [("weather", {"city": "Oslo"}), ("sights", {"city": "Rome"})]
OSLO, ROME = (json.dumps(arguments) for _, arguments in CALLS)
HERMES_REPLY = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(a)}}}\n</tool_call>' for name, a in CALLS
)
# By template: the markers that are special tokens in such a model, and how it writes `CALLS`.
FAMILIES = {
    "qwen2_5": ([], HERMES_REPLY),
    "qwen3": (["<think>", "</think>", "<tool_call>", "</tool_call>"], HERMES_REPLY),
    "llama3_1": (
        ["<|python_tag|>"],
        f'<|python_tag|>{{"name": "weather", "parameters": {OSLO}}}; {{"name": "sights", "parameters": {ROME}}}',
    ),
    "mistral_7b_v0_3": (
        ["[TOOL_CALLS]"],
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}}}, {{"name": "sights", "arguments": {ROME}}}]',
    ),
    "mistral_medium_3_5": (
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]sights[ARGS]{ROME}",
    ),
    "gemma": ([], HERMES_REPLY),  # it has neither tools nor a system role
    "smollm2": ([], HERMES_REPLY),
}


@pytest.mark.parametrize("template", FAMILIES)
def test_a_loop_of_calls_in_each_form(template, tmp_path):
    markers, reply = FAMILIES[template]
    model = Scripted(template, tmp_path, markers)
    with model.omni:
        first = model.say(reply, tools=TOOLS)
        assert (calls_in(first), first.text) == (CALLS, "")
        assert "Today's weather." in model.last_prompt
        assert (TOOLS_PROMPT[:20] in model.last_prompt) == (template in ("gemma", "smollm2"))
        assert calls_in(model.say(reply, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]

        calls = [{"id": call.id, "type": "function", "function": vars(call)} for call in first.tool_calls]
        answers = [
            {"role": "tool", "tool_call_id": call.id, "content": f"answer of {call.name}"} for call in first.tool_calls
        ]
        history = [
            {"role": "system", "content": "Be kind."},
            *user("Hi"),
            {"role": "assistant", "content": None, "tool_calls": calls, "refusal": None},
            *answers,
        ]
        second = model.say("It is {cold}.", history, tools=TOOLS)
        assert (second.text, second.tool_calls) == ("It is {cold}.", [])
        assert all(
            text in model.last_prompt for text in ("Be kind.", OSLO, ROME, "answer of weather", "answer of sights")
        )

        # The model wants to say something else, or to give other arguments, and may not.
        named = {"type": "function", "function": {"name": "sights"}}
        strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
        forced = [
            model.say("No.", tools=TOOLS, tool_choice=named, reasoning_effort="none"),
            model.say("No.", tools=TOOLS, tool_choice="required", reasoning_effort="none"),
            model.say(reply.replace("Oslo", "Bonn"), tools=strict),
        ]
        for result in forced:
            assert result.tool_calls
            for _, arguments in calls_in(result):
                jsonschema.validate(arguments, SCHEMA)
        assert [call.name for call in forced[0].tool_calls] == ["sights"]
        assert calls_in(model.say(reply.removeprefix("<|python_tag|>"), tools=TOOLS, tool_choice="required")) == CALLS
        assert model.say("Just text.", tools=strict).text == "Just text."
        assert model.say("{}", tools=TOOLS, response_format={"type": "json_object"}).text == "{}"
        assert not model.say(reply, tools=TOOLS, tool_choice="none").tool_calls


def test_reasoning_comes_apart_also_before_calls_and_structured_output(tmp_path):
    model = Scripted("qwen3", tmp_path, FAMILIES["qwen3"][0])
    thought = "<think>\nSo, a < b.\n</think>\n\n"
    with model.omni:
        result = model.say(thought + "Yes.")
        assert (result.reasoning, result.text) == ("So, a < b.", "Yes.")
        result = model.say(f"{thought}Let me look.\n{HERMES_REPLY}", tools=TOOLS)
        assert (result.reasoning, result.text, calls_in(result)) == ("So, a < b.", "Let me look.", CALLS)
        result = model.say(thought + "no", structured_outputs={"choice": ["no", "yes"]})
        assert (result.reasoning, result.text) == ("So, a < b.", "no")
        assert model.say("Yes.", reasoning_effort="none").reasoning is None
        assert model.last_prompt.endswith("</think>\n\n")

        result = model.say("<think>\nThe Task:\nadd.\n</think>\n\nFour.\nTask: add", stop=["Task:", "\n", "think"])
        assert (result.reasoning, result.text, result.finish_reason) == ("The Task:\nadd.", "Four.", "stop")
        result = model.say(thought + "Yes.", stop="</think>")
        assert (result.reasoning, result.text) == ("So, a < b.", "")

        cut = model.say(HERMES_REPLY, tools=TOOLS, max_tokens=12)
        assert (cut.text, cut.tool_calls, cut.finish_reason) == ('<tool_call>\n{"name": "', [], "length")


def test_a_template_that_opens_the_reasoning_itself(tmp_path):
    model = Scripted("deepseek_r1_distill", tmp_path)
    with model.omni:
        for fields in ({}, {"structured_outputs": {"choice": ["Yes."]}}):
            result = model.say("Hm.\n</think>\n\nYes.", **fields)
            assert (result.reasoning, result.text) == ("Hm.", "Yes.")
        assert model.say("Hm.</think>Yes.", separate_reasoning=False).text == "Hm.</think>Yes."
        with pytest.raises(InvalidRequestError, match="no switch"):
            model.say("", reasoning_effort="none")


def test_another_form_goes_through_the_tokenizers_response_template(tmp_path):
    calls = {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>\w+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    plan = {"open": "<plan>", "close": "</plan>"}  # reasoning in tags that only the response template knows
    fields = {"plan": plan, "tool_calls": calls, "content": {}}
    described = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = Scripted("qwen3_coder", tmp_path, response_template=described)
    reply = "Wait.\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    with model.omni:
        result = model.say(f"<plan>Hm.</plan>{reply}", tools=TOOLS)
        assert (result.reasoning, result.text, calls_in(result)) == ("Hm.", "Wait.", CALLS[:1])
        assert "<function=" in model.last_prompt
        assert model.say("No.", tools=TOOLS, tool_choice="required").tool_calls

        unfinished = reply[: reply.index("lo\n")]
        for cut in (model.say(reply, tools=TOOLS, max_tokens=len(unfinished)), model.say(unfinished, tools=TOOLS)):
            assert (cut.text, cut.tool_calls) == (unfinished, [])
        whole = model.say(reply, tools=TOOLS, max_tokens=len(reply), stop="Oslo")
        assert calls_in(whole) == CALLS[:1]

        box = {"anyOf": [{"$ref": "#/$defs/Box"}, {"type": "null"}]}
        parameters = {"$defs": {"Box": {"type": "object"}}, "properties": {"city": box}}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
        assert calls_in(model.say(reply.replace("Oslo", '{"a": 2}'), tools=tools)) == [("weather", {"city": {"a": 2}})]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", " ", "\n", "a", "{", "}", '{"name": "weather"}']


def parts(pieces, form=tool_formats.HERMES, is_cut=False):
    parser = ReplyParser(ReplyFormat(tools=TOOLS, tool_format=form, think_tags=("<think>", "</think>")), None)
    added = [*(parser.add(piece) for piece in pieces), parser.add("", end=ReplyEnd(is_cut))]
    calls = [call for each in added for call in each.calls]
    return "".join(each.reasoning for each in added), "".join(each.content for each in added), calls


@pytest.mark.parametrize(
    "form", [tool_formats.HERMES, tool_formats.LLAMA, tool_formats.MISTRAL_LIST, tool_formats.MISTRAL_NAMED]
)
@pytest.mark.parametrize("after", [" here.", "` tag.", " {broken} one."])
def test_a_marker_that_opens_no_call_stays_as_written_and_hides_no_later_call(form, after):
    prose = f"Put a \n {form.opener}{after}"
    arguments = ['{"v": 0}', '{"v": false}', '{"v": 0.00}', '{"v": 0.0}']
    calls = form.start + form.separator.join(form.write("weather", each) for each in arguments) + form.end
    text = f"{prose}\n{form.opener}{calls.removeprefix(form.opener)}"
    assert parts(prose, form) == ("", prose, [])
    assert parts(text, form) == parts([text], form) == ("", prose, [("weather", each) for each in arguments])


@pytest.mark.parametrize(("text", "special_token", "stop"), [(" \n", "", "\n"), (" ", "<s>", "<s>")])
def test_a_stop_string_ends_a_reply_at_once_although_its_start_could_open_reasoning(text, special_token, stop):
    parser = ReplyParser(ReplyFormat(think_tags=("<think>", "</think>")), None)
    parser.set_stop_strings([stop])
    assert (parser.add(text, special_token).content, parser.found_stop_string) == (" ", True)


def test_a_call_that_is_cut_in_its_closing_tag_leaves_no_text():
    assert parts(tool_formats.HERMES.write("weather", "{}")[:-5]) == ("", "", [("weather", "{}")])


@pytest.mark.parametrize("form", [tool_formats.HERMES, tool_formats.MISTRAL_NAMED])
@pytest.mark.parametrize(("written", "read"), [("null", "{}"), ('{\n"a": "b\n\\"\t"}', '{\n"a": "b\\n\\"\\t"}')])
def test_arguments_that_are_null_or_have_raw_line_breaks(form, written, read):
    assert parts(form.write("weather", written), form) == ("", "", [("weather", read)])


@pytest.mark.parametrize("split", [list, lambda text: [text]])
def test_calls_that_end_the_reasoning_count_unless_the_model_goes_on(split):
    thought = f"Use <tool_call> tags.\n{HERMES_REPLY}"
    for end in ("", "\n</think>\n\n"):
        assert parts(split(f"<think>{thought}{end}")) == (
            "Use <tool_call> tags.",
            "",
            [("weather", OSLO), ("sights", ROME)],
        )
    assert parts(split(f"<think>{thought}"), is_cut=True) == (thought, "", [])
    assert parts(split(f"<think>{thought}\nOr not.</think>")) == (f"{thought}\nOr not.", "", [])
    assert parts(split(f"<think>{thought}</think>No.")) == (thought, "No.", [])


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9), st.sampled_from([tool_formats.HERMES, tool_formats.LLAMA]))
def test_the_parts_of_a_reply_do_not_depend_on_its_tokens_and_no_letter_is_lost(fragments, form):
    text = "".join(fragments)
    reasoning, content, calls = parts(text, form)
    assert (reasoning, content, calls) == parts([text], form)
    letters = (reasoning + content).replace("tool_call", "").count("a") + 2 * len(calls)
    assert letters == text.replace("tool_call", "").count("a")


def test_what_is_refused_and_which_hints_are_accepted(llama):
    cases = [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "no tool named 'x'"),
        ({"tools": TOOLS * 2}, "the same name"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "tool_calls"),
        ({"messages": None, "prompt": "a", "tools": TOOLS}, "they need messages"),
    ]
    with Omni(llama) as omni:
        for fields, cause in cases:
            with pytest.raises(InvalidRequestError, match=cause):
                omni.chat([{"messages": user("Hi"), **fields}])
        hints = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
        plain, hinted = omni.chat([{}, hints], messages=user("Hi"), seed=1, max_tokens=5)
        assert plain.token_ids == hinted.token_ids


def test_the_docs_quote_the_system_prompt():
    assert TOOLS_PROMPT.format(tools="...") in (Path(__file__).parents[2] / "docs/tools.md").read_text()
