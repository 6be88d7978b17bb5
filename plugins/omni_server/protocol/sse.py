"""Streams a reply as server-sent events.

The 200 goes out only once the request has been admitted and has begun, so a refusal keeps its own status. A FastAPI
route that yields its events could not wait like that.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from typing import Any

from fastapi import Request as HttpRequest
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from omni_core import Progress, Result
from omni_server.context import context_of, wait_for
from omni_server.errors import answer_to, error_body
from omni_server.request_log import record_of_request

Chunk = Mapping[str, object]  # the JSON of one event
Generate = Callable[[Callable[[Progress], None]], Coroutine[Any, Any, list[Result]]]
_TURN_SECONDS = 0.005  # for which a stream with a backlog keeps the event loop


async def stream_reply(
    request: HttpRequest,
    generate: Generate,
    chunks_of_step: Callable[[Progress], Iterable[Chunk]],
    chunks_of_results: Callable[[list[Result]], Iterable[Chunk]],
    chunk_of_error: Callable[[Exception], Chunk] = error_body,
    has_named_events: bool = False,
) -> EventSourceResponse:
    """Call `generate` with a callback for its progress, and stream the chunks of each step and then of the results.

    With `has_named_events`, each event is named after its chunk's "type", and no [DONE] follows the last.
    """
    steps: asyncio.Queue[Progress | None] = asyncio.Queue()  # None follows the last step

    def on_work_done(task: asyncio.Task[list[Result]]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log it as never retrieved, if the client has gone
        steps.put_nowait(None)

    # Once the response has begun, it watches for a disconnect itself.
    work = asyncio.create_task(wait_for(request, generate(steps.put_nowait), watch_client=False))
    work.add_done_callback(on_work_done)
    try:
        first_step = await wait_for(request, steps.get())
    except BaseException:
        work.cancel()
        raise
    if first_step is None:
        work.result()  # this raises if the request was refused

    async def events() -> AsyncIterator[bytes]:
        step = first_step
        turn_ends = time.monotonic() + _TURN_SECONDS
        try:
            while True:
                for chunk in chunks_of_results(work.result()) if step is None else chunks_of_step(step):
                    yield _as_event(chunk, has_named_events)
                    if time.monotonic() > turn_ends:  # neither a queue with items nor a socket with room ever yields
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN_SECONDS
                if step is None:
                    break
                must_wait = steps.empty()
                step = await steps.get()
                if must_wait:  # the other tasks have had their turn
                    turn_ends = time.monotonic() + _TURN_SECONDS
        except Exception as error:
            context_of(request).late_status = answer_to(error).status
            record_of_request().error_code = answer_to(error).code
            yield _as_event(chunk_of_error(error), has_named_events)
        if not has_named_events:
            yield format_sse_event(data_str="[DONE]")

    return _CancellingResponse(events(), work)


class _CancellingResponse(EventSourceResponse):
    """A stream of events that cancels its work when it ends, however it ends."""

    def __init__(self, events: AsyncIterator[bytes], work: asyncio.Task[list[Result]]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._work.cancel()  # here, as a generator that never started runs no `finally`


def _as_event(chunk: Chunk, is_named: bool) -> bytes:
    return format_sse_event(data_str=json.dumps(chunk), event=str(chunk["type"]) if is_named else None)
