"""The correctness gates that faster settings must pass before `profile` saves them."""

from dataclasses import replace
from typing import Any, NamedTuple

from lucebox.bench.client import Client
from lucebox.bench.snapshot import SuiteResult, run_suite
from lucebox.bench.suites import SuiteConfig

LONG_CONTEXT_GATE = "capability-long"


class Gate(NamedTuple):
    suite: str
    min_pass_rate: float = 0  # At 0, the suite only has to finish.
    options: dict[str, Any] = {}  # These override the fields of `SuiteConfig`.

    def run(self, client: Client) -> SuiteResult:
        return run_suite(self.suite, replace(SuiteConfig(client, runs=1), **self.options))

    def accepts(self, result: SuiteResult) -> bool:
        if result.error:
            return False
        pass_rates = [each.mean for each in result.measures if each.unit == "passed"]
        return all(rate >= self.min_pass_rate for rate in pass_rates)


_LEVEL_1 = {
    "capability": Gate("quiz", min_pass_rate=0.8),
    "agentic-tools": Gate("tools", min_pass_rate=1),
    "agentic-session": Gate("session", min_pass_rate=1, options={"turns": 6}),
    "http-frontiers": Gate("frontiers", options={"lengths": (512, 2048)}),
}
# Level 2 adds long contexts, as it also tries the settings that lose precision.
_LEVEL_2 = _LEVEL_1 | {
    "reasoning": Gate("reasoning"),
    LONG_CONTEXT_GATE: Gate("needles", min_pass_rate=1, options={"lengths": (2048, 8192)}),
    "http-frontiers": Gate("frontiers", options={"lengths": (2048, 4096, 8192, 16384), "runs": 3}),
}
# Level 3 asks for more tool calls than level 2, but its timed prompts end at 8192 tokens.
_LEVEL_3 = _LEVEL_2 | {
    "agentic-tools": Gate("tools", min_pass_rate=1, options={"runs": 5}),
    "agentic-session": Gate("session", min_pass_rate=1, options={"turns": 8, "runs": 2}),
    "http-frontiers": Gate("frontiers", options={"lengths": (512, 2048, 4096, 8192), "runs": 3}),
}
GATES_BY_LEVEL = {1: _LEVEL_1, 2: _LEVEL_2, 3: _LEVEL_3}
