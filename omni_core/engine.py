"""The engine: it loads a model, prepares each call of one or more requests, and drives the loop that runs them."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from os import PathLike
from typing import Any, NamedTuple, Self

from omni_core.admission.call import Admission, Call
from omni_core.admission.input_forms import Inputs, as_list
from omni_core.admission.request_state import Listener, OnError
from omni_core.errors import (
    EngineDeadError,
    InvalidRequestError,
    OmniError,
)
from omni_core.kinds.tasks import RunRequest
from omni_core.loop import Loop
from omni_core.probe import Probe
from omni_core.request import Request
from omni_core.result import Progress, Result
from omni_core.runner import Tokens
from omni_core.startup.loading import ModelLoader
from omni_core.transform import ModelTransform


class Status(NamedTuple):
    """A snapshot of an engine's load and health."""

    waiting: int  # jobs
    running: int  # jobs
    replicas_ready: int
    replicas_lost: int  # how often a replica has been lost since the start


def _allow_all(request: Request) -> None:
    """The policy of an engine that was given none."""


class Engine:
    """Runs the requests for one model. Every method may be called from any thread.

    Drive it by hand with `add`, `step` and `abort`. Or keep `run` going on a thread, and `admit` calls with a
    listener, which is what `Omni` does.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        plugins: Iterable[object] = (),
        probes: Iterable[Probe] = (),
        transforms: Iterable[ModelTransform] = (),
        policy: Callable[[Request], None] = _allow_all,
        **given: Any,
    ) -> None:
        """Load a model from a hub name or a folder. The other keywords are settings.

        `plugins`, `probes` and `transforms` are used besides the installed ones. `policy` sees each request once its
        defaults are filled in, and may refuse it by raising `InvalidRequestError`.
        """
        loader = ModelLoader(os.fspath(model), plugins, probes, transforms, given)
        self.model = loader.spec.model  # give this to `sdk.model_file`, to get the files of the engine's commit
        self.platform = loader.spec.platform
        self.family = loader.spec.family
        self.transforms = loader.transform_info
        self.policy = policy
        self._transforms = loader.spec.transforms
        self._process_id = os.getpid()

        self._changed = threading.Condition()  # guards the loop and the outbox; it is free while a batch runs
        self._outbox: list[Result] = []  # what `step` will return

        # The lock makes an executor's first report wait until there is a loop to hear it.
        with ExitStack() as on_failure, self._changed:
            preparer, self._executor = loader.load(self._apply_policy, self._on_replica_change)
            on_failure.callback(self._executor.close)
            self.settings = loader.spec.settings  # with the dtype that the device has accepted
            self.request_type: type[Request] = preparer.request_type
            self.kind = loader.kind_of(self.request_type)
            self.limits = loader.limits_of(preparer, self._executor)
            self.scheduler = loader.scheduler_type(self.limits)
            numeric_settings = {**self.settings.affecting_numbers(), "revision": self.settings.revision}
            self._loop = Loop(self.scheduler, self._executor, self._changed, numeric_settings, self.transforms)
            self._admission = Admission(preparer, self.platform, self._apply_policy, self.settings)
            on_failure.pop_all()
        loader.report_ready(preparer, self.limits)

    # Asking about the engine

    @property
    def num_preemptions(self) -> int:
        """How often a job has given up its KV cache for another."""
        return self._loop.num_preemptions

    def expect(self, kind: type[Request]) -> None:
        """Raise `InvalidRequestError` unless the model takes this type of request."""
        if not issubclass(self.request_type, kind):
            message = f"this model takes {self.request_type.__name__}, not {kind.__name__}"
            if self.kind.usage:
                message += f": {self.kind.usage}"
            if kind is RunRequest:
                message += '; for a pipeline\'s task, load it with task="auto"'
            raise InvalidRequestError(message)

    def validate(self, requests: Inputs, **fields: object) -> list[Any]:
        """Return the requests with their defaults and seeds filled in, or raise as `add` would. Nothing is queued."""
        with closing(self.new_call(requests, fields)) as call:
            call.prepare()
            return [state.prepared.request for state in call.requests if state.prepared]

    def fields_of(self, text: str) -> dict[str, Any]:
        """The request fields that a bare text stands for."""
        return self._admission.preparer.from_text(text)

    def tokenize(self, request: object, add_special_tokens: bool = True) -> Tokens:
        """The tokens that a text model would read for an input, even if they are too many. Nothing is queued."""
        return self._admission.tokenize(request, add_special_tokens)

    def detokenize(self, ids: list[int]) -> str:
        """The text that a language model's tokens spell, with any special tokens."""
        return self._admission.detokenize(ids)

    def describe_tokenizer(self) -> dict[str, object]:
        """A language model's special tokens and chat template, under the names of `tokenizer_config.json`."""
        return self._admission.preparer.describe_tokenizer()

    def reference_context(self) -> AbstractContextManager[object] | None:
        """If the model is bit-exact, a context in which the host computes its ops in the plainest way."""
        return next((each.reference_context() for each in self._transforms if each.defines_arithmetic), None)

    def check_room(self, on_their_way: int = 0) -> None:
        """Raise if any call would be refused now. `on_their_way` counts calls that will be admitted before it."""
        self._check_process()
        with self._changed:
            self._loop.check_alive()
            self.scheduler.check_room(on_their_way)

    def status(self) -> Status:
        self._check_process()
        with self._changed:
            jobs = (len(self.scheduler.waiting), len(self.scheduler.running))
            return Status(*jobs, self._loop.num_replicas_ready, self._loop.num_replicas_lost)

    def cache_usage(self) -> float:
        """The share of the KV cache that running jobs hold, from 0 to 1. A page counts for each job that shares it."""
        with self._changed:
            held = sum(job.cache_tokens or 0 for job in self.scheduler.running)
        return min(held / (self.limits.cache_tokens or 1) / self.limits.replicas, 1)

    def has_unfinished(self) -> bool:
        """Whether any result is still to come."""
        self._check_process()
        with self._changed:
            return bool(self._loop.requests or self._outbox)

    # Driving it by hand

    def add(self, requests: Inputs, **fields: object) -> list[str]:
        """Queue a request, or several as one call, and return their ids. If this raises, nothing was queued."""
        call = self.new_call(requests, fields)
        try:
            call.prepare()
            with self._changed:
                self._loop.admit(call, self._add_to_outbox, progress=False)
        except BaseException:
            call.close()
            raise
        return [state.request_id for state in call.requests]

    def step(self) -> list[Result]:
        """Schedule, wait for at most one batch, and return the added requests that have ended since the last step."""
        self._check_process()
        with self._changed:
            self._loop.advance()
            results = self._outbox
            self._outbox = []
            return results

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """End requests now. An id that is unknown, or has finished, is ignored."""
        self._check_process()
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        request_ids = list(request_ids)
        with self._changed:
            self._loop.abort([self._loop.requests[name] for name in request_ids if name in self._loop.requests])

    # Driving it with listeners

    def new_call(self, requests: Inputs, fields: Mapping[str, object], on_error: OnError = "raise") -> Call:
        """Begin a call whose inputs share `fields`. Prepare it, `admit` it, and close it when it has ended."""
        self._check_process()
        return self._admission.new_call(as_list(requests), fields, on_error)

    def admit(self, call: Call, listener: Listener, progress: bool = False) -> int:
        """Queue the requests of a prepared call, for `run` to drive, and return how many were queued.

        The listener gets one `Result` for each of them and, with `progress`, a `Progress` for each step. It is called
        under the engine's lock, so it must return at once and must not raise.
        """
        with self._changed:
            admitted = self._loop.admit(call, listener, progress)
            for state in admitted:
                state.is_driven_by_run = True
            self._loop.num_for_run += len(admitted)
            return len(admitted)

    def cancel(self, call: Call) -> None:
        """Abort the unfinished requests of a call. If it has not been admitted yet, it never will be."""
        with self._changed:
            self._loop.abort(call.requests)

    def run(self) -> None:
        """Step while an admitted call is unfinished, and sleep otherwise. This returns when the engine has ended."""
        while not self._loop.fatal_error:
            with self._changed:
                self._changed.wait_for(lambda: self._loop.num_for_run or self._loop.fatal_error)
                self._loop.advance()

    def close(self) -> None:
        """Abort the unfinished requests, and stop the workers."""
        if os.getpid() != self._process_id:
            return  # a forked child must leave its parent's workers alone
        with self._changed:
            self._loop.close()
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _apply_policy(self, request: Request) -> None:
        self.policy(request)
        for transform in self._transforms:
            transform.check_request(request)

    def _check_process(self) -> None:
        if os.getpid() != self._process_id:
            raise EngineDeadError(
                "this engine was opened before a fork, and its threads stayed in the parent process; "
                "open one in this process, or start processes with 'spawn'"
            )

    def _add_to_outbox(self, event: Progress | Result) -> None:
        """The listener of the requests that came through `add`."""
        if isinstance(event, Result):
            self._outbox.append(event)

    def _on_replica_change(self, replica: int, error: OmniError | None) -> None:
        """The executor's observer."""
        with self._changed:
            self._loop.on_replica_change(replica, error)
