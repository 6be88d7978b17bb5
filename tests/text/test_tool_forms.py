"""Each family's own form of calls and reasoning. What a published template writes is the oracle for what is read."""

import json

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from omni_transformers.structured.delta import ReplyEnd
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.reply_parser import ReplyParser
from omni_transformers.tools.messages import TOOLS_PROMPT, ToolMessages
from support.scripted import TEMPLATES, Scripted, calls_in
from support.texts import user

pytestmark = pytest.mark.skipif(not TEMPLATES.exists(), reason="`make test` installs the templates")

SCHEMA = {
    "type": "object",
    "$defs": {"Box": {"type": "object", "properties": {"sides": {"type": "array"}}, "additionalProperties": False}},
    "properties": {
        "body": {"type": "string"},
        "box": {"$ref": "#/$defs/Box"},
        "code": {"type": "string"},
        "count": {"type": "integer", "maximum": 9},
        "day": {"type": "string", "pattern": "^[0-9]{2}$"},
        "mode": {"type": "string", "enum": ["new", "newer"]},
        "safe": {"type": "boolean"},
    },
    "required": ["body", "count"],
    "additionalProperties": False,
}
for each in SCHEMA["properties"].values():
    each["description"] = "A part."
BODY = '  if a < b:\n\tprint("é", {1})\n'
ARGUMENTS = {"body": BODY, "box": {"sides": [1.5, 2]}, "code": "007", "count": 3, "mode": "new", "safe": True}
CALLS = [("write", ARGUMENTS), ("rest", {})]
NO_ARGUMENTS = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest", "description": "Rests.", "parameters": NO_ARGUMENTS}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
THINK = ["<think>", "</think>"]
GLM = [*THINK, "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"]
# By template: such a model's special tokens, and how it writes the reasoning "Hm." after the template's own start.
FAMILIES = {
    "qwen3_6": ([*THINK, "<tool_call>", "</tool_call>"], "Hm.\n</think>\n\n"),
    "qwen3_coder_next": ([], ""),
    "glm4_7": (GLM, "Hm.</think>"),
    "glm4moe": (GLM, "<think>Hm.</think>\n"),
    "deepseekv4_1_flash": ([*THINK, "｜DSML｜"], "Hm.</think>"),  # noqa: RUF001
    "gemma4_v5": (["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], ""),
    "olmo3_instruct": (["<function_calls>", "</function_calls>"], ""),
}
WITH_OWN_FORM = ("deepseekv4", "gemma4", "glm", "laguna", "lfm2_2_5", "lfm3", "nemotron", "olmo3_instruct", "qwen3_")


def render(template, messages, tools=()):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    options = {"tools": list(tools) or None, "bos_token": "", "eos_token": ""}
    return render_jinja_template([messages], chat_template=source, **options)[0][0]


def form_of(template):
    return ToolMessages(lambda messages, tools: render(template, messages, tools)).form


def assistant(calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": each["name"], "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def written_by(template, calls):
    """The calls as the template writes them."""
    form = form_of(template)
    text = render(template, [*user("Hi"), assistant(calls)]).partition("Hi")[2]
    closer = form.end or form.after_arguments
    return text[text.index(form.opener) : text.rindex(closer) + len(closer)]


def parsed(pieces, form):
    parser = ReplyParser(ReplyFormat(tools=TOOLS, tool_format=form.for_tools(TOOLS, ())), None)
    added = [*map(parser.add, pieces), parser.add("", end=ReplyEnd(is_cut=False))]
    calls = [(call.name, json.loads(call.arguments)) for each in added for call in each.calls]
    for index, each in enumerate(added):  # what is streamed of a call is how the finished one begins
        finished = next((later.calls[0] for later in added[index + 1 :] if later.calls), None)
        if each.begun_call and finished:
            assert finished.name == each.begun_call.name
            assert finished.arguments[:-1].startswith(each.begun_call.arguments)
    return "".join(each.content for each in added), calls


def test_the_calls_that_each_template_writes_are_read_back_whole_or_by_the_letter():
    paths = [path for start in WITH_OWN_FORM for path in TEMPLATES.glob(f"{start}*.jinja")]
    templates = sorted(path.stem for path in paths if "training" not in path.stem)
    assert len(templates) > 50
    for template in templates:
        form = form_of(template)
        calls = CALLS
        if template == "lfm2_2_5_vl_v2":  # it does not escape its own quotes
            calls = [("write", ARGUMENTS | {"body": " a\n"})]
        prose = f"See the {form.opener}, here."
        text = f"{prose}\n{written_by(template, calls)}"
        assert parsed(text, form) == parsed([text], form) == (prose, calls), template
        cut = text[: text.index("007")]
        assert parsed(cut, form) == (cut, []), template


@pytest.mark.parametrize("template", [*FAMILIES, "qwen2_5"])
def test_a_long_text_streams_as_it_is_written(template):
    form = form_of(template)
    body = "<p>A \\ 'line' é\t\"</p>\n" * 40
    text = written_by(template, [("write", {"count": 3, "body": body})])
    assert parsed(text, form) == ("", [("write", {"count": 3, "body": body})])
    parser = ReplyParser(ReplyFormat(tools=TOOLS, tool_format=form.for_tools(TOOLS, ())), None)
    begun = [each.begun_call.arguments for each in map(parser.add, text[: len(text) // 2]) if each.begun_call]
    assert len(set(begun)) > 15
    assert begun[-1].count("line") > 12


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"type": ["string", "null"]}, '"a"', '"a"'),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, "['a\\'', True, {'b': None}]", ["a'", True, {"b": None}]),
        ({}, "[1] or so", "[1] or so"),
    ],
)
def test_a_value_between_tags_takes_the_type_of_its_schema(schema, written, read):
    tools = [{"function": {"name": "write", "parameters": {"properties": {"a": schema}}}}]
    form = form_of("qwen3_6").for_tools(tools, ())
    [call], rest = form.read(written_by("qwen3_6", [("write", {"a": written})]), is_last=False)
    assert (json.loads(call.arguments), rest) == ({"a": read}, "")


@pytest.mark.parametrize("template", FAMILIES)
def test_strict_or_not_a_model_keeps_its_own_form(template, tmp_path):
    markers, thought = FAMILIES[template]
    model = Scripted(template, tmp_path, markers)
    reply = thought + written_by(template, CALLS).replace("{sides:", '{"sides":')  # a grammar holds it to JSON
    with model.omni:
        for fields in ({"tools": TOOLS}, {"tools": STRICT}, {"tools": [TOOLS[0], STRICT[1]]}):
            result = model.say(reply, max_tokens=900, **fields)
            assert (result.reasoning, result.text, calls_in(result)) == ("Hm." if thought else None, "", CALLS)
            assert TOOLS_PROMPT[:20] not in model.last_prompt
        assert model.say(thought + "Just text.", tools=STRICT).text == "Just text."

        # The model wants to give other arguments, or no call at all, and may not.
        tools = [{"type": "function", "function": {"name": "write", "parameters": without("body", "code", "box")}}]
        wrong = thought + written_by(template, [("write", {"count": 77, "day": "Monday", "mode": "old"})])
        for script in (wrong, thought + "No."):
            fields = {"parallel_tool_calls": False, "reasoning_effort": None if thought else "none"}
            result = model.say(script, tools=tools, tool_choice="required", **fields)
            [(_, arguments)] = calls_in(result)
            jsonschema.validate(arguments, tools[0]["function"]["parameters"])


def without(*names):
    properties = {name: schema for name, schema in SCHEMA["properties"].items() if name not in names}
    return SCHEMA | {"properties": properties, "required": list(properties)}


def test_a_schema_that_ties_arguments_together_is_held_as_json(tmp_path):
    model = Scripted("qwen3_coder", tmp_path)
    either = {"anyOf": [without(*SCHEMA["properties"].keys() - {name}) for name in ("safe", "mode")]}
    tools = [{"type": "function", "function": {"name": "write", "parameters": either}}]
    with model.omni:
        [(_, arguments)] = calls_in(model.say("No.", tools=tools, tool_choice="required", parallel_tool_calls=False))
    jsonschema.validate(arguments, either)


def test_gemmas_thought_channel(tmp_path):
    model = Scripted("gemma4_v5", tmp_path, FAMILIES["gemma4_v5"][0])
    with model.omni:
        for fields in ({}, {"structured_outputs": {"choice": ["Yes."]}}):
            result = model.say("<|channel>thought\nHm.\n<channel|>Yes.", reasoning_effort="high", **fields)
            assert (result.reasoning, result.text) == ("Hm.", "Yes.")


def test_gpt_oss_channels(tmp_path):
    model = Scripted("gptoss", tmp_path, HARMONY)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer = f"{thought}<|channel|>final<|message|>Yes."
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False)
    call = f"{thought}<|channel|>commentary to=functions.write <|constrain|>json<|message|>{arguments}"
    templates_call = thought + render("gptoss", [*user("Hi"), assistant(CALLS[:1])]).rpartition("<|start|>assistant")[2]
    with model.omni:
        for fields in ({}, {"structured_outputs": {"choice": ["Yes."]}}, {"tools": STRICT}):
            result = model.say(answer, **fields)
            assert (result.reasoning, result.text) == ("Hm.", "Yes.")
        assert model.say(answer, separate_reasoning=False).text == "<|channel|>analysis<|message|>Hm.<|end|>Yes."
        for reply, tools in ((call, TOOLS), (call, STRICT), (templates_call, TOOLS)):
            result = model.say(reply, tools=tools)
            assert (result.reasoning, result.text, calls_in(result)) == ("Hm.", "", CALLS[:1])
        cut = model.say(call[:-3], tools=TOOLS)
        assert (cut.text.endswith(call[-30:-3]), cut.tool_calls) == (True, [])

        answers = [{"role": "tool", "tool_call_id": name, "content": f"answer of {name}"} for name, _ in CALLS]
        developer = {"role": "developer", "content": "Be kind."}
        model.say(answer, [developer, *user("Hi"), assistant(CALLS) | {"reasoning": "So."}, *answers], tools=TOOLS)
    for name, _ in CALLS:
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>"answer of {name}"' in model.last_prompt
    assert all(text in model.last_prompt for text in ("Be kind.", "analysis<|message|>So.", "to=functions.rest"))
