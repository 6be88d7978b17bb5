"""Streams a reply as server-sent events.

The 200 goes out only once the request has been admitted and has begun, so a refusal keeps its own status. A FastAPI
route that yields its events could not wait like that. A proxy drops a connection that is silent for long, so a stream
with nothing to say sends comments, and one that has waited long for its turn begins anyway.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from enum import Enum, auto
from typing import Any, Final

from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from omni_core import Progress, Result
from omni_server.context import context_of, wait_for
from omni_server.errors import error_body, error_info
from omni_server.monitoring.request_log import record_of_request

Chunk = Mapping[str, object]  # the JSON of one event
Generate = Callable[[Callable[[Progress], None]], Coroutine[Any, Any, list[Result]]]
_TURN_SECONDS = 0.005  # for which a stream with a backlog keeps the event loop
_TICK_SECONDS = 15.0  # a stream is silent for at most twice as long; proxies often allow 60 s


class _Mark(Enum):
    """What a stream's queue holds besides the steps of its work."""

    TICK = auto()
    END = auto()


_TICK: Final = _Mark.TICK  # looking up a member for each token would be slower
_END: Final = _Mark.END


async def stream_reply(
    request: HttpRequest,
    generate: Generate,
    chunks_of_step: Callable[[Progress], Iterable[Chunk]],
    chunks_of_results: Callable[[list[Result]], Iterable[Chunk]],
    chunks_of_error: Callable[[dict[str, Any]], Iterable[Chunk]] = lambda body: [body],
    has_named_events: bool = False,
) -> StreamingResponse:
    """Call `generate` with a callback for its progress, and stream the chunks of each step and then of the results.

    `chunks_of_error` gets the usual body of an error. With `has_named_events`, each event is named after its chunk's
    "type", and no [DONE] follows the last.
    """
    context = context_of(request)
    loop = asyncio.get_running_loop()
    steps: asyncio.Queue[Progress | _Mark] = asyncio.Queue()
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer
        steps.put_nowait(_TICK)
        timer = loop.call_later(_TICK_SECONDS, tick)

    def on_work_done(task: asyncio.Task[list[Result]]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log it as never retrieved, if the client has gone
        timer.cancel()
        steps.put_nowait(_END)

    timer = loop.call_later(_TICK_SECONDS, tick)
    # Once the response has begun, it watches for a disconnect itself.
    work = asyncio.create_task(wait_for(request, generate(steps.put_nowait), watch_client=False))
    work.add_done_callback(on_work_done)
    try:
        first_step = await wait_for(request, steps.get())
    except BaseException:
        work.cancel()
        raise
    if first_step is _END:
        work.result()  # this raises if the request was refused

    async def events() -> AsyncIterator[bytes]:
        step = first_step
        is_silent = True  # since the last tick
        turn_ends = time.monotonic() + _TURN_SECONDS
        try:
            while True:
                if step is _TICK:
                    if is_silent:
                        yield format_sse_event(comment="keep-alive")
                    is_silent = True
                    step = await steps.get()
                    continue
                for chunk in chunks_of_results(work.result()) if step is _END else chunks_of_step(step):
                    is_silent = False
                    yield _as_event(chunk, has_named_events)
                    if time.monotonic() > turn_ends:  # neither a queue with items nor a socket with room ever yields
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN_SECONDS
                if step is _END:
                    break
                must_wait = steps.empty()
                step = await steps.get()
                if must_wait:  # the other tasks have had their turn
                    turn_ends = time.monotonic() + _TURN_SECONDS
        except Exception as error:
            context.late_status = error_info(error).status
            record_of_request().error_code = error_info(error).code
            for chunk in chunks_of_error(error_body(error, context.service.without_paths)):
                yield _as_event(chunk, has_named_events)
        if not has_named_events:
            yield format_sse_event(data_str="[DONE]")

    return CancellingResponse(events(), work, {"Cache-Control": "no-cache"}, EventSourceResponse.media_type)


class CancellingResponse(StreamingResponse):
    """A stream that cancels its work when it ends, however it ends."""

    def __init__(
        self, pieces: AsyncIterator[bytes], work: asyncio.Task[list[Result]], headers: dict[str, str], media_type: str
    ) -> None:
        super().__init__(pieces, headers=headers, media_type=media_type)
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._work.cancel()  # here, as a generator that never started runs no `finally`


def _as_event(chunk: Chunk, is_named: bool) -> bytes:
    return format_sse_event(data_str=json.dumps(chunk), event=str(chunk["type"]) if is_named else None)
