"""The routes `/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from pydantic import Field, StrictInt

from omni_core import ChatRequest, ClassifyRequest, EmbedRequest, RouteOptions
from omni_server.context import service_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.openapi import Body
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.parsing.field_limits import check_text_input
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


class DetokenizeOptions(RouteOptions):
    tokens: list[StrictInt] = Field(fail_fast=True, description="Token ids.")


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


@router.model_route("/detokenize", Body([DetokenizeOptions]))
async def detokenize(request: HttpRequest) -> Response:
    """Gives the text that a language model's tokens spell, with any special tokens."""
    service = service_of(request)
    model, ids = await read_body(request, _parse_tokens, inputs_field="tokens")
    work = partial(service.models[model].engine.detokenize, ids)
    text = await wait_for(request, asyncio.get_running_loop().run_in_executor(service.tokenizing_thread, work))
    return await json_reply(lambda: {"prompt": text}, len(ids))


@router.get("/tokenizer_info")
async def tokenizer_info(request: HttpRequest, model: str | None = None) -> Response:
    """Gives a language model's special tokens and its chat template."""
    service = service_of(request)
    return JSONResponse(service.models[service.take_chat_model({"model": model})].engine.describe_tokenizer())


def _parse_tokens(service: Service, fields: Fields) -> tuple[str, list[int]]:
    is_adapter = isinstance(fields.get("model"), str) and fields["model"] in service.adapters
    model = service.take_chat_model(fields)
    check_text_input("tokens", fields.get("tokens"))
    options = take_options(fields, DetokenizeOptions)
    for name in sorted(fields.keys() - ({"lora"} if is_adapter else set())):
        raise field_error(name, "this route takes only model and tokens")
    return model, options.tokens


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
