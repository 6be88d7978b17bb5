"""The route `/v1/responses`. It is stateless: each request brings its whole conversation."""

from functools import partial
from typing import Annotated

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field

from omni_core import ChatRequest
from omni_server.context import context_of, wait_for
from omni_server.protocol.openapi import Body
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.replies.json_replies import json_reply
from omni_server.protocol.replies.responses import ResponseWriter
from omni_server.protocol.replies.sse import stream_reply
from omni_server.protocol.requests.fields import Fields
from omni_server.protocol.requests.responses import ResponseOptions, adapt_response_fields
from omni_server.protocol.requests.responses_tools import ToolSet
from omni_server.protocol.requests.text import ParsedTextBody, StreamOptions, adapt_template_options, parse_text_body
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()
_BODY = Body(
    [ChatRequest, StreamOptions, ResponseOptions],
    omit=[
        *("messages", "prompt", "n", "max_tokens", "response_format", "reasoning_effort"),
        *("logprobs", "echo", "prompt_logprobs", "return_token_ids"),
    ],
    other_fields={"max_output_tokens": Annotated[int, Field(ge=1, description="Default: until the context is full.")]},
)


@router.model_route("/v1/responses", _BODY, queues=[ChatRequest])
async def responses(request: HttpRequest) -> Response:
    """Replies to a conversation, with reasoning, text and calls of functions as separate items."""
    context = context_of(request)
    parsed, options, tool_set = await read_body(request, _parse_body)
    context.warn([*parsed.warnings, *tool_set.warnings])
    writer = ResponseWriter(context, parsed, options, tool_set)
    generate = partial(context.generate, parsed.model, parsed.requests)
    if parsed.streams:
        events = (writer.step_events, writer.last_events, writer.error_events)
        return await stream_reply(request, generate, *events, has_named_events=True)
    [result] = await wait_for(request, generate())
    return await json_reply(partial(writer.whole, result), num_values=0)


def _parse_body(service: Service, fields: Fields) -> tuple[ParsedTextBody, ResponseOptions, ToolSet]:
    model = service.take_chat_model(fields)
    options, tool_set = adapt_response_fields(fields)
    adapt_template_options(fields)
    return parse_text_body(service, model, fields, [{}]), options, tool_set
