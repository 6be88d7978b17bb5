"""The route `/tokenize`, in vLLM's shape."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field

from omni_core import ChatRequest, ClassifyRequest, EmbedRequest, RouteOptions
from omni_server.context import service_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.openapi import Body
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.replies.json_replies import json_reply
from omni_server.protocol.requests.chat_messages import adapt_messages
from omni_server.protocol.requests.fields import Fields, take_options
from omni_server.protocol.requests.text import TemplateOptions, adapt_template_options
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()


class TokenizeOptions(RouteOptions):
    add_special_tokens: bool | None = Field(None, description="For a prompt. Default: true.")
    return_token_strs: bool = Field(False, description="Also give each token's entry in the vocabulary.")


_BODY = Body(
    [TokenizeOptions, TemplateOptions],
    other_fields={
        "prompt": str,
        "messages": Annotated[list[dict[str, Any]], Field(description="They go through the chat template.")],
        "tools": list[dict[str, Any]],
        "chat_template_kwargs": dict[str, Any],
    },
)


@router.model_route("/tokenize", _BODY)
async def tokenize(request: HttpRequest) -> Response:
    """Gives the tokens that a model would read for a prompt or a conversation, even if they are too many for it."""
    service = service_of(request)
    model, fields, options = await read_body(request, _parse_body, inputs_field="prompt")
    work = partial(service.models[model].engine.tokenize, fields, options.add_special_tokens is not False)
    tokens = await wait_for(request, asyncio.get_running_loop().run_in_executor(service.tokenizing_thread, work))
    body = {
        "count": len(tokens.ids),
        "max_model_len": tokens.max_model_len,
        "tokens": tokens.ids,
        "token_strs": tokens.pieces if options.return_token_strs else None,
    }
    return await json_reply(lambda: body, 2 * len(tokens.ids))


def _parse_body(service: Service, fields: Fields) -> tuple[str, Fields, TokenizeOptions]:
    model = service.take_chat_model(fields, EmbedRequest, ClassifyRequest)
    options = take_options(fields, TokenizeOptions)
    if "messages" in fields and options.add_special_tokens:
        raise field_error("add_special_tokens", "the chat template adds those of a conversation")
    if "messages" not in fields and not isinstance(fields.get("prompt"), str):
        raise field_error("prompt", "give a text, or else messages")
    if issubclass(service.request_type_of(model), ChatRequest):
        adapt_template_options(fields)
        adapt_messages(fields)
    elif "messages" in fields:
        raise field_error("messages", f"{model} has no chat template; give a prompt")
    else:
        fields["input"] = fields.pop("prompt")
    return model, service.with_defaults(model, fields), options
