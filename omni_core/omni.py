"""The front doors. Both may be called from many threads or tasks at once; their requests share batches."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from os import PathLike
from queue import SimpleQueue
from typing import Any, Self

from omni_core.call import Entry, OnError, as_conversations, as_list, as_texts, collect
from omni_core.engine import Engine
from omni_core.preparation import Preparation
from omni_core.request import ChatRequest, EmbedRequest
from omni_core.result import Progress, Result

OnProgress = Callable[[Progress], object] | None
_SLICE_SECONDS = 0.02  # for which a call is prepared before the next one has its turn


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


class Omni(_Door):
    """Each call gives one result per input, in order. Its other keywords are fields that the inputs share."""

    def generate(self, requests: Any, **keywords: Any) -> list[Result]:
        """An input is a request, a dict of its fields, or a prompt."""
        return self._run(as_list(requests), **keywords)

    def chat(self, conversations: Any, **keywords: Any) -> list[Result]:
        """An input is a list of messages, a `ChatRequest`, a dict of its fields, or a text."""
        self.engine.expect(ChatRequest)
        return self._run(as_conversations(conversations), **keywords)

    def embed(self, texts: Any, **keywords: Any) -> list[Result]:
        """An input is a text, a list of token ids, an `EmbedRequest`, or a dict of its fields."""
        self.engine.expect(EmbedRequest)
        return self._run(as_texts(texts), **keywords)

    def _run(
        self, requests: list[Any], /, on_error: OnError = "raise", on_progress: OnProgress = None, **fields: Any
    ) -> list[Result]:
        events: SimpleQueue[Progress | Result] = SimpleQueue()
        call = self.engine._new_call(requests, on_error, fields)
        entries = call.entries
        # Ctrl-C reaches this thread only, so the shield leaves no table half changed.
        with closing(call), ThreadPoolExecutor(1) as shield:
            call.advance()
            try:
                shield.submit(self.engine._admit, call, events.put, bool(on_progress)).result()
                remaining = sum(entry.listener is not None for entry in entries)
                while remaining:
                    if isinstance(event := events.get(), Result):
                        remaining -= 1
                    elif on_progress:
                        on_progress(event)
            except BaseException as error:
                shield.submit(self.engine._abort, entries).result()
                _keep_results(error, entries)
                raise
        return collect(entries, on_error)


def _keep_results(error: BaseException, entries: list[Entry]) -> None:
    if all(entry.result for entry in entries):  # else the call was never admitted
        vars(error)["results"] = collect(entries, "return")


class AsyncOmni(_Door):
    """The calls of `Omni`, to await. Cancelling a call, or leaving a stream, aborts its requests."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        # Its own, so that slow requests for one model do not hold up those for another.
        self._preparing = ThreadPoolExecutor(2, "omni-prepare")
        self._preparing_large = ThreadPoolExecutor(1, "omni-prepare-large")  # where they delay no small call
        self._being_prepared: set[object] = set()

    async def generate(self, requests: Any, **keywords: Any) -> list[Result]:
        return await self._run(as_list(requests), **keywords)

    async def chat(self, conversations: Any, **keywords: Any) -> list[Result]:
        self.engine.expect(ChatRequest)
        return await self._run(as_conversations(conversations), **keywords)

    async def embed(self, texts: Any, **keywords: Any) -> list[Result]:
        self.engine.expect(EmbedRequest)
        return await self._run(as_texts(texts), **keywords)

    async def stream(self, request: Any, **fields: Any) -> AsyncGenerator[Progress | Result]:
        """The progress of one request, with the pieces of a reply, then its result. A failure raises."""
        item = {"messages": request} if isinstance(request, list) else request
        with closing(self.engine._new_call([item], "raise", fields)) as call:
            await self._prepare(call)
            async with aclosing(self._events(call, progress=True)) as events:
                async for event in events:
                    yield collect(call.entries, "raise")[0] if isinstance(event, Result) else event

    async def _run(
        self, requests: list[Any], /, on_error: OnError = "raise", on_progress: OnProgress = None, **fields: Any
    ) -> list[Result]:
        with closing(self.engine._new_call(requests, on_error, fields)) as call:
            await self._prepare(call)
            try:
                async with aclosing(self._events(call, bool(on_progress))) as events:
                    async for event in events:
                        if on_progress and isinstance(event, Progress):
                            on_progress(event)
            except BaseException as error:
                _keep_results(error, call.entries)
                raise
        return collect(call.entries, on_error)

    async def _prepare(self, call: Preparation) -> None:
        """Prepare a call off the event loop, in slices, so that a long list takes turns with the other calls."""
        if call.on_error == "raise":  # else a burst would be prepared whole, only to be refused
            self.engine.scheduler.check_room(len(self._being_prepared))
        self._being_prepared.add(call)
        try:
            while not call.is_done:
                threads = self._preparing_large if call.reservation.is_large else self._preparing
                await asyncio.wrap_future(threads.submit(call.advance, _SLICE_SECONDS))
        finally:
            self._being_prepared.discard(call)

    async def _events(self, call: Preparation, progress: bool) -> AsyncGenerator[Progress | Result]:
        entries = call.entries
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Progress | Result]()

        def listener(event: Progress | Result) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            self.engine._admit(call, listener, progress)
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
