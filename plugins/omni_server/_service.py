"""The served models, their limits, and the way in which a route waits for its work."""

import asyncio
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request

from omni_core import AsyncOmni, InvalidRequestError, OmniError
from omni_server._errors import DisconnectedError, NotFoundError, ShuttingDownError, TimeLimitError
from omni_server._metrics import Metrics
from omni_server._settings import ServerSettings

T = TypeVar("T")
_LONGEST_SIDE = 16384


class Service:
    def __init__(self, models: Mapping[str, AsyncOmni], settings: ServerSettings) -> None:
        self.models, self.settings, self.started = models, settings, int(time.time())
        self.metrics = Metrics(models)
        self.out_of_time = asyncio.Event()  # the server is shutting down, and has waited long enough
        for omni in models.values():
            omni.engine.policy = self.check_limits

    def serving(self, *kinds: type) -> list[str]:
        return [name for name, omni in self.models.items() if issubclass(omni.engine.request_type, kinds)]

    def choose(self, name: Any, *kinds: type) -> tuple[str, AsyncOmni]:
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
        return name, self.models[name]

    def check_any_room(self, *kinds: type) -> None:
        """Raise if no model of these kinds has room."""
        names = self.serving(*kinds)
        for name in names[:-1]:
            with suppress(OmniError):
                return self.models[name].engine.check_room()
        if names:
            self.models[names[-1]].engine.check_room()

    def check_limits(self, request: Any) -> None:
        """Before a request is prepared, for what it says, and afterwards, for what its defaults add."""
        width, height = (getattr(request, name, None) or 1 for name in ("width", "height"))
        if (size := getattr(request, "size", None)) and size != "auto":
            width, height = map(max, (width, height), map(int, size.split("x")))
        extra = getattr(request, "extra_params", None) or {}
        limits = self.settings
        for name, value, flag, limit in (
            ("n", getattr(request, "n", 1), "--max-n", limits.max_n),
            ("size", width * height, "--max-generated-image-size, in pixels", limits.max_generated_image_size),
            ("size", max(width, height), "for one side", _LONGEST_SIDE),
            ("num_frames", getattr(request, "num_frames", None), "--max-num-frames", limits.max_num_frames),
            (
                "num_inference_steps",
                getattr(request, "num_inference_steps", None),
                "--max-inference-steps",
                limits.max_inference_steps,
            ),
            ("extra_params", extra.get("max_sequence_length"), "for max_sequence_length", 4096),
        ):
            if isinstance(value, int | float) and value > limit:
                raise InvalidRequestError(f"{name}: {value} is over this server's limit of {limit} ({flag})")

    def check_items(self, name: str, items: list[Any]) -> None:
        if not 0 < len(items) <= self.settings.max_items:
            raise InvalidRequestError(
                f"{name}: it has {len(items)} items; give 1 to {self.settings.max_items} (--max-items)"
            )

    async def wait_for(self, request: Request, work: Coroutine[Any, Any, T], watch_client: bool = True) -> T:
        """The work's result. If the client leaves, or time runs out, the work is cancelled."""
        task, late = asyncio.ensure_future(work), asyncio.ensure_future(self.out_of_time.wait())
        watchers = [late, asyncio.ensure_future(_until_gone(request))] if watch_client else [late]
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
        raise DisconnectedError("the client left") if done else TimeLimitError(f"the request took over {limit:g} s")


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def service_of(request: Request) -> Service:
    return request.app.state.service
