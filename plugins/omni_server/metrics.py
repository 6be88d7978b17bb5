"""Prometheus metrics. Labels come from the server's own routes and models, never from a request."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core import AsyncOmni, ChatRequest, EmbedRequest, Result
from omni_server.jobs.manager import JobManager

_SECONDS_BUCKETS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300)


class Metrics:
    """The counts that the server keeps, and the registry from which `/metrics` is written."""

    def __init__(self, models: Mapping[str, AsyncOmni], jobs: JobManager | None) -> None:
        self._models = models
        self.registry = CollectorRegistry()
        self._requests = Counter("omni_requests", "Answers.", ["route", "status"], registry=self.registry)
        self._seconds = Histogram(
            "omni_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS_BUCKETS, registry=self.registry
        )
        self._tokens = Counter("omni_tokens", "Tokens read and written.", ["model", "kind"], registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(_EngineCollector(models, jobs))

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_tokens(self, model: str, results: list[Result]) -> None:
        """Add the tokens of these results, also of those that were cut short. A model that reads none has no count."""
        request_type = self._models[model].engine.request_type
        tokens_read = sum(result.tokens_read for result in results)
        if tokens_read or issubclass(request_type, ChatRequest | EmbedRequest):
            self._tokens.labels(model, "prompt").inc(tokens_read)
        if issubclass(request_type, ChatRequest):
            self._tokens.labels(model, "completion").inc(sum(result.steps_done for result in results))


class _EngineCollector(Collector):
    """Reads the load and health of each engine whenever the metrics are fetched."""

    def __init__(self, models: Mapping[str, AsyncOmni], jobs: JobManager | None) -> None:
        self._models = models
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        waiting = GaugeMetricFamily("omni_waiting", "Outputs that have not started.", labels=labels)
        running = GaugeMetricFamily("omni_running", "Outputs under way.", labels=labels)
        ready = GaugeMetricFamily("omni_replicas_ready", "Replicas that can serve.", labels=labels)
        lost = CounterMetricFamily("omni_replicas_lost", "Replicas that were lost and started again.", labels=labels)
        for name, omni in self._models.items():
            status = omni.engine.status()
            num_waiting = status.waiting
            if self._jobs:  # the engine does not know of these yet
                num_waiting += self._jobs.count_waiting(name)
            waiting.add_metric([name], num_waiting)
            running.add_metric([name], status.running)
            ready.add_metric([name], status.replicas_ready)
            lost.add_metric([name], status.replicas_lost)
        yield from (waiting, running, ready, lost)
