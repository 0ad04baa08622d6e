"""The settings that `profile` sweeps, one row each, and how each is timed."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from lucebox.bench.client import Client, Json, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.suites import Setup
from lucebox.engine import PAGE_TOKENS

PROMPTS = 5
REPLY_TOKENS = 256
SHORTEST_REPLY = 50
PREFILL_TOKENS = 1100  # more than the largest chunk that is tried
CONVERSATIONS = 4
CELL_SECONDS = 240
HOPELESS = 0.7  # of the rate to beat; such a cell is not measured further
CONTEXTS = (32768, 65536, 98304, 114688, 131072)

Workload = Callable[[Setup, int], float]  # tokens a second, on one prompt


def decode(setup: Setup, index: int) -> float:
    answer = setup.client.ask(setup.prose.story_prompt(0, index), REPLY_TOKENS, ignore_eos=True)
    if answer.tokens < SHORTEST_REPLY:
        raise ServerError(f"a reply had only {answer.tokens} tokens")
    return answer.decode_rate


def prefill(setup: Setup, index: int) -> float:
    answer = setup.client.ask(setup.prose.story_prompt(setup.fitting_lengths()[0], index), 1)
    return answer.prompt_tokens / answer.first_seconds


def long_prefill(setup: Setup, index: int) -> float:
    """No longer than the long-context gate's prompts, so that it tries whatever gains here."""
    return prefill(replace(setup, lengths=(4096,)), index)


def deep_decode(setup: Setup, index: int) -> float:
    log = _log(replace(setup, lengths=(4096,)), 0)
    return setup.client.ask(f"{log}\n\nWrite story {index}.", 64, ignore_eos=True).decode_rate


def rewrite(setup: Setup, index: int) -> float:
    """As when an agent edits a file."""
    prompt = f"Copy this text exactly:\n\n{' '.join(setup.prose.of_length(160, index))}"
    return setup.client.ask(prompt, 96, ignore_eos=True).decode_rate


def revisit(setup: Setup, index: int) -> float:
    """The prompt rate of conversations that take turns, once each has had one."""
    logs = [_log(setup, seed) for seed in range(CONVERSATIONS)]
    answers = [setup.client.ask(f"{log} Turn {index}.", 1) for log in logs * (1 if index else 2)]
    last = answers[-CONVERSATIONS:]
    return sum(a.prompt_tokens for a in last) / sum(a.first_seconds for a in last)


def _log(setup: Setup, seed: int) -> str:
    return " ".join(setup.prose.of_length(setup.fitting_lengths()[0], seed))


def timed(workload: Workload, client: Client, to_beat: Measure | None = None) -> Measure:
    setup, deadline = Setup(client, lengths=(PREFILL_TOKENS,)), time.monotonic() + CELL_SECONDS
    rates: list[float] = []
    while len(rates) < PROMPTS and (len(rates) < 2 or time.monotonic() < deadline):
        rates.append(workload(setup, len(rates)))
        if to_beat and max(rates) < HOPELESS * to_beat.mean:
            break
    return Measure(metric=workload.__name__, case="", unit="tokens/s", samples=rates)


class Situation(NamedTuple):
    props: Json  # at the present settings
    cores: int
    level: int
    has_scorer: bool = False


class Knob(NamedTuple):
    setting: str
    in_props: str  # where /props has its present value
    values: Callable[[Situation], list[Any]]
    workload: Workload
    # If set, the values are in order of preference, and the first with this share of the best
    # rate wins. Otherwise the fastest does.
    enough: float | None = None

    @property
    def held(self) -> dict[str, str]:
        """What speculation gains varies by reply, which would drown any other difference."""
        return {} if self.workload is rewrite else {"speculation": "off"}

    def present(self, situation: Situation) -> Any:
        section, key = self.in_props.split(".")
        return situation.props[section][key]


def _threads(now: Situation) -> list[int]:
    """Decoding is bound by memory, so fewer threads than cores can be faster."""
    counts = {now.cores, now.cores - 1, now.cores * 3 // 4, now.cores // 2}
    return sorted(counts - {0}, reverse=True)


def _contexts(now: Situation) -> list[int]:
    present = now.props["default_generation_settings"]["n_ctx"]
    return [size for size in reversed(CONTEXTS) if size < present and now.level > 1]


def _draft_budgets(now: Situation) -> list[int]:
    return [8, 16, 22, 32] if now.props["speculative"]["enabled"] else []


def _cache_sizes(now: Situation) -> list[int]:
    """More can only help, so it is tried only where the workload would not fit as it is."""
    cache = now.props["prefix_cache"]
    is_tight = 0 < cache["capacity"] * PAGE_TOKENS < 2 * CONVERSATIONS * PREFILL_TOKENS
    return [4 * cache["budget_bytes"]] if is_tight else []


def _cache_types(now: Situation) -> list[str]:
    """These change the output, and only the higher levels have a gate for long contexts."""
    return ["f16", "q8_0", "q4_0", "tq3_0"] if now.level > 1 else []


def _compression_modes(now: Situation) -> list[str]:
    """Lossy too. Naming a scorer is the user's consent to try it."""
    is_open = now.has_scorer and now.level > 1 and now.props["pflash"]["mode"] != "always"
    return ["auto", "always"] if is_open else []


KNOBS = [
    Knob("threads", "runtime.threads", _threads, decode),
    Knob("chunk", "runtime.chunk", lambda _: [128, 256, 512, 1024], prefill),
    Knob("ddtree_budget", "speculative.ddtree_budget", _draft_budgets, rewrite),
    Knob("prefix_cache_budget", "prefix_cache.budget_bytes", _cache_sizes, revisit),
    Knob("cache_type_k", "runtime.kv_cache_k", _cache_types, deep_decode),
    Knob("cache_type_v", "runtime.kv_cache_v", _cache_types, deep_decode),
    Knob("max_ctx", "default_generation_settings.n_ctx", _contexts, decode, enough=0.85),
    Knob("prefill_compression", "pflash.mode", _compression_modes, long_prefill, enough=0.85),
]
