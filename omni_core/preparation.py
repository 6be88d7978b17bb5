"""Turns the inputs of one call into prepared requests: validates each, reserves its memory, and fills in the rest."""

import math
import secrets
import time
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from omni_core.call import Entry, OnError
from omni_core.errors import InvalidRequestError, OmniError, QueueFullError, describe
from omni_core.queue_memory import QueueMemory, Reservation, memory_of
from omni_core.request import Request, SeededRequest
from omni_core.runner import Prepared, Preparer


class Preparation:
    """One call. It is prepared in slices, so that the calls of an event loop can take turns.

    It holds its share of the queue's memory until `close`.
    """

    def __init__(
        self,
        items: list[Any],
        shared_fields: Mapping[str, Any],
        on_error: OnError,
        preparer: Preparer,
        preparer_lock: AbstractContextManager[Any],
        memory: QueueMemory,
    ) -> None:
        if on_error not in ("raise", "return"):
            raise InvalidRequestError(f"on_error is 'raise' or 'return', not {on_error!r}")
        self.on_error = on_error
        self.entries: list[Entry] = []
        self.reservation = Reservation(memory)
        self._preparer = preparer
        self._preparer_lock = preparer_lock
        self._builder = _RequestBuilder(preparer, shared_fields)
        self._counted: dict[int, Any] = {}  # the values that the reservation counts, by id
        self._items = items
        self._request: Request | None = None  # the last entry's, between its two steps

    @property
    def is_done(self) -> bool:
        return len(self.entries) == len(self._items) and self._request is None

    def advance(self, seconds: float = math.inf) -> None:
        """Prepare inputs until all are done or the time is up. With a time, also stop when the call turns out large."""
        deadline = time.monotonic() + seconds
        may_grow = seconds == math.inf or self.reservation.is_large
        try:
            while not self.is_done:
                self._step()
                if time.monotonic() > deadline or (self.reservation.is_large and not may_grow):
                    return
        finally:
            self._preparer.platform.park_thread()

    def close(self) -> None:
        self.reservation.close()

    def _step(self) -> None:
        """Each input takes two steps: a cheap one validates it and reserves its memory, and then comes the preparer."""
        try:
            with self._preparer_lock:
                if self._request is None:
                    self._request = self._validate_next()
                else:
                    request = self._request
                    self._request = None
                    self.entries[-1].prepared = self._prepare(request, self.entries[-1].request_id)
        except QueueFullError as error:
            self._refuse_all(error)
        except OmniError as error:
            self.entries[-1].refuse(error, self.on_error)
        except Exception as error:
            self.entries[-1].refuse(InvalidRequestError(describe(error)), self.on_error)

    def _add_entry(self) -> Any:
        """Make the entry for the next input, and return that input."""
        item = self._items[len(self.entries)]
        self.entries.append(Entry(len(self.entries), _request_id(item)))
        return item

    def _validate_next(self) -> Request:
        request = self._builder.build(self._add_entry())
        self.reservation.grow(self._memory_of(request))
        return request

    def _memory_of(self, request: Request) -> int:
        """What the request adds to the call. A value that several requests share counts once."""
        size = self._preparer.memory_needed(request)
        for name in request.model_fields_set:
            value = getattr(request, name)
            if id(value) not in self._counted:
                self._counted[id(value)] = value
                size += memory_of(value)
        return size

    def _prepare(self, request: Request, request_id: str) -> Prepared:
        filled: dict[str, Any] = {"request_id": request_id}
        if isinstance(request, SeededRequest):
            if request.seed is None:
                filled["seed"] = secrets.randbelow(2**32)
            else:
                filled["seed"] = request.seed
            platform = self._preparer.platform
            if request.generator_device not in ("device", platform.name):  # those need the worker's device
                platform.noise(0, request.generator_device)
        prepared = self._preparer.prepare(request.model_copy(update=filled))
        self._preparer.check_limits(prepared.request)
        return prepared

    def _refuse_all(self, error: QueueFullError) -> None:
        """A call is admitted whole or not at all."""
        while not self.is_done:
            self._add_entry()
        for entry in self.entries:
            entry.prepared = None
            if entry.result is None:
                entry.refuse(error, self.on_error)


def _request_id(item: Any) -> str:
    """The caller's own, or a random one."""
    given = item.get("request_id") if isinstance(item, Mapping) else getattr(item, "request_id", None)
    if given and isinstance(given, str):
        return given
    return uuid.uuid4().hex


class _RequestBuilder:
    """Makes requests from a call's inputs, each of which is a request, a dict of its fields, or a text.

    Validation copies lists and dicts. One that the inputs share is validated once, and the requests share the copy.
    """

    def __init__(self, preparer: Preparer, shared_fields: Mapping[str, Any]) -> None:
        self._preparer = preparer
        self._shared_fields = shared_fields
        self._last_given: dict[str, Any] = {}  # the last fields that were valid
        self._last_request: Request | None = None  # what was made of them
        # A kind of request that checks one field against another must see them all.
        checks = preparer.request_type.__pydantic_decorators__
        self._checks_across_fields = bool(checks.model_validators or checks.field_validators)

    def build(self, item: Any) -> Request:
        kind = self._preparer.request_type
        if isinstance(item, str):
            item = self._preparer.from_text(item)
        if isinstance(item, kind):
            if not self._shared_fields:
                return item
            item = {name: getattr(item, name) for name in item.model_fields_set}
        if not isinstance(item, Mapping):
            raise InvalidRequestError(f"this model takes {kind.__name__}, not {type(item).__name__}")

        given = {**self._shared_fields, **item}
        reused = self._validated_before(given)
        if self._checks_across_fields:
            request = kind(**given)
        else:
            needed = [name for name in given if name not in reused or kind.model_fields[name].is_required()]
            request = kind(**{name: given[name] for name in needed})
        if reused:
            request = request.model_copy(update=reused)
        self._last_given = given
        self._last_request = request
        return request

    def _validated_before(self, given: dict[str, Any]) -> dict[str, Any]:
        """The validated values of the lists and dicts that the last input had too."""
        fields = self._preparer.request_type.model_fields
        reused = {}
        for name, value in given.items():
            if isinstance(value, list | tuple | dict) and value is self._last_given.get(name) and name in fields:
                reused[name] = getattr(self._last_request, name)
        return reused
