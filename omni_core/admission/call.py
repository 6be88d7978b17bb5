"""Prepares the inputs of a call: validates each, reserves its memory, and fills in its id, seed and defaults."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial

from omni_core.admission.cost_reports import cost_listener
from omni_core.admission.queue_memory import QueueMemory, Reservation, memory_of
from omni_core.admission.request_builder import RequestBuilder
from omni_core.admission.request_state import OnError, RequestState
from omni_core.errors import InvalidRequestError, OmniError, QueueFullError, describe
from omni_core.noise import fresh_seed
from omni_core.platform import Platform
from omni_core.request import Request, SeededRequest
from omni_core.result import Result
from omni_core.runner import Prepared, Preparer, Tokens
from omni_core.settings import Settings

_SLOW_INPUT_SECONDS = 0.1  # of CPU time, after which an input's call counts as large


class _Interrupted(BaseException):
    """Leaves a preparer in the middle of an input. It is no `Exception`, so that nothing takes it for a refusal."""


class Admission:
    """What all the calls of one engine share: its preparer, its policy and the queue's memory."""

    def __init__(
        self, preparer: Preparer, platform: Platform, policy: Callable[[Request], None], settings: Settings
    ) -> None:
        self.preparer = preparer
        self.platform = platform
        self.memory = QueueMemory(settings.max_waiting_queue_bytes)
        self.preparer_lock: AbstractContextManager[object] = threading.Lock()
        if preparer.thread_safe:
            self.preparer_lock = nullcontext()
        self._policy = policy

    def new_call(self, items: list[object], shared_fields: Mapping[str, object], on_error: OnError) -> "Call":
        if on_error not in ("raise", "return"):
            raise InvalidRequestError(f"on_error is 'raise' or 'return', not {on_error!r}")
        return Call(self, items, shared_fields, on_error)

    def prepare(self, request: Request, request_id: str) -> Prepared:
        """Give a request its id and its seed, and have the preparer and the policy accept it."""
        filled: dict[str, object] = {"request_id": request_id}
        if isinstance(request, SeededRequest):
            self._check_generator_device(request.generator_device)
            filled["seed"] = request.seed
            if request.seed is None:
                filled["seed"] = fresh_seed()
                if "generator_device" not in request.model_fields_set:
                    filled["generator_device"] = request.unseeded_noise
        prepared = self.preparer.prepare(request.model_copy(update=filled))
        self._policy(prepared.request)
        return prepared

    def detokenize(self, ids: list[int]) -> str:
        with self.preparer_lock:
            return self.preparer.detokenize(ids)

    def tokenize(self, item: object, add_special_tokens: bool) -> Tokens:
        try:
            with self.preparer_lock:
                return self.preparer.tokenize(RequestBuilder(self.preparer, {}).build(item), add_special_tokens)
        except OmniError:
            raise
        except Exception as error:  # such as a chat template's own
            raise InvalidRequestError(describe(error)) from None

    def _check_generator_device(self, name: str) -> None:
        if name not in ("device", "portable", self.platform.name):  # those are valid, and only a worker can open them
            self.platform.noise(0, name)


class Call:
    """The requests that one caller gives together. `Engine.new_call` makes it.

    It holds its share of the queue's memory until its last request ends, or until `close`.
    """

    def __init__(
        self, admission: Admission, items: list[object], shared_fields: Mapping[str, object], on_error: OnError
    ) -> None:
        self.on_error = on_error
        self.requests: list[RequestState] = []  # it grows as the inputs are prepared
        self.reservation = Reservation(admission.memory)
        self._admission = admission
        self._items = items
        self._builder = RequestBuilder(admission.preparer, shared_fields)
        self._counted_values: dict[int, object] = {}  # the field values that the reservation counts, by id
        self._validated: Request | None = None  # the last request, if it has yet to go through the preparer
        self._last_memory_needed = 0  # what is reserved for the preparer's additions to the last request
        self._num_seen_ahead = 0  # the inputs that the preparer has looked at
        self._is_slow = False
        self._stops_when_large = False

    @property
    def is_prepared(self) -> bool:
        """Whether every input has been prepared or refused."""
        return len(self.requests) == len(self._items) and self._validated is None

    @property
    def is_large(self) -> bool:
        """Whether the inputs so far have been slow to prepare, or take enough memory that they may be."""
        return self._is_slow or self.reservation.is_large

    def prepare(self, seconds: float = math.inf) -> None:
        """Prepare the inputs, in order. With `on_error="raise"`, the first that is refused raises.

        With a time limit, this returns early when the time is up or when the call turns out to be large. Call it again
        until `is_prepared`. That lets the calls of an event loop take turns.
        """
        deadline = time.monotonic() + seconds
        self._num_seen_ahead = 0  # this may be another thread
        self._stops_when_large = seconds != math.inf and not self.is_large
        try:
            while not self.is_prepared:
                self._take_step()
                if time.monotonic() > deadline or (self._stops_when_large and self.is_large):
                    return
        except _Interrupted:
            return
        finally:
            self._admission.platform.park_thread()

    def results(self) -> list[Result]:
        """The results, in the order of the inputs. With `on_error="raise"`, the first failure raises instead."""
        results = [state.result for state in self.requests if state.result]
        if self.on_error == "raise":
            for result in results:
                if result.error:
                    failure = copy(result.error)
                    failure.results = results
                    raise failure
        return results

    def attach_results(self, error: BaseException) -> None:
        """Set `results` on an exception that interrupted the call, such as Ctrl-C, so that no finished work is lost."""
        results = [state.result for state in self.requests]
        if all(results):  # otherwise the call was never admitted
            vars(error)["results"] = results

    def close(self) -> None:
        """Give back the call's share of the queue's memory."""
        self.reservation.close()

    def _take_step(self) -> None:
        """Take one of an input's two steps: validate it and reserve its memory, or give it to the preparer."""
        try:
            with self._admission.preparer_lock:
                if self._validated is None:
                    self._validate_next()
                else:
                    self._prepare_last(self._validated)
        except QueueFullError as error:
            self._refuse_all(error)
        except OmniError as error:
            self.requests[-1].refuse(error, self.on_error)
        except Exception as error:
            self.requests[-1].refuse(InvalidRequestError(describe(error)), self.on_error)

    def _take_next_input(self) -> object:
        """Add the state for the next input to `requests`, and return that input."""
        index = len(self.requests)
        item = self._items[index]
        self.requests.append(RequestState(index, _request_id_of(item)))
        return item

    def _validate_next(self) -> None:
        index = len(self.requests)
        item = self._take_next_input()
        if self._num_seen_ahead <= index < len(self._items) - 1:
            inputs = (self._builder.unvalidated_fields(self._items[later]) for later in range(index, len(self._items)))
            self._num_seen_ahead = index + (self._admission.preparer.look_ahead(inputs) or len(self._items))
        request = self._builder.build(item)
        self._last_memory_needed = self._admission.preparer.memory_needed(request)
        self.reservation.grow(self._last_memory_needed + self._memory_of_fields(request))
        self._validated = request

    def _prepare_last(self, request: Request) -> None:
        self._validated = None
        state = self.requests[-1]
        token = cost_listener.set(partial(self._on_cost, time.thread_time()))
        try:
            state.prepared = self._admission.prepare(request, state.request_id)
        except _Interrupted:
            self._validated = request
            raise
        finally:
            cost_listener.reset(token)

    def _on_cost(self, started: float, memory_needed: int | None, is_slow: bool) -> None:
        """Take a preparer's report on the last input, and interrupt it if the call must move or has been given up."""
        if memory_needed is not None:
            self.reservation.grow(memory_needed - self._last_memory_needed)
            self._last_memory_needed = memory_needed
        if is_slow or time.thread_time() - started > _SLOW_INPUT_SECONDS:
            self._is_slow = True
        if self.reservation.is_closed or (self._stops_when_large and self.is_large):
            raise _Interrupted

    def _memory_of_fields(self, request: Request) -> int:
        """The bytes that a request's own values add to the call. A value that several requests share counts once."""
        size = 0
        for name in request.model_fields_set:
            value = getattr(request, name)
            if id(value) not in self._counted_values:
                self._counted_values[id(value)] = value
                size += memory_of(value)
        return size

    def _refuse_all(self, error: QueueFullError) -> None:
        """Refuse every input, because a call is admitted whole or not at all."""
        while not self.is_prepared:
            self._take_next_input()
        for state in self.requests:
            state.prepared = None
            if state.result is None:
                state.refuse(error, self.on_error)


def _request_id_of(item: object) -> str:
    """The id that the caller gave an input, or a random one."""
    given = item.get("request_id") if isinstance(item, Mapping) else getattr(item, "request_id", None)
    if given and isinstance(given, str):
        return given
    return uuid.uuid4().hex
