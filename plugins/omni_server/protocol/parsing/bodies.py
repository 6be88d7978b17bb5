"""Reads a body, JSON or a form, into a dict of fields.

FastAPI could do that, but it would parse a body of any shape on the event loop, and hold it until the reply.
"""

import asyncio
from collections.abc import Callable, Collection
from contextvars import copy_context
from typing import TypeVar

from fastapi import Request as HttpRequest

from omni_core import InvalidRequestError
from omni_server.api_keys import USER_FIELDS, user_id_in
from omni_server.context import context_of, service_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.parsing.field_limits import check_field, check_names, check_plugin_field
from omni_server.protocol.parsing.forms import MULTIPART, URLENCODED, parse_form
from omni_server.protocol.parsing.json_text import BODY_LIMITS, decode_json, parse_object
from omni_server.protocol.requests.fields import Fields
from omni_server.service import Service

T = TypeVar("T")
JSON = "application/json"
# These fields say who asks, or how the provider should bill it, log it or speed it up. None changes the output.
_WITHOUT_EFFECT = {*USER_FIELDS, "metadata", "client_metadata", "store", "service_tier", "request_id"}
_WITHOUT_EFFECT |= {"prompt_cache_retention", "prompt_cache_options", "prediction"}
_TINY_BODY = 16 * 2**10  # bytes; parsing it takes less than handing it to a thread
_LARGE_BODY = 2**20


async def read_body(
    request: HttpRequest,
    interpret: Callable[[Service, Fields], T],
    *,
    accepts_forms: bool = False,
    inputs_field: str | None = None,
    plugin_fields: Collection[str] = (),
) -> T:
    """Read the body, check the size of each field, and return what `interpret` makes of the fields.

    Unless the body is tiny, that work is done off the event loop. Only its result outlives this call, so a request that
    waits holds neither its body nor any base64 text.

    `inputs_field` is left for `interpret` to check, with `split_inputs`. `plugin_fields` are those that a plugin
    declares. They have roomier limits, and their names mean nothing to the server.
    """
    context = context_of(request)
    content_type = request.headers.get("content-type", "")
    media_type = _media_type(content_type, accepts_forms)
    body = await context.upload.read(request.receive)

    def parse() -> T:
        fields = _merge_extra_body(_parse_and_clear(body, media_type, content_type))
        context.user_id = user_id_in(fields)
        for name, value in list(fields.items()):
            if value is None or (name in _WITHOUT_EFFECT and name not in plugin_fields):
                del fields[name]
            elif name == inputs_field:
                continue
            elif name in plugin_fields:
                check_plugin_field(name, value)
            else:
                check_field(name, value)
        return interpret(context.service, fields)

    return await _run_parser(request, len(body), parse)


def _media_type(content_type: str, accepts_forms: bool) -> str:
    """Return a Content-Type without its parameters, or raise if the route does not take that type."""
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == JSON or (accepts_forms and media_type in (MULTIPART, URLENCODED)):
        return media_type
    allowed = f"{JSON} or a form" if accepts_forms else JSON
    raise InvalidRequestError(f"the content type must be {allowed}, not {media_type!r:.60}")


async def _run_parser(request: HttpRequest, size: int, parse: Callable[[], T]) -> T:
    """Call `parse` on the event loop or on a thread, by the body's size, so that it holds up no smaller request."""
    if size <= _TINY_BODY:
        return parse()
    service = service_of(request)
    threads = service.large_body_thread if size > _LARGE_BODY else service.small_body_threads
    parsing = asyncio.get_running_loop().run_in_executor(threads, copy_context().run, parse)
    # A client that leaves is not watched for: its body must stay counted for as long as the thread holds it.
    return await wait_for(request, parsing, watch_client=False)


def _parse_and_clear(body: bytearray, media_type: str, content_type: str) -> Fields:
    """Parse a body, and free its bytes as early as possible."""
    if media_type == JSON:
        text = decode_json("the body", body)
        body.clear()
        return parse_object("the body", text, BODY_LIMITS)
    fields = parse_form(media_type, content_type, body)
    body.clear()
    return fields


def _merge_extra_body(fields: Fields) -> Fields:
    """Move the fields of `extra_body`, where some clients put those that OpenAI lacks, in among the others."""
    check_names(fields)
    extra_body = parse_object("extra_body", fields.pop("extra_body", None) or {}, BODY_LIMITS)
    check_names(extra_body)
    for name, value in extra_body.items():
        if fields.get(name) is None:
            fields[name] = value
        elif fields[name] != value:
            raise field_error(name, "it is given twice, once inside extra_body")
    return fields
