"""The access log feeds these Prometheus metrics as each request ends."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from lucebox.runtime.request import RequestStats

SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = Counter(
            "lucebox_requests",
            "Requests that have ended.",
            ["route", "status"],
            registry=self.registry,
        )
        self._request_seconds = Histogram(
            "lucebox_request_seconds",
            "From a request's headers to its last byte.",
            ["route"],
            buckets=SECONDS_BUCKETS,
            registry=self.registry,
        )
        self._first_output_seconds = Histogram(
            "lucebox_first_output_seconds",
            "From a request's headers to its first output, with the time in the queue.",
            buckets=SECONDS_BUCKETS,
            registry=self.registry,
        )
        self._tokens = Counter(
            "lucebox_tokens",
            "Tokens of requests that have ended.",
            ["kind"],
            registry=self.registry,
        )
        self.count_tokens([])  # This makes each kind show as 0 from the start.
        ProcessCollector(registry=self.registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._request_seconds.labels(route).observe(seconds)

    def count_tokens(self, choices: list[RequestStats]) -> None:
        counts = {
            "prompt": sum(stats.prompt_tokens for stats in choices),
            "cached": sum(stats.cached_tokens for stats in choices),
            "generated": sum(stats.generated_tokens for stats in choices),
            "drafted": sum(stats.drafted_tokens for stats in choices),
            "accepted": sum(stats.accepted_tokens for stats in choices),
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)

    def count_input_tokens(self, count: int) -> None:
        self._tokens.labels("prompt").inc(count)

    def observe_first_output(self, seconds: float) -> None:
        self._first_output_seconds.observe(seconds)
