"""Server-sent events. The 200 goes out only once the request has been admitted and has begun."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from omni_core import AsyncOmni, Progress, Result
from omni_server._errors import envelope
from omni_server._service import service_of

Chunks = Iterable[dict[str, Any]]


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
    omni: AsyncOmni,
    items: list[Any],
    on_step: Callable[[Progress], Chunks],
    on_end: Callable[[list[Result]], Chunks],
) -> StreamingResponse:
    service, steps = service_of(request), asyncio.Queue[Progress | None]()
    generating = omni.generate(items, on_progress=steps.put_nowait)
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

    async def chunks() -> AsyncIterator[str]:
        step = first
        try:
            while step:
                if text := _framed(on_step(step)):
                    yield text
                step = await steps.get()
            yield _framed(on_end(work.result()))
        except Exception as error:
            yield _framed([envelope(error)])
        yield "data: [DONE]\n\n"

    return _Events(chunks(), work)


def _framed(chunks: Chunks) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
