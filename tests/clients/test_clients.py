"""Tool loops, typed answers and retrieval, with other people's clients against a real server."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.scripted_server import scripted_server
from support.texts import user

pytestmark = pytest.mark.xdist_group("clients")
TESTS = Path(__file__).parents[1]
CLIENTS_PYTHON = TESTS.parent / ".venv/clients/bin/python"
# Without these, the clients would fetch a table of prices, or send traces to their makers.
NO_TELEMETRY = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


class Verdict(BaseModel):
    is_true: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


@pytest.mark.skipif(not CLIENTS_PYTHON.exists(), reason="`make test` installs the clients")
def test_applications_of_langchain_litellm_pydantic_ai_and_openai_agents(server):
    url = f"{server.url}/v1"
    environment = os.environ | NO_TELEMETRY | {"OPENAI_API_KEY": "none", "OPENAI_BASE_URL": url}
    command = [CLIENTS_PYTHON, TESTS / "clients/application.py", url]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_chat_with_a_call_whole_and_streamed(server):
    request = {"model": "agent", "messages": user("Hi"), "tools": [{"type": "function", "function": WEATHER}]}
    [whole] = server.client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.client.chat.completions.create(**request, stream=True, stream_options=options))
    for chunk in chunks:
        state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "I need the weather.")
        assert not choice.message.content
    assert 0 < chunks[0].usage.completion_tokens < chunks[-2].usage.completion_tokens
    assert chunks[-2].usage.total_tokens == chunks[-1].usage.total_tokens


def test_a_loop_of_responses_whose_every_event_has_openais_type(server):
    request = {
        "model": "agent",
        "tools": [{"type": "function", "strict": False, **WEATHER}],
        "instructions": "Be brief.",
    }
    first = Response.model_validate(server.http.post("/v1/responses", json=request | {"input": "Hi"}).json())
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name, first.status) == ("I need the weather.", "weather", "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    history = [*user("Hi"), *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}]
    with server.client.responses.stream(**request, input=history) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == "It is cold"

    for conversation in ({"input": "Hi"}, {"input": "Hi", "tools": []}):
        lines = server.http.post("/v1/responses", json=request | conversation | {"stream": True}).text.splitlines()
        adapter = TypeAdapter(ResponseStreamEvent)
        events = [adapter.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data:")]
        assert [f"event: {event.type}" for event in events] == [line for line in lines if line.startswith("event:")]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_typed_answers_from_a_real_model(server):
    question = "Is snow white?"
    chat = server.client.chat.completions.parse(model="smol", messages=user(question), response_format=Verdict)
    response = server.client.responses.parse(model="smol", input=question, text_format=Verdict)
    assert isinstance(chat.choices[0].message.parsed, Verdict)
    assert isinstance(response.output_parsed, Verdict)
    cut = server.client.responses.create(model="smol", input=question, max_output_tokens=2, temperature=0)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
