"""/metrics, for Prometheus and for the page."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from lucebox.runtime.request import RequestStats
from lucebox.runtime.stats import SchedulerStats

SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


class Metrics:
    """Requests are counted as they end. The scheduler's figures are read at each scrape."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "lucebox_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "lucebox_request_seconds",
            "From a request's headers to its last byte.",
            ["route"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._first_output = Histogram(
            "lucebox_first_output_seconds",
            "From a request's headers to its first output, with the time in the queue.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._tokens = Counter(
            "lucebox_tokens", "Tokens of requests that have ended.", ["kind"], registry=registry
        )
        self.count_generation([], None)  # so that each kind starts at 0
        ProcessCollector(registry=registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_generation(
        self, choices: list[RequestStats], first_output_seconds: float | None
    ) -> None:
        counts = {
            "prompt": sum(stats.prompt_tokens for stats in choices),
            "cached": sum(stats.cached_tokens for stats in choices),
            "generated": sum(stats.generated_tokens for stats in choices),
            "drafted": sum(stats.drafted_tokens for stats in choices),
            "accepted": sum(stats.accepted_tokens for stats in choices),
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
        if first_output_seconds is not None:
            self._first_output.observe(first_output_seconds)

    def response(self, stats: SchedulerStats) -> Response:
        text = generate_latest(self._registry) + generate_latest(SchedulerCollector(stats))
        return Response(text, media_type="text/plain; version=0.0.4")


class SchedulerCollector(Collector):
    def __init__(self, stats: SchedulerStats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        kv_cache = stats.kv_cache
        yield _labelled(
            GaugeMetricFamily("lucebox_generations", "Generations now.", labels=["state"]),
            {"running": stats.running, "waiting": stats.waiting},
        )
        yield _labelled(
            GaugeMetricFamily("lucebox_kv_pages", "Pages of the KV cache.", labels=["state"]),
            {
                "running": kv_cache.running_pages,
                "cached": kv_cache.cached_pages,
                "free": kv_cache.free_pages,
            },
        )
        yield _labelled(
            CounterMetricFamily("lucebox_step_tokens", "Tokens computed.", labels=["phase"]),
            {"prefill": stats.prefill.tokens, "decode": stats.decode.tokens},
        )
        yield _labelled(
            CounterMetricFamily(
                "lucebox_step_seconds", "Seconds spent in steps.", labels=["phase"]
            ),
            {"prefill": stats.prefill.seconds, "decode": stats.decode.seconds},
        )
        yield CounterMetricFamily(
            "lucebox_preemptions", "Generations paused for lack of pages.", stats.preemptions
        )


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: dict[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
