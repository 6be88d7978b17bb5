"""Prometheus metrics. Labels come from the server's own routes and models, never from a request."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core import AsyncOmni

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
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        statuses = {name: omni.engine.status() for name, omni in self._models.items()}
        for field, (kind, meaning) in _OF_AN_ENGINE.items():
            family = kind(f"omni_{field}", meaning, labels=["model"])
            for name, status in statuses.items():
                family.add_metric([name], getattr(status, field))
            yield family
