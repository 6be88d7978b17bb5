"""The bodies that agents such as Codex send, and what a reply says besides its text. The model follows a script."""

import asyncio
import json
from urllib.parse import unquote

import pytest
import torch
import transformers
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from omni_core import AsyncOmni, GenerationError, Probe
from omni_server.protocol.replies import sse
from omni_server.protocol.replies.headers import warnings_header
from omni_transformers.tiny import save_language_model
from support.serving import in_process
from support.texts import user

EVENT = TypeAdapter(ResponseStreamEvent)
OBJECT = {"type": "object", "properties": {}}
RUN = {"type": "function", "name": "run", "strict": False, "defer_loading": False, "parameters": OBJECT}
SKY = {"type": "namespace", "name": "mcp__sky", "description": "Of the sky.", "tools": [RUN | {"name": "weather"}]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": OBJECT}
CODEX = {
    "input": [{"type": "message", "id": "a", "role": "developer", "content": text} for text in "AB"] + user("Hi"),
    "tools": [RUN, SKY, PATCH, SEARCH, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "client_metadata": {"thread_id": "a"},
}


class Scripted(Probe):
    """A served model that says `reply`, and keeps its last `request`."""

    def __init__(self, folder):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._scripts = {}
        self.reply = ""
        self.omni = AsyncOmni(folder, platform="cpu", probes=[self])

    def on_step_input(self, ticket, inputs):
        self._scripts.setdefault(ticket, iter(self._tokenizer.encode(self.reply)))
        return inputs

    def on_step_output(self, ticket, logits):
        token = next(self._scripts[ticket], self._tokenizer.eos_token_id)
        return (torch.arange(len(logits)) == token).to(logits) * 100

    def post(self, body, path="/v1/responses", reply="ok"):
        async def scenario():
            async with in_process({"chat": self.omni}) as http:
                self.omni.engine.policy = self._note_request
                return await http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

        self.reply = reply
        return asyncio.run(scenario())

    def _note_request(self, request):
        self.request = request


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Scripted(save_language_model("llama", tmp_path_factory.mktemp("agent"), max_position_embeddings=2048))
    with model.omni:
        yield model


def events_in(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(
    ("name", "arguments", "item", "answer"),
    [
        ("mcp__sky__weather", {"a": 1}, {"name": "weather", "namespace": "mcp__sky", "arguments": '{"a": 1}'}, None),
        ("patch", {"input": " é\n"}, {"type": "custom_tool_call", "name": "patch", "input": " é\n"}, None),
        ("tool_search", {"q": "a"}, {"type": "tool_search_call", "arguments": {"q": "a"}}, [SKY | {"name": "sea"}]),
    ],
)
def test_a_loop_of_codex(model, name, arguments, item, answer):
    call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    reply = model.post(CODEX | {"stream": True}, reply=call)
    events = events_in(reply)
    for event in events:
        EVENT.validate_python(event)
    [made] = events[-1]["response"]["output"]
    assert made.items() >= item.items()
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == [made]
    for word in ("web_search", "verbosity", "grammar of patch"):
        assert word in reply.headers["x-warnings"]
    offered = {tool["function"]["name"]: tool["function"].get("description") for tool in model.request.tools}
    assert list(offered) == ["run", "mcp__sky__weather", "patch", "tool_search"]
    assert "start: PATCH" in offered["patch"]

    output = {"type": f"{made['type']}_output", "output": "done"}
    if answer:
        output = {"type": "tool_search_output", "tools": answer}
    history = [*CODEX["input"], made, output | {"call_id": made["call_id"]}]
    assert Response.model_validate(model.post(CODEX | {"input": history}).json()).output_text == "ok"
    *_, called, answered = model.request.messages
    function = called["tool_calls"][0]["function"]
    assert function["name"] == name
    assert function["arguments"] in (arguments, json.dumps(arguments))
    assert answered["content"] == ("You can now call: sea__weather" if answer else "done")
    assert len(model.request.tools) == 4 + bool(answer)


def test_allowed_tools_on_both_routes(model):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    assert model.post(CODEX | {"tool_choice": choice}).status_code == 200
    assert [tool["function"]["name"] for tool in model.request.tools] == ["patch"]

    first, second = ({"type": "function", "function": {"name": name}} for name in "ab")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [second]}}
    body = {"messages": user("Hi"), "tools": [first, second], "tool_choice": choice, "max_tokens": 1}
    assert model.post(body, "/v1/chat/completions").status_code == 200
    assert (model.request.tools, model.request.tool_choice) == ([second], "required")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": {"type": "web_search"}}, "tool_choice: a tool of the type 'web_search' cannot be chosen"),
        ({"tool_choice": {"type": "function", "name": "no"}}, "tool_choice: no tool has the name 'no'"),
        ({"tool_choice": {"type": "allowed_tools", "tools": 1}}, "tool_choice: its tools must be a list of objects"),
        ({"tools": [SKY, RUN | {"name": "mcp__sky__weather"}]}, "tools: two tools would both have the name"),
        ({"tools": [SKY | {"tools": [RUN | {"name": f"f{n}"} for n in range(1025)]}]}, "tools: it is over"),
        ({"include": ["message.output_text.logprobs"]}, "include: this route gives no logprobs"),
    ],
)
def test_a_refusal_is_in_plain_words(model, fields, cause):
    assert model.post(CODEX | fields).json()["error"]["message"].startswith(cause)


def test_a_reply_can_repeat_half_an_emoji(model):
    tools = [{"type": "web_search", "note": "\ud83d"}]
    assert model.post({"input": "Hi", "tools": tools}).json()["tools"] == tools


def test_a_history_with_a_refusal_old_reasoning_and_half_an_emoji(model):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    call = {"type": "function_call", "call_id": "c", "name": "run", "arguments": r'["\ud83d", "\\ud83d\ud83d\ude00"]'}
    answer = {"type": "function_call_output", "call_id": "c", "output": "x"}
    history = [*user("a"), thought("old"), refusal, *user("b"), thought("new"), call, answer]
    assert model.post({"input": history, "tools": [RUN], "reasoning": {"context": "current_turn"}}).status_code == 200
    _, refused, _, called, _ = model.request.messages
    assert refused == {"role": "assistant", "content": [{"type": "text", "text": "No."}]}
    assert called["reasoning_content"] == "new"
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == ["\ufffd", "\\ud83d😀"]


@pytest.mark.parametrize("reply", ["<think>" + "a" * 99, "a" * 99, '<tool_call>\n{"name": "run", "arguments": {"a": "'])
def test_no_item_that_was_cut_is_completed(model, reply):
    response = model.post({"input": "Hi", "tools": [RUN], "max_output_tokens": 45}, reply=reply).json()
    assert {item["status"] for item in response["output"]} == {"incomplete"}


def test_a_silent_stream_sends_comments_and_a_late_failure_ends_the_response(model, monkeypatch):
    async def fail_late(*arguments, **keywords):
        await asyncio.sleep(0.05)
        raise GenerationError("it broke")

    monkeypatch.setattr(model.omni, "generate", fail_late)
    monkeypatch.setattr(sse, "_TICK_SECONDS", 0)
    reply = model.post({"input": "Hi", "stream": True})
    assert reply.text.startswith(": keep-alive\n\n")
    created, _, error, failed = (EVENT.validate_python(event) for event in events_in(reply))
    assert (created.type, error.type, failed.type) == ("response.created", "error", "response.failed")
    assert (failed.response.status, failed.response.error.message) == ("failed", "it broke")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/chat/completions", {"messages": user("a")}),
        ("/v1/responses", {"input": "a"}),
    ],
)
def test_a_text_route_carries_the_warnings(model, monkeypatch, path, body, streams):
    generate = model.omni.generate

    async def warn(*arguments, **keywords):
        results = await generate(*arguments, **keywords)
        for result in results:
            result.outputs[0].warnings += ["né\r\n100%", "see /usr/lib/a.txt"]
        return results

    monkeypatch.setattr(model.omni, "generate", warn)
    reply = model.post(body | {"stream": streams}, path)
    last = events_in(reply)[-1] if streams else reply.json()
    assert last.get("response", last)["warnings"] == ["né\r\n100%", "see a.txt"]
    if not streams:
        assert unquote(reply.headers["x-warnings"]) == "né\r\n100%; see a.txt"


def test_the_header_of_warnings_is_bounded_and_cut_between_characters():
    [value] = warnings_header(["\ud83d", "é" * 9999]).values()
    assert 1900 < len(value) <= 2000
    assert unquote(value, errors="strict").endswith("éé...")


def test_a_calls_arguments_are_streamed_in_pieces_on_both_routes(model):
    arguments = json.dumps({"a": "x" * 30})
    call = f'<tool_call>\n{{"name": "run", "arguments": {arguments}}}\n</tool_call>'
    events = events_in(model.post({"input": "Hi", "tools": [RUN], "stream": True}, reply=call))
    pieces = [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]
    assert len(pieces) > 1
    assert "".join(pieces) == arguments == events[-1]["response"]["output"][0]["arguments"]

    body = {"messages": user("Hi"), "tools": [{"type": "function", "function": {"name": "run"}}], "stream": True}
    events = events_in(model.post(body, "/v1/chat/completions", reply=call))
    pieces = [piece for event in events for piece in event["choices"][0]["delta"].get("tool_calls") or ()]
    assert {piece["index"] for piece in pieces} == {0}
    assert ["id" in piece for piece in pieces] == [True] + [False] * max(len(pieces) - 1, 1)
    assert "".join(piece["function"]["arguments"] for piece in pieces) == arguments
