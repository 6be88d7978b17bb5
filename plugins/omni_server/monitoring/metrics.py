"""Prometheus metrics. Labels come from the server's own routes and models, never from a request."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core import AsyncOmni, ChatRequest, EmbedRequest, Result
from omni_server.jobs.manager import VideoJobManager
from omni_server.monitoring.request_log import record_of_request

_SECONDS_BUCKETS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300)
_TOKEN_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 2)
Served = Callable[[], tuple[Mapping[str, AsyncOmni], VideoJobManager | None]]  # gives what has loaded so far


class Metrics:
    """The counts that the server keeps, and the registry from which `/metrics` is written."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self.registry = CollectorRegistry()
        counter = partial(Counter, registry=self.registry)
        histogram = partial(Histogram, buckets=_SECONDS_BUCKETS, registry=self.registry)
        self._requests = counter("omni_requests", "Answers.", ["route", "status"])
        self._seconds = histogram("omni_request_seconds", "Time to answer.", ["route"])
        self._model_requests = counter("omni_model_requests", "Answers, by model.", ["model", "route", "status"])
        self._model_seconds = histogram("omni_model_request_seconds", "Time to answer, by model.", ["model"])
        self._tokens = counter("omni_tokens", "Tokens read and written.", ["model", "kind"])
        self._queue_seconds = histogram("omni_queue_seconds", "Time that an input waited to start.", ["model"])
        self._first_token_seconds = histogram("omni_time_to_first_token_seconds", "From admission.", ["model"])
        self._token_seconds = histogram(
            "omni_time_per_output_token_seconds", "A reply's mean, after its first.", ["model"], buckets=_TOKEN_BUCKETS
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(_EngineCollector(served))

    def count_request(self, route: str, model: str | None, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if model is not None:
            self._model_requests.labels(model, route, status).inc()
            self._model_seconds.labels(model).observe(seconds)

    def count_work(self, model: str, results: list[Result]) -> None:
        """Add the tokens and the times of these results, also of those that were cut short."""
        request_type = self._served()[0][model].engine.request_type
        record = record_of_request()
        record.prompt_tokens = sum(result.tokens_read for result in results)
        if record.prompt_tokens or issubclass(request_type, ChatRequest | EmbedRequest):
            self._tokens.labels(model, "prompt").inc(record.prompt_tokens)
        queue_seconds = self._queue_seconds.labels(model)
        for result in results:
            if result.timing.started is not None:
                queue_seconds.observe(result.timing.started)
        if issubclass(request_type, ChatRequest):
            record.completion_tokens = sum(result.steps_done for result in results)
            self._tokens.labels(model, "completion").inc(record.completion_tokens)
            for result in results:
                self._count_reply(model, result)

    def _count_reply(self, model: str, result: Result) -> None:
        first, ended = result.timing.first_step, result.timing.ended
        if first is None or ended is None:
            return
        self._first_token_seconds.labels(model).observe(first)
        longest = max((len(output.token_ids) for output in result.outputs), default=0)
        if longest > 1:
            self._token_seconds.labels(model).observe((ended - first) / (longest - 1))
        if result.outputs:
            self._tokens.labels(model, "cached").inc(min(output.cached_tokens for output in result.outputs))


class _EngineCollector(Collector):
    """Reads the load and health of each engine whenever the metrics are fetched."""

    def __init__(self, served: Served) -> None:
        self._served = served

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        waiting = GaugeMetricFamily("omni_waiting", "Outputs that have not started.", labels=labels)
        running = GaugeMetricFamily("omni_running", "Outputs under way.", labels=labels)
        ready = GaugeMetricFamily("omni_replicas_ready", "Replicas that can serve.", labels=labels)
        lost = CounterMetricFamily("omni_replicas_lost", "Replicas that were lost and started again.", labels=labels)
        cache = GaugeMetricFamily("omni_kv_cache_usage", "The share of the cache that replies hold.", labels=labels)
        preempted = CounterMetricFamily("omni_preemptions", "Outputs that gave up their cache.", labels=labels)
        models, jobs = self._served()
        for name, omni in models.items():
            status = omni.engine.status()
            num_waiting = status.waiting
            if jobs:  # the engine does not know of these yet
                num_waiting += jobs.count_waiting(name)
            waiting.add_metric([name], num_waiting)
            running.add_metric([name], status.running)
            ready.add_metric([name], status.replicas_ready)
            lost.add_metric([name], status.replicas_lost)
            if issubclass(omni.engine.request_type, ChatRequest):
                cache.add_metric([name], omni.engine.cache_usage())
            preempted.add_metric([name], omni.engine.num_preemptions)
        yield from (waiting, running, ready, lost, cache, preempted)
