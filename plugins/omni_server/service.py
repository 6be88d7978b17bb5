"""The served models, their limits, and the way in which a route waits for its work."""

import asyncio
import gc
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from fastapi import Request

from omni_core import AsyncOmni, InvalidRequestError, OmniError, Progress, Result
from omni_server.errors import DisconnectedError, NotFoundError, ShuttingDownError, TimeLimitError
from omni_server.metrics import Metrics
from omni_server.settings import ServerSettings

T = TypeVar("T")
_LONGEST_SIDE = 16384
_LONGEST_SEQUENCE = 4096
_TINY_BODY = 16 * 2**10  # bytes; parsing it takes less than handing it to a thread
_LARGE_BODY = 2**20
_RARE_FULL_COLLECTIONS = 1000  # middle collections for each full one; that is about 7 million new objects


class Service:
    def __init__(self, models: Mapping[str, AsyncOmni], settings: ServerSettings) -> None:
        self.models = models
        self.settings = settings
        self.started = int(time.time())
        self.metrics = Metrics(models)
        self.body_bytes = 0  # of the large requests that have no answer yet
        self.upload_turn = asyncio.Lock()
        self.is_stopping = False
        self.out_of_time = asyncio.Event()  # the server is stopping, and has waited long enough
        self._gc_thresholds = gc.get_threshold()
        self._gc_deferrals = 0
        # Large bodies take turns on a thread of their own. That bounds their memory, and smaller ones pass them.
        self._parser = ThreadPoolExecutor(2, "omni-parse")
        self._large_parser = ThreadPoolExecutor(1, "omni-parse-large")
        for omni in models.values():
            omni.engine.policy = self.check_limits

    def serving(self, *kinds: type) -> list[str]:
        return [name for name, omni in self.models.items() if issubclass(omni.engine.request_type, kinds)]

    def choose(self, name: Any, *kinds: type) -> str:
        """The model that a request names, or the only one that could serve it. A full queue is refused here already."""
        fitting = self.serving(*kinds[:1]) or self.serving(*kinds)
        if name is None or name == "":
            if len(fitting) != 1:
                raise InvalidRequestError(
                    f"model: name one of those that serve this route: {', '.join(fitting) or 'none'}"
                )
            [name] = fitting
        if not isinstance(name, str) or name not in self.models:
            raise NotFoundError(f"no model named {name!r:.100}; this server has: {', '.join(self.models)}")
        if name not in self.serving(*kinds):
            raise InvalidRequestError(
                f"model: {name} does not serve this route; these do: {', '.join(fitting) or 'none'}"
            )
        self.models[name].engine.check_room()
        return name

    def check_any_room(self, *kinds: type) -> None:
        """Raise if no model of these kinds has room."""
        names = self.serving(*kinds)
        for name in names[:-1]:
            with suppress(OmniError):
                return self.models[name].engine.check_room()
        if names:
            self.models[names[-1]].engine.check_room()

    def check_limits(self, request: Any) -> None:
        """Refuse a request that asks for too much. It is called before and after the defaults are filled in."""
        width = getattr(request, "width", None) or 1
        height = getattr(request, "height", None) or 1
        size = getattr(request, "size", None)
        if size and size != "auto":
            stated_width, stated_height = map(int, size.split("x"))
            width, height = max(width, stated_width), max(height, stated_height)
        steps = getattr(request, "num_inference_steps", None)
        extra = getattr(request, "extra_params", None) or {}

        limits = self.settings
        _check_limit("n", getattr(request, "n", 1), limits.max_n, "--max-n")
        _check_limit("size", width * height, limits.max_generated_image_size, "--max-generated-image-size, in pixels")
        _check_limit("size", max(width, height), _LONGEST_SIDE, "for one side")
        _check_limit("num_frames", getattr(request, "num_frames", None), limits.max_num_frames, "--max-num-frames")
        _check_limit("num_inference_steps", steps, limits.max_inference_steps, "--max-inference-steps")
        _check_limit("extra_params", extra.get("max_sequence_length"), _LONGEST_SEQUENCE, "for max_sequence_length")

    async def parse(self, request: Request, size: int, work: Callable[[], T]) -> T:
        """Run the work of parsing a body of this size, where it holds up no smaller request."""
        if size <= _TINY_BODY:
            return work()
        threads = self._large_parser if size > _LARGE_BODY else self._parser

        async def on_a_thread() -> T:
            return await asyncio.get_running_loop().run_in_executor(threads, work)

        # A client that leaves is not watched for: its body must stay counted for as long as the thread holds it.
        return await self.wait_for(request, on_a_thread(), watch_client=False)

    @contextmanager
    def deferring_full_collections(self) -> Iterator[None]:
        """For a request that holds very many objects. A full garbage collection stops all threads to visit them."""
        if not self._gc_deferrals:
            self._gc_thresholds = gc.get_threshold()
            gc.set_threshold(*self._gc_thresholds[:2], _RARE_FULL_COLLECTIONS)
        self._gc_deferrals += 1
        try:
            yield
        finally:
            self._gc_deferrals -= 1
            if not self._gc_deferrals:
                gc.set_threshold(*self._gc_thresholds)

    async def generate_text(
        self, model: str, items: list[dict[str, Any]], on_progress: Callable[[Progress], None] | None = None
    ) -> list[Result]:
        """Run a text model's requests, and count their tokens whether they finish, fail or are cancelled."""
        try:
            results = await self.models[model].generate(items, on_progress=on_progress)
        except BaseException as error:
            self.metrics.count_tokens(model, getattr(error, "results", None) or [])
            raise
        self.metrics.count_tokens(model, results)
        return results

    async def wait_for(self, request: Request, work: Coroutine[Any, Any, T], watch_client: bool = True) -> T:
        """The work's result. If the client leaves, or time runs out, the work is cancelled."""
        task = asyncio.ensure_future(work)
        late = asyncio.ensure_future(self.out_of_time.wait())
        watchers: list[asyncio.Future[Any]] = [late]
        if watch_client:
            watchers.append(asyncio.ensure_future(_until_gone(request)))
        limit = self.settings.request_time_limit
        try:
            left = request.state.started + limit - time.monotonic()
            done, _ = await asyncio.wait([task, *watchers], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pending in (task, *watchers):
                pending.cancel()
        if task in done:
            return task.result()
        if late in done:
            raise ShuttingDownError("the server is shutting down")
        if done:
            raise DisconnectedError("the client left")
        raise TimeLimitError(f"the request took over {limit:g} s")


def _check_limit(name: str, value: Any, limit: int, flag: str) -> None:
    if isinstance(value, str | bytes):  # it would be converted later, and must not slip past as a text
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, int | float) and value > limit:
        raise InvalidRequestError(f"{name}: {value} is over this server's limit of {limit} ({flag})")


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def service_of(request: Request) -> Service:
    return request.app.state.service
