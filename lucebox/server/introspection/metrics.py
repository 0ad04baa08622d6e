"""/metrics gives Prometheus and the page the requests' metrics and the scheduler's figures."""

from collections.abc import Iterator
from operator import attrgetter

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from lucebox.engine import ExpertStats
from lucebox.runtime.stats import SchedulerStats
from lucebox.server.fleet import Fleet
from lucebox.server.http.metrics import RequestMetrics


def metrics_response(request_metrics: RequestMetrics, fleet: Fleet) -> Response:
    active = [each for each in fleet.holders if each.is_default or each.status != "unloaded"]
    collectors = (
        request_metrics.registry,
        SchedulerCollector(fleet.stats),
        LoadCollector({holder.name: holder.stats for holder in active}),
    )
    text = b"".join(map(generate_latest, collectors))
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
        if any(stats.experts):
            yield from _expert_metrics(stats.experts)


def _expert_metrics(stats: ExpertStats) -> Iterator[Metric]:
    yield GaugeMetricFamily("lucebox_offloaded_experts", "Experts in host memory.", stats.experts)
    yield GaugeMetricFamily(
        "lucebox_expert_cache_capacity", "Experts that the GPU has room for.", stats.capacity
    )
    yield _labelled(
        CounterMetricFamily(
            "lucebox_expert_cache_lookups", "Experts that steps needed.", labels=["result"]
        ),
        {"hit": stats.hits, "miss": stats.misses},
    )
    yield CounterMetricFamily(
        "lucebox_expert_cache_fetched_bytes",
        "Bytes of experts sent to the GPU.",
        stats.fetched_bytes,
    )


class LoadCollector(Collector):
    """Gateways and autoscalers look for these three gauges under vLLM's names by default."""

    def __init__(self, stats_by_model: dict[str, SchedulerStats]) -> None:
        self._stats_by_model = stats_by_model

    def collect(self) -> Iterator[Metric]:
        for name, description, field in (
            ("vllm:num_requests_running", "Generations that are running.", "running"),
            ("vllm:num_requests_waiting", "Generations that are waiting.", "waiting"),
            ("vllm:kv_cache_usage_perc", "Share of pages in use, up to 1.", "kv_cache.usage"),
        ):
            gauge = GaugeMetricFamily(name, description, labels=["model_name"])
            read = attrgetter(field)
            values = {model: read(stats) for model, stats in self._stats_by_model.items()}
            yield _labelled(gauge, values)


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: dict[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
