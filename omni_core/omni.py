"""`Omni` and `AsyncOmni`, which take a list of inputs and return a result for each.

Both may be called from many threads or tasks at once. The requests of all callers share batches.
"""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from functools import partial
from os import PathLike
from queue import SimpleQueue
from typing import Any, Self

from omni_core.admission.call import Call
from omni_core.admission.input_forms import (
    Inputs,
    as_conversations,
    as_recordings,
    as_task_inputs,
    as_texts,
    with_parameters,
)
from omni_core.admission.mailbox import Mailbox
from omni_core.admission.request_state import OnError
from omni_core.engine import Engine
from omni_core.kinds.chat import ChatRequest
from omni_core.kinds.embedding import EmbedRequest
from omni_core.kinds.scoring import ClassifyRequest, RerankRequest
from omni_core.kinds.speaking import SpeakRequest
from omni_core.kinds.tasks import RunRequest
from omni_core.kinds.transcription import TranscribeRequest
from omni_core.result import Progress, Result

OnProgress = Callable[[Progress], object] | None
_SLICE_SECONDS = 0.02  # how long one call is prepared before the next has its turn


class _OmniBase:
    """Owns an engine, and the thread that runs it."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        """Load a model from a hub name or a folder. The keywords are those of `Engine`."""
        self.engine = Engine(model, **settings)
        thread = threading.Thread(target=self.engine.run, name="omni-engine", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self.engine, thread)

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """End requests now. Their results have the finish reason "abort"."""
        self.engine.abort(request_ids)

    def close(self) -> None:
        """Abort the unfinished requests, and stop the workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _shut_down(engine: Engine, thread: threading.Thread) -> None:
    engine.close()
    if thread is not threading.current_thread():
        thread.join()


class Omni(_OmniBase):
    """A loaded model. Each call blocks until it has one result for each input, in the order of the inputs.

    A call takes `on_error` ("raise" or "return") and `on_progress` (a function). Its other keywords are request
    fields that all its inputs share.
    """

    def generate(self, requests: Inputs, **keywords: Any) -> list[Result]:
        """Run any kind of model. An input is a request, a dict of its fields, or a prompt."""
        return self._run(requests, **keywords)

    def chat(self, conversations: Inputs, **keywords: Any) -> list[Result]:
        """Run a language model. An input is a list of messages, a `ChatRequest`, a dict of its fields, or a text."""
        self.engine.expect(ChatRequest)
        return self._run(as_conversations(conversations), **keywords)

    def embed(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run an embedding model. An input is a text, a list of token ids, an `EmbedRequest`, or a dict of fields."""
        self.engine.expect(EmbedRequest)
        return self._run(as_texts(texts), **keywords)

    def rerank(self, query: str, documents: Inputs, **keywords: Any) -> list[Result]:
        """Run a cross-encoder. Each document's result has its relevance to the query as `score`."""
        self.engine.expect(RerankRequest)
        return self._run(documents, query=query, **keywords)

    def classify(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run a classifier. Each result's `data` has the likeliest "label", its "score", and all the "probs"."""
        self.engine.expect(ClassifyRequest)
        return self._run(texts, **keywords)

    def transcribe(self, audio: object, **keywords: Any) -> list[Result]:
        """Run a speech model. An input is a path, a file's bytes, an array of samples, or a request."""
        self.engine.expect(TranscribeRequest)
        return self._run(as_recordings(audio), **keywords)

    def speak(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run a model of speech or music. Each result has `audio`, with a row for each channel, and `sample_rate`."""
        self.engine.expect(SpeakRequest)
        return self._run(texts, **keywords)

    def run(self, inputs: object, **keywords: Any) -> list[Result]:
        """Run a task of transformers' pipelines. Each result's `data["output"]` is what the pipeline returns.

        An input is a text, a picture, an array of samples, a file's bytes or a `Path`. The task's parameters, such as
        `top_k`, may be given as keywords.
        """
        self.engine.expect(RunRequest)
        return self._run(as_task_inputs(inputs), **with_parameters(keywords))

    def _run(
        self, requests: Inputs, /, on_error: OnError = "raise", on_progress: OnProgress = None, **fields: object
    ) -> list[Result]:
        events: SimpleQueue[Progress | Result] = SimpleQueue()
        call = self.engine.new_call(requests, fields, on_error)
        # Ctrl-C interrupts only the main thread. Changing the engine from another leaves no table half changed.
        with closing(call), ThreadPoolExecutor(1) as other_thread:
            call.prepare()
            try:
                num_unfinished = other_thread.submit(self.engine.admit, call, events.put, bool(on_progress)).result()
                while num_unfinished:
                    event = events.get()
                    if isinstance(event, Result):
                        num_unfinished -= 1
                    elif on_progress:
                        on_progress(event)
            except BaseException as error:
                other_thread.submit(self.engine.cancel, call).result()
                call.attach_results(error)
                raise
        return call.results()


class AsyncOmni(_OmniBase):
    """The calls of `Omni`, as coroutines. Cancelling a call, or leaving a stream, aborts its requests."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        # Each model has its own threads, and large calls have one apart, so that neither holds up the others.
        self._small_call_threads = ThreadPoolExecutor(2, "omni-prepare")
        self._large_call_thread = ThreadPoolExecutor(1, "omni-prepare-large")
        self._being_prepared: set[Call] = set()
        self._mailbox: Mailbox | None = None  # of the loop that made the last call

    async def generate(self, requests: Inputs, **keywords: Any) -> list[Result]:
        """Run any kind of model, as `Omni.generate` does."""
        return await self._run(requests, **keywords)

    async def chat(self, conversations: Inputs, **keywords: Any) -> list[Result]:
        """Run a language model, as `Omni.chat` does."""
        self.engine.expect(ChatRequest)
        return await self._run(as_conversations(conversations), **keywords)

    async def embed(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run an embedding model, as `Omni.embed` does."""
        self.engine.expect(EmbedRequest)
        return await self._run(as_texts(texts), **keywords)

    async def rerank(self, query: str, documents: Inputs, **keywords: Any) -> list[Result]:
        """Run a cross-encoder, as `Omni.rerank` does."""
        self.engine.expect(RerankRequest)
        return await self._run(documents, query=query, **keywords)

    async def classify(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run a classifier, as `Omni.classify` does."""
        self.engine.expect(ClassifyRequest)
        return await self._run(texts, **keywords)

    async def transcribe(self, audio: object, **keywords: Any) -> list[Result]:
        """Run a speech model, as `Omni.transcribe` does."""
        self.engine.expect(TranscribeRequest)
        return await self._run(as_recordings(audio), **keywords)

    async def speak(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Run a model of speech or music, as `Omni.speak` does."""
        self.engine.expect(SpeakRequest)
        return await self._run(texts, **keywords)

    async def run(self, inputs: object, **keywords: Any) -> list[Result]:
        """Run a task of transformers' pipelines, as `Omni.run` does."""
        self.engine.expect(RunRequest)
        return await self._run(as_task_inputs(inputs), **with_parameters(keywords))

    async def stream(self, request: object, **fields: object) -> AsyncGenerator[Progress | Result]:
        """Yield the progress of one request, with the pieces of a reply, and then its result. A failure raises."""
        if isinstance(request, list):
            request = {"messages": request}
        with closing(self.engine.new_call([request], fields)) as call:
            await self._prepare(call)
            async with aclosing(self._events(call, progress=True)) as events:
                async for event in events:
                    if isinstance(event, Result):
                        [event] = call.results()
                    yield event

    async def _run(
        self, requests: Inputs, /, on_error: OnError = "raise", on_progress: OnProgress = None, **fields: object
    ) -> list[Result]:
        with closing(self.engine.new_call(requests, fields, on_error)) as call:
            await self._prepare(call)
            try:
                async with aclosing(self._events(call, bool(on_progress))) as events:
                    async for event in events:
                        if on_progress and isinstance(event, Progress):
                            on_progress(event)
            except BaseException as error:
                call.attach_results(error)
                raise
        return call.results()

    async def _prepare(self, call: Call) -> None:
        """Prepare a call off the event loop, in slices, so that a long list takes turns with the other calls."""
        if call.on_error == "raise":  # without this, a burst would be prepared whole, only to be refused
            self.engine.check_room(on_their_way=len(self._being_prepared))
        self._being_prepared.add(call)
        try:
            while not call.is_prepared:
                threads = self._large_call_thread if call.is_large else self._small_call_threads
                await asyncio.wrap_future(threads.submit(call.prepare, _SLICE_SECONDS))
        finally:
            self._being_prepared.discard(call)

    async def _events(self, call: Call, progress: bool) -> AsyncGenerator[Progress | Result]:
        """Admit a call, and yield its events until all its requests have ended. Leaving early cancels it."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Progress | Result] = asyncio.Queue()
        mailbox = self._mailbox
        if mailbox is None or mailbox.loop is not loop:
            mailbox = self._mailbox = Mailbox(loop)
        listener = partial(mailbox.post, events.put_nowait)
        try:
            num_unfinished = self.engine.admit(call, listener, progress)
            while num_unfinished:
                event = await events.get()
                if isinstance(event, Result):
                    num_unfinished -= 1
                yield event
        finally:
            self.engine.cancel(call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
