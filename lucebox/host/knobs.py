"""The settings that `profile` sweeps, one row each, and how each is timed."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lucebox.bench.client import Client, Json, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.suites import Setup

PROMPTS = 5
REPLY_TOKENS = 256
SHORTEST_REPLY = 50
PREFILL_TOKENS = 1100  # more than the largest chunk that is tried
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


class Knob(NamedTuple):
    setting: str
    in_props: str  # where /props has its present value
    values: Callable[[Situation], list[Any]]
    workload: Workload
    # If set, the values are in order of preference, and the first with this share of the best
    # rate wins. Otherwise the fastest does.
    enough: float | None = None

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


KNOBS = [
    Knob("threads", "runtime.threads", _threads, decode),
    Knob("chunk", "runtime.chunk", lambda _: [128, 256, 512, 1024], prefill),
    Knob("max_ctx", "default_generation_settings.n_ctx", _contexts, decode, enough=0.85),
]
