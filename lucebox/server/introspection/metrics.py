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

from lucebox.runtime.request import Request
from lucebox.runtime.scheduler import Scheduler

SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


class Metrics:
    """Requests are counted as they end. The scheduler is read when it is asked about."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "lucebox_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "lucebox_request_seconds",
            "From a request's headers to its last byte.",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )
        self._first_output = Histogram(
            "lucebox_first_output_seconds",
            "From a request's headers to its first output, with the time in the queue.",
            buckets=SECONDS,
            registry=registry,
        )
        self._tokens = Counter(
            "lucebox_tokens", "Tokens of requests that have ended.", ["kind"], registry=registry
        )
        self.count_jobs([], None)  # so that each kind starts at 0
        ProcessCollector(registry=registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_jobs(self, jobs: list[Request], first_output_seconds: float | None) -> None:
        prompt = sum(job.sequence.prompt_length for job in jobs)
        counts = {
            "prompt": prompt,
            "cached": sum(job.stats.cached_tokens for job in jobs),
            "generated": sum(len(job.sequence.tokens) for job in jobs) - prompt,
            "drafted": sum(job.stats.drafted_tokens for job in jobs),
            "accepted": sum(job.stats.accepted_tokens for job in jobs),
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
        if first_output_seconds is not None:
            self._first_output.observe(first_output_seconds)

    def response(self, scheduler: Scheduler) -> Response:
        text = generate_latest(self._registry) + generate_latest(SchedulerCollector(scheduler))
        return Response(text, media_type="text/plain; version=0.0.4")


class SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, memory = self._scheduler, self._scheduler.memory
        running, waiting = scheduler.load
        free, spare = memory.pages.free, memory.spare_pages
        yield _labelled(
            GaugeMetricFamily("lucebox_generations", "Generations now.", labels=["state"]),
            {"running": running, "waiting": waiting},
        )
        yield _labelled(
            GaugeMetricFamily("lucebox_kv_pages", "Pages of the KV cache.", labels=["state"]),
            {"running": memory.pages.count - spare, "cached": spare - free, "free": free},
        )
        yield _labelled(
            CounterMetricFamily("lucebox_step_tokens", "Tokens computed.", labels=["phase"]),
            scheduler.step_tokens,
        )
        yield _labelled(
            CounterMetricFamily("lucebox_step_seconds", "The time for those.", labels=["phase"]),
            scheduler.step_seconds,
        )
        yield CounterMetricFamily(
            "lucebox_preemptions", "Generations paused for lack of pages.", scheduler.preemptions
        )


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: dict[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
