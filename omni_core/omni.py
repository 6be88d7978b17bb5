"""The front doors. Both may be called from many threads or tasks at once; their requests share batches."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from os import PathLike
from queue import SimpleQueue
from typing import Any, Self

from omni_core.call import Entry, OnError, as_list, collect
from omni_core.engine import Engine
from omni_core.result import Progress, Result

OnProgress = Callable[[Progress], object] | None


class _Door:
    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        """Load a model, from a hub name or a folder. The keywords are the settings, `plugins` and `probes`."""
        self.engine = Engine(model, **settings)
        loop = threading.Thread(target=self.engine._serve_listeners, name="omni-engine", daemon=True)
        loop.start()
        self._close = weakref.finalize(self, _shut_down, self.engine, loop)

    def abort(self, request_ids: str | Iterable[str]) -> None:
        self.engine.abort(request_ids)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _shut_down(engine: Engine, loop: threading.Thread) -> None:
    engine.close()
    if loop is not threading.current_thread():
        loop.join()


def _prompts(requests: Any) -> list[Any]:
    return [{"prompt": item} if isinstance(item, str) else item for item in as_list(requests)]


class Omni(_Door):
    def generate(self, requests: Any, *, on_error: OnError = "raise", on_progress: OnProgress = None) -> list[Result]:
        """One result per input, in order. An input is a request, a dict of its fields, or a prompt."""
        return self._run(_prompts(requests), on_error, on_progress)

    def _run(self, requests: list[Any], on_error: OnError, on_progress: OnProgress) -> list[Result]:
        events: SimpleQueue[Progress | Result] = SimpleQueue()
        entries = self.engine._prepare(requests, on_error)
        with ThreadPoolExecutor(1) as shield:  # Ctrl-C reaches this thread only, so no table is left half changed
            try:
                shield.submit(self.engine._admit, entries, on_error, events.put).result()
                remaining = sum(entry.listener is not None for entry in entries)
                while remaining:
                    if isinstance(event := events.get(), Result):
                        remaining -= 1
                    elif on_progress:
                        on_progress(event)
            finally:
                shield.submit(self.engine._abort, entries).result()
        return collect(entries, on_error)


class AsyncOmni(_Door):
    """Cancelling a call, or leaving a stream, aborts its requests."""

    async def generate(
        self, requests: Any, *, on_error: OnError = "raise", on_progress: OnProgress = None
    ) -> list[Result]:
        return await self._run(_prompts(requests), on_error, on_progress)

    async def stream(self, request: Any) -> AsyncGenerator[Progress | Result]:
        """The progress of one request, then its result. A failure raises."""
        entries = await asyncio.to_thread(self.engine._prepare, _prompts([request]), "raise")
        async with aclosing(self._events(entries, "raise")) as events:
            async for event in events:
                yield collect(entries, "raise")[0] if isinstance(event, Result) else event

    async def _run(self, requests: list[Any], on_error: OnError, on_progress: OnProgress) -> list[Result]:
        entries = await asyncio.to_thread(self.engine._prepare, requests, on_error)
        async with aclosing(self._events(entries, on_error)) as events:
            async for event in events:
                if on_progress and isinstance(event, Progress):
                    on_progress(event)
        return collect(entries, on_error)

    async def _events(self, entries: list[Entry], on_error: OnError) -> AsyncGenerator[Progress | Result]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Progress | Result]()

        def listener(event: Progress | Result) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            self.engine._admit(entries, on_error, listener)
            remaining = sum(entry.listener is not None for entry in entries)
            while remaining:
                remaining -= isinstance(event := await events.get(), Result)
                yield event
        finally:
            self.engine._abort(entries)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
