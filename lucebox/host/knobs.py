"""The settings that `profile` sweeps: the values to try, and the workload that times them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lucebox.bench.connection import Json
from lucebox.engine import PAGE_TOKENS
from lucebox.host import workloads
from lucebox.loader.hardware import CPU

CONTEXTS = (131072, 114688, 98304, 65536, 32768)
KV_TYPES = ("f16", "q8_0", "q4_0", "tq3_0")
NEARLY_FASTEST = 0.85  # A preferred value wins if it reaches this share of the best rate.


class SweepContext(NamedTuple):
    props: Json  # the server's /props with the current settings
    cores: int
    level: int
    has_scorer: bool = False
    has_latent_cache: bool = False
    has_sized_expert_cache: bool = False

    @property
    def allows_lossy(self) -> bool:
        """Only the levels with a long-context gate may trade precision or context for speed."""
        return self.level > 1

    @property
    def is_offloaded(self) -> bool:
        return bool(self.props["expert_cache"]["enabled"])

    @property
    def is_split(self) -> bool:
        return bool(self.props["runtime"]["target_sharding"])


class Knob(NamedTuple):
    setting: str
    props_path: str  # where /props has the setting's current value
    candidates: Callable[[SweepContext], list[Any]]  # in order of preference
    workload: workloads.Workload
    # The current value, or else the first candidate, with this share of the best rate wins.
    min_rate_share: float = 1
    is_size: bool = False  # A daemon cuts such a value to what fits, and that is what is saved.

    @property
    def fixed_settings(self) -> dict[str, str]:
        """Speculation is off unless it is being timed, as its speed-up varies too much by reply."""
        is_timed = self.workload in (workloads.rewrite, workloads.agent_turns)
        return {} if is_timed else {"speculation": "off"}

    def value_in(self, props: Json) -> Any:
        section, key = self.props_path.split(".")
        return props[section][key]


def _thread_counts(context: SweepContext) -> list[int]:
    """Decoding is bound by memory bandwidth, so fewer threads than cores can be faster."""
    if CPU not in context.props["runtime"]["target_device"].split(","):
        return []
    cores = context.cores
    counts = {cores, cores - 1, cores * 3 // 4, cores // 2}
    return sorted(counts - {0}, reverse=True)


def _chunk_sizes(context: SweepContext) -> list[int]:
    """Offloaded experts cross the bus once a chunk, and a split fills its pipeline as often."""
    return [1024, 2048, 4096] if context.is_offloaded or context.is_split else [128, 256, 512, 1024]


def _expert_cache_sizes(context: SweepContext) -> list[int | str]:
    """The cache has all spare memory, so it can grow only by the prefix cache's pages and slots."""
    if not context.is_offloaded:
        return []
    size = context.props["expert_cache"]["bytes"]
    kv_cache = sum(device["kv_cache_bytes"] for device in context.props["placement"]["devices"])
    larger = [size + kv_cache // 8, size + kv_cache]
    return ["auto", *larger] if context.has_sized_expert_cache else [*larger]


def _draft_budgets(context: SweepContext) -> list[int]:
    """Each draft token chooses experts of its own, so wide trees cost an offloaded model more."""
    if not context.props["speculative"]["enabled"]:
        return []
    return [4, 8, 22] if context.is_offloaded else [8, 16, 22, 32]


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
    return list(KV_TYPES) if context.allows_lossy and not is_exact else []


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


THREADS = Knob("threads", "runtime.threads", _thread_counts, workloads.decode)
CHUNK = Knob("chunk", "runtime.chunk", _chunk_sizes, workloads.prefill)
DRAFT_BUDGET = Knob("ddtree_budget", "speculative.ddtree_budget", _draft_budgets, workloads.rewrite)
PREFIX_BUDGET = Knob(
    "prefix_cache_budget", "prefix_cache.budget_bytes", _prefix_cache_budgets, workloads.revisit
)
KEY_TYPE = Knob("cache_type_k", "runtime.kv_cache_k", _key_types, workloads.deep_decode)
VALUE_TYPE = Knob("cache_type_v", "runtime.kv_cache_v", _value_types, workloads.deep_decode)
CONTEXT = Knob(
    "max_ctx",
    "default_generation_settings.n_ctx",
    _shorter_contexts,
    workloads.decode,
    NEARLY_FASTEST,
)
COMPRESSION = Knob(
    "prefill_compression", "pflash.mode", _compression_modes, workloads.long_prefill, NEARLY_FASTEST
)
EXPERT_CACHE = Knob(
    "expert_cache", "expert_cache.bytes", _expert_cache_sizes, workloads.agent_turns, is_size=True
)
LOSSY_KNOBS = (KEY_TYPE, VALUE_TYPE, CONTEXT)


def knobs_for(context: SweepContext) -> list[Knob]:
    """Returns the knobs in the order of their sweeps."""
    if context.is_offloaded:
        # The expert cache takes what the others leave, so its size is fixed only after them.
        rivals = CHUNK, *LOSSY_KNOBS, EXPERT_CACHE, DRAFT_BUDGET
        on_turns = [knob._replace(workload=workloads.agent_turns) for knob in rivals]
        return [*on_turns, THREADS, PREFIX_BUDGET, COMPRESSION]
    chunk = CHUNK._replace(workload=workloads.long_prefill) if context.is_split else CHUNK
    return [THREADS, chunk, DRAFT_BUDGET, PREFIX_BUDGET, *LOSSY_KNOBS, COMPRESSION]


def side_effect(before: Json, after: Json, changes: Json) -> str | None:
    """Says what a trial lost that its changes do not name: the plan makes room where it can."""
    for knob in LOSSY_KNOBS:
        old, new = knob.value_in(before), knob.value_in(after)
        if knob.setting not in changes and _merit(new) < _merit(old):
            return f"it changes {knob.setting} from {old} to {new}"
    return None


def _merit(value: int | str) -> int:
    """A longer context is the better one, and so is a finer type."""
    return value if isinstance(value, int) else -["f32", *KV_TYPES].index(value)
