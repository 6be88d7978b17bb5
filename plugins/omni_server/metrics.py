"""Prometheus metrics. Labels come from the server's own routes and models, never from a request."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core import AsyncOmni, ChatRequest, Result

_SECONDS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300)
_OF_AN_ENGINE = {
    "waiting": (GaugeMetricFamily, "Outputs that have not started."),
    "running": (GaugeMetricFamily, "Outputs under way."),
    "replicas_ready": (GaugeMetricFamily, "Replicas that can serve."),
    "replicas_lost": (CounterMetricFamily, "Replicas that were lost and started again."),
}


class Metrics(Collector):
    def __init__(self, models: Mapping[str, AsyncOmni]) -> None:
        self._models, self.registry = models, CollectorRegistry()
        self.requests = Counter("omni_requests", "Answers.", ["route", "status"], registry=self.registry)
        self.seconds = Histogram(
            "omni_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=self.registry
        )
        self.tokens = Counter("omni_tokens", "Tokens read and written.", ["model", "kind"], registry=self.registry)
        self.waiting_jobs: Callable[[str], int] = lambda model: 0  # video jobs that are not in the engine yet
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_tokens(self, model: str, results: list[Result]) -> None:
        """Add the tokens of a text model's results, also of those that were cut short."""
        self.tokens.labels(model, "prompt").inc(sum(result.tokens_read for result in results))
        if issubclass(self._models[model].engine.request_type, ChatRequest):
            self.tokens.labels(model, "completion").inc(sum(result.steps_done for result in results))

    def collect(self) -> Iterator[Metric]:
        statuses = {}
        for name, omni in self._models.items():
            status = omni.engine.status()
            statuses[name] = status._replace(waiting=status.waiting + self.waiting_jobs(name))
        for field, (kind, meaning) in _OF_AN_ENGINE.items():
            family = kind(f"omni_{field}", meaning, labels=["model"])
            for name, status in statuses.items():
                family.add_metric([name], getattr(status, field))
            yield family
