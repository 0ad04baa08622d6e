"""The settings that `profile` sweeps: the values to try, and the workload that times them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lucebox.bench.connection import Json
from lucebox.engine import PAGE_TOKENS
from lucebox.host import workloads

CONTEXTS = (131072, 114688, 98304, 65536, 32768)
NEARLY_FASTEST = 0.85  # A preferred value wins if it reaches this share of the best rate.


class SweepContext(NamedTuple):
    props: Json  # the server's /props with the current settings
    cores: int
    level: int
    has_scorer: bool = False
    has_latent_cache: bool = False

    @property
    def allows_lossy(self) -> bool:
        """Only the levels with a long-context gate may trade precision or context for speed."""
        return self.level > 1


class Knob(NamedTuple):
    setting: str
    props_path: str  # where /props has the setting's current value
    candidates: Callable[[SweepContext], list[Any]]  # in order of preference
    workload: workloads.Workload
    # The current value, or else the first candidate, with this share of the best rate wins.
    min_rate_share: float = 1

    @property
    def fixed_settings(self) -> dict[str, str]:
        """Speculation is off unless it is being timed, as its speed-up varies too much by reply."""
        return {} if self.workload is workloads.rewrite else {"speculation": "off"}

    def current_value(self, context: SweepContext) -> Any:
        section, key = self.props_path.split(".")
        return context.props[section][key]


def _thread_counts(context: SweepContext) -> list[int]:
    """Decoding is bound by memory bandwidth, so fewer threads than cores can be faster."""
    cores = context.cores
    counts = {cores, cores - 1, cores * 3 // 4, cores // 2}
    return sorted(counts - {0}, reverse=True)


def _chunk_sizes(_context: SweepContext) -> list[int]:
    return [128, 256, 512, 1024]


def _draft_budgets(context: SweepContext) -> list[int]:
    return [8, 16, 22, 32] if context.props["speculative"]["enabled"] else []


def _prefix_cache_budgets(context: SweepContext) -> list[int]:
    """A larger budget can only help, so it is tried only if the workload barely fits."""
    cache = context.props["prefix_cache"]
    workload_tokens = workloads.CONVERSATIONS * workloads.PREFILL_TOKENS
    is_tight = 0 < cache["capacity"] * PAGE_TOKENS < 2 * workload_tokens
    return [4 * cache["budget_bytes"]] if is_tight else []


def _key_types(context: SweepContext) -> list[str]:
    """An f32 cache is there for exact results, so it is not traded for speed."""
    runtime = context.props["runtime"]
    is_exact = "f32" in (runtime["kv_cache_k"], runtime["kv_cache_v"])
    return ["f16", "q8_0", "q4_0", "tq3_0"] if context.allows_lossy and not is_exact else []


def _value_types(context: SweepContext) -> list[str]:
    """A latent cache has only keys."""
    return [] if context.has_latent_cache else _key_types(context)


def _shorter_contexts(context: SweepContext) -> list[int]:
    if not context.allows_lossy:
        return []
    current = context.props["default_generation_settings"]["n_ctx"]
    return [size for size in CONTEXTS if size < current]


def _compression_modes(context: SweepContext) -> list[str]:
    """Compression is lossy, so it is tried only for a user who has named a scorer."""
    if not context.has_scorer or not context.allows_lossy:
        return []
    return [] if context.props["pflash"]["mode"] == "always" else ["auto", "always"]


KNOBS = [
    Knob("threads", "runtime.threads", _thread_counts, workloads.decode),
    Knob("chunk", "runtime.chunk", _chunk_sizes, workloads.prefill),
    Knob("ddtree_budget", "speculative.ddtree_budget", _draft_budgets, workloads.rewrite),
    Knob(
        "prefix_cache_budget", "prefix_cache.budget_bytes", _prefix_cache_budgets, workloads.revisit
    ),
    Knob("cache_type_k", "runtime.kv_cache_k", _key_types, workloads.deep_decode),
    Knob("cache_type_v", "runtime.kv_cache_v", _value_types, workloads.deep_decode),
    Knob(
        "max_ctx",
        "default_generation_settings.n_ctx",
        _shorter_contexts,
        workloads.decode,
        NEARLY_FASTEST,
    ),
    Knob(
        "prefill_compression",
        "pflash.mode",
        _compression_modes,
        workloads.long_prefill,
        NEARLY_FASTEST,
    ),
]
