"""Server-sent events. The 200 goes out only once the request has been admitted and has begun."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from omni_core import Progress, Result
from omni_server.errors import answer_to, envelope
from omni_server.service import service_of

Chunks = Iterable[dict[str, Any]]
_TURN_SECONDS = 0.005  # for which a stream with a backlog keeps the event loop


class _Events(StreamingResponse):
    def __init__(self, chunks: AsyncIterator[str], work: asyncio.Task[Any]) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._work.cancel()  # here, as a generator that never started runs no `finally`


async def stream(
    request: Request,
    generate: Callable[[Callable[[Progress], None]], Coroutine[Any, Any, list[Result]]],
    on_step: Callable[[Progress], Chunks],
    on_end: Callable[[list[Result]], Chunks],
) -> StreamingResponse:
    """Call `generate`, and send the chunks that `on_step` and `on_end` make of its progress and its results."""
    service = service_of(request)
    steps = asyncio.Queue[Progress | None]()
    generating = generate(steps.put_nowait)
    work = asyncio.ensure_future(service.wait_for(request, generating, watch_client=False))
    work.add_done_callback(lambda done: done.cancelled() or done.exception())  # seen, even if the client is gone
    work.add_done_callback(lambda _: steps.put_nowait(None))
    try:
        first = await service.wait_for(request, steps.get())
    except BaseException:
        work.cancel()
        raise
    if first is None:
        work.result()

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        step = first
        try:
            while step:
                for chunk in on_step(step):
                    yield chunk
                step = await steps.get()
            for chunk in on_end(work.result()):
                yield chunk
        except Exception as error:
            request.state.late_status = answer_to(error).status
            yield envelope(error)

    return _Events(_framed(chunks()), work)


async def _framed(chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
    turn_ends = time.monotonic() + _TURN_SECONDS
    async for chunk in chunks:
        if time.monotonic() > turn_ends:  # neither a queue with items nor a socket with room ever yields
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"
