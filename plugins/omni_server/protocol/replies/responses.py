"""Writes a language model's reply in the shape of OpenAI's Responses API, whole or as events."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from omni_core import ChatRequest, Progress, Result, ToolCall
from omni_server.context import RequestContext
from omni_server.protocol.replies.call_pieces import CallPiece, CallPieces, whole_calls
from omni_server.protocol.replies.json_replies import digest_field, warnings_field
from omni_server.protocol.requests.responses import ResponseOptions
from omni_server.protocol.requests.responses_tools import ToolSet
from omni_server.protocol.requests.text import ParsedTextBody

JsonObject = dict[str, Any]
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}  # of the one part of each type of item
_ID_PREFIXES = {"function_call": "fc", "custom_tool_call": "ctc", "tool_search_call": "tsc"}


class ResponseWriter:
    """Builds the items of one response, and yields the events that tell of each change."""

    def __init__(
        self, context: RequestContext, parsed: ParsedTextBody, options: ResponseOptions, tool_set: ToolSet
    ) -> None:
        self._context = context
        self._tool_set = tool_set
        self._parsed = parsed
        self._options = options
        self._created = int(time.time())
        self._numbers = count()
        self._has_begun = False
        self._items: list[JsonObject] = []  # those that are done
        self._open_type: str | None = None  # of the item that is being written
        self._open_text = ""
        self._call_pieces = CallPieces()
        self._open_call: JsonObject | None = None  # whose arguments so far are the open text

    def whole(self, result: Result) -> JsonObject:
        """The response as one object."""
        events = [
            *self._add(result.reasoning, result.text, whole_calls(result.tool_calls)),
            *self.last_events([result]),
        ]
        return events[-1]["response"]

    def step_events(self, step: Progress) -> Iterator[JsonObject]:
        if not self._has_begun:
            yield from self._begin()
        data = step.data or {}
        yield from self._add(data.get("reasoning"), step.text, list(self._call_pieces.of_step(step)))

    def last_events(self, results: list[Result]) -> Iterator[JsonObject]:
        [result] = results
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if self._open_type != "message" and not result.tool_calls and not result.text:  # clients expect a message
            yield from self._close(status)
            yield from self._open("message")
        yield from self._close(status)
        yield self._event(status, response=self._response(status) | _totals(result))

    def error_events(self, body: JsonObject) -> Iterator[JsonObject]:
        """Report a failure twice. OpenAI's library raises at the first event, and Codex reads only the second."""
        if not self._has_begun:
            yield from self._begin()
        details = {name: body["error"][name] for name in ("code", "message", "param")}
        yield {"type": "error", "sequence_number": next(self._numbers), **details, **body}
        code = "server_error" if body["error"]["type"] == "server_error" else "invalid_prompt"  # the API has few codes
        error = {"code": code, "message": details["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    def _begin(self) -> Iterator[JsonObject]:
        self._has_begun = True
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _add(self, reasoning: str | None, text: str | None, calls: Sequence[CallPiece]) -> Iterator[JsonObject]:
        for item_type, delta in (("reasoning", reasoning), ("message", text)):
            if delta:
                if self._open_type != item_type:
                    yield from self._open(item_type)
                self._open_text += delta
                yield self._part_event(f"{_PART_TYPES[item_type]}.delta", delta=delta, logprobs=[])
        for piece in calls:
            if self._tool_set.is_function(piece.call.name):
                yield from self._add_to_function_call(piece)
            elif piece.is_last:  # its input is made from all its arguments
                yield from self._close("completed")
                yield from self._add_other_call(piece.call)

    def _add_to_function_call(self, piece: CallPiece) -> Iterator[JsonObject]:
        if piece.is_first or self._open_call is None:
            yield from self._close("completed")
            self._open_call = self._call_item(piece.call)
            self._open_text = ""
            yield self._item_event("added", self._open_call | {"arguments": "", "status": "in_progress"})
        item = self._open_call
        text = piece.call.arguments[len(self._open_text) :] if piece.is_last else piece.text
        self._open_text += text
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._event("function_call_arguments.delta", **place, delta=text)
        if piece.is_last:
            self._open_call = None
            yield self._event("function_call_arguments.done", **place, arguments=self._open_text, name=item["name"])
            yield from self._finish_item(item | {"arguments": self._open_text, "status": "completed"})

    def _add_other_call(self, call: ToolCall) -> Iterator[JsonObject]:
        item = self._call_item(call)
        if "input" in item:
            place = {"item_id": item["id"], "output_index": len(self._items)}
            yield self._item_event("added", item | {"input": "", "status": "in_progress"})
            yield self._event(f"{item['type']}_input.delta", **place, delta=item["input"])
            yield self._event(f"{item['type']}_input.done", **place, input=item["input"], name=item["name"])
        else:
            yield self._item_event("added", item | {"status": "in_progress"})
        yield from self._finish_item(item | {"status": "completed"})

    def _call_item(self, call: ToolCall) -> JsonObject:
        item = self._tool_set.call_item(call)
        return item | {"id": self._item_id(_ID_PREFIXES[item["type"]])}

    def _open(self, item_type: str) -> Iterator[JsonObject]:
        yield from self._close("completed")
        self._open_type = item_type
        self._open_text = ""
        yield self._item_event("added", self._open_item("in_progress", parts=[]))
        yield self._part_event("content_part.added", part=self._open_part())

    def _close(self, status: str) -> Iterator[JsonObject]:
        if self._open_call:  # it was cut short, or is malformed
            item, self._open_call = self._open_call, None
            yield from self._finish_item(item | {"arguments": self._open_text, "status": "incomplete"})
        if self._open_type is None:
            return
        yield self._part_event(f"{_PART_TYPES[self._open_type]}.done", text=self._open_text, logprobs=[])
        yield self._part_event("content_part.done", part=self._open_part())
        yield from self._finish_item(self._open_item(status, parts=[self._open_part()]))
        self._open_type = None

    def _finish_item(self, item: JsonObject) -> Iterator[JsonObject]:
        yield self._item_event("done", item)
        self._items.append(item)

    def _open_item(self, status: str, parts: list[JsonObject]) -> JsonObject:
        item = {"id": self._open_id(), "type": self._open_type, "status": status, "content": parts}
        if self._open_type == "message":
            return {**item, "role": "assistant"}
        return {**item, "summary": []}

    def _open_part(self) -> JsonObject:
        if self._open_type == "message":
            return {"type": "output_text", "text": self._open_text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": self._open_text}

    def _open_id(self) -> str:
        return self._item_id("msg" if self._open_type == "message" else "rs")

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._context.id}{len(self._items)}"

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, change: str, item: JsonObject) -> JsonObject:
        return self._event(f"output_item.{change}", output_index=len(self._items), item=item)

    def _part_event(self, name: str, **fields: object) -> JsonObject:
        return self._event(name, item_id=self._open_id(), output_index=len(self._items), content_index=0, **fields)

    def _response(self, status: str) -> JsonObject:
        [fields] = self._parsed.requests
        return {
            "id": f"resp_{self._context.id}",
            "object": "response",
            "created_at": self._created,
            "model": self._parsed.shown_model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._items),
            "store": False,
            "seed": self._parsed.seed,
            "max_output_tokens": fields.get("max_tokens"),
            "parallel_tool_calls": fields.get("parallel_tool_calls", True),
            **self._options.model_dump(include={"instructions", "tools", "tool_choice"}),
            **warnings_field(self._context.warnings),
        }


def _totals(result: Result) -> JsonObject:
    """The fields of a response that are known only once it has ended."""
    assert isinstance(result.request, ChatRequest)
    [output] = result.outputs
    usage = {
        "input_tokens": output.prompt_tokens,
        "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(output.token_ids),
        "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
        "total_tokens": output.prompt_tokens + len(output.token_ids),
    }
    sampling = {"temperature": result.request.temperature, "top_p": result.request.top_p}
    return {"usage": usage, "generator_device": output.generator_device, **sampling, **digest_field(output.digest)}
