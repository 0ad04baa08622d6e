"""/metrics gives Prometheus and the page the requests' metrics and the scheduler's figures."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from lucebox.runtime.stats import SchedulerStats
from lucebox.server.http.metrics import RequestMetrics


def metrics_response(request_metrics: RequestMetrics, stats: SchedulerStats) -> Response:
    text = generate_latest(request_metrics.registry) + generate_latest(SchedulerCollector(stats))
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
