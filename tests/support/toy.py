"""A runner with no model, and an executor with several stages, for testing the engine."""

import pickle
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import omni_core as oc
from omni_core import SeededRequest, Worker


class Unloadable:
    """It pickles and cannot be unpickled, like an object of a class that only the sender has."""

    def __reduce__(self):
        return int, ("no number",)


SOUVENIRS = {"unpicklable": lambda: None, "unloadable": Unloadable()}


class ToyRequest(SeededRequest):
    steps: int = 3
    fail_at: int | None = None  # the position at which any batch that holds it raises
    fail_stage: int = 0
    fail_with: str = "poisoned"
    gated: bool = False  # each step waits for `ToyPlugin.gate`
    cache_tokens: int = 0
    megabytes: int = 0  # that the preparer says it needs
    streams: bool = False
    needs_room: int | None = None  # how many jobs may run with it; it is requeued if it starts among more
    always_requeue_at: int | None = None  # a position
    baggage: Any = None
    souvenir: str | None = None  # the name of a value that comes back with the output


def draws(seed, steps):
    """What a request must give, whatever happens around it."""
    source = oc.GeneratorNoise("host", seed, "cpu")
    return [source.randn([1]).item() for _ in range(steps)]


def values(result):
    return [output.probe_data["draws"] for output in result.outputs]


class ToyPreparer(oc.Preparer):
    request_type = ToyRequest

    def memory_needed(self, request):
        return request.megabytes * 2**20

    def prepare(self, request):
        if request.steps < 1:
            raise oc.InvalidRequestError("steps must be positive")
        return oc.Prepared(request, oc.Cost(request.steps, cache_tokens=request.cache_tokens))


class ToyRunner(oc.Runner):
    """Each stage keeps a cache of one item for each position, as attention layers would."""

    def __init__(self, spec, plugin):
        self.stage, self.stages = spec.stage
        self.plugin, self.cache_tokens = plugin, plugin.cache_tokens
        self.requests, self.caches, self.batch_sizes = {}, {}, []
        self.carried = []  # what came with the jobs that started again

    def step(self, batch):
        assert isinstance(batch, oc.StageOutput) == (self.stage > 0)
        self.batch_sizes.append(len(batch.work))
        if len(batch.work) > self.plugin.largest_batch:
            raise MemoryError
        for work in batch.work:
            request = self.requests[work.ticket] = work.start.request if work.start else self.requests[work.ticket]
            cache = self.caches.setdefault(work.ticket, [])
            assert work.position <= len(cache) <= work.position + 1
            cache[work.position :] = draws(request.seed, work.position + 1)[-1:]
            if request.gated:
                assert self.plugin.gate.wait(60)
            if request.fail_at == work.position and request.fail_stage % self.stages == self.stage:
                raise oc.DeviceLostError("gone") if request.fail_with == "lost" else RuntimeError(request.fail_with)
        if self.stage + 1 < self.stages:
            return oc.StageOutput(batch.work, activations=None)
        return [self.outcome(work) for work in batch.work]

    def outcome(self, work):
        ticket = work.ticket
        cache, request = self.caches[ticket], self.requests[ticket]
        if work.start and work.carry:
            self.carried.append(work.carry)
        is_crowded = work.start and request.needs_room and len(self.requests) > request.needs_room
        if is_crowded or request.always_requeue_at == work.position:
            return oc.Outcome(ticket, 0, carry="requeued", max_concurrency=request.needs_room, requeue=True)
        output = None
        if len(cache) == request.steps:
            souvenir = request.souvenir and SOUVENIRS[request.souvenir]
            output = oc.Output(probe_data={"draws": list(cache), "souvenir": souvenir})
        streamed = {"text": ".", "data": {"draw": cache[-1]}} if request.streams else {}
        progress = (len(cache), request.steps)
        return oc.Outcome(ticket, len(cache), progress, output, max_concurrency=request.needs_room, **streamed)

    def release(self, ticket):
        self.requests.pop(ticket, None)
        self.caches.pop(ticket, None)


class ToyFamily(oc.RunnerFamily):
    name, priority = "toy", 1

    def __init__(self, plugin):
        self.plugin = plugin

    def serves(self, model):
        return model == "toy"

    def make_preparer(self, spec):
        return ToyPreparer()

    def runner(self, spec):
        self.plugin.runners.append(ToyRunner(spec, self.plugin))
        return self.plugin.runners[-1]


def _over_the_wire(message):
    return pickle.loads(pickle.dumps(message))


class StagedExecutor(oc.Executor):
    name = "staged"

    def __init__(self, spec, observer):
        self.observer = observer
        self.instances.append(self)
        stages = [replace(spec, stage=(index, self.depth)) for index in range(self.depth)]
        self.workers = [[Worker(stage) for stage in stages] for _ in range(self.replicas)]
        self.cache_tokens = min(worker.runner.cache_tokens or 0 for worker in self.workers[0]) or None

    def submit(self, replica, batch):
        message = batch
        for worker in self.workers[replica]:
            if isinstance(message, oc.Batch):
                message = worker.handle(_over_the_wire(message))
        future = Future()
        future.set_result(_over_the_wire(message))
        return future

    def release(self, replica, message):
        for worker in self.workers[replica]:
            worker.handle(_over_the_wire(message))

    def lose(self, replica):
        """Its workers forget everything, as new ones would."""
        for worker in self.workers[replica]:
            worker.runner.requests.clear()
            worker.runner.caches.clear()
        self.observer(replica, oc.DeviceLostError("killed"))

    def close(self):
        pass


class ToyPlugin:
    OMNI_INTERFACE = 2

    def __init__(self, stages=1, replicas=1, largest_batch=1000, cache_tokens=None):
        self.executors = []
        attributes = {"depth": stages, "replicas": replicas, "instances": self.executors}
        self.executor = type("Staged", (StagedExecutor,), attributes)
        self.largest_batch, self.cache_tokens = largest_batch, cache_tokens
        self.runners, self.gate = [], threading.Event()

    @oc.hookimpl
    def omni_runners(self):
        return [ToyFamily(self)]

    @oc.hookimpl
    def omni_executors(self):
        return [self.executor]

    def open(self, door=oc.Engine, *plugins, **settings):
        return door("toy", plugins=[self, *plugins], platform="cpu", **settings)
