"""/v1/loads tells a router how busy the daemon is, in the form that SGLang set and smg reads."""

from pydantic import NonNegativeFloat, NonNegativeInt
from typing_extensions import TypedDict

from lucebox.engine import PAGE_TOKENS
from lucebox.runtime.stats import SchedulerStats


class Load(TypedDict):
    """Tokens are counted in whole pages. Those that only the prefix cache holds are not used."""

    dp_rank: NonNegativeInt
    num_running_reqs: NonNegativeInt
    num_waiting_reqs: NonNegativeInt
    num_total_reqs: NonNegativeInt
    num_used_tokens: NonNegativeInt
    max_total_num_tokens: NonNegativeInt
    token_usage: NonNegativeFloat


class Loads(TypedDict):
    """The form has a load for each data-parallel rank, and a daemon is one rank."""

    dp_rank_count: NonNegativeInt
    loads: list[Load]


def loads(stats: SchedulerStats) -> Loads:
    kv_cache = stats.kv_cache
    load: Load = {
        "dp_rank": 0,
        "num_running_reqs": stats.running,
        "num_waiting_reqs": stats.waiting,
        "num_total_reqs": stats.running + stats.waiting,
        "num_used_tokens": kv_cache.running_pages * PAGE_TOKENS,
        "max_total_num_tokens": kv_cache.total_pages * PAGE_TOKENS,
        "token_usage": kv_cache.usage,
    }
    return {"dp_rank_count": 1, "loads": [load]}
