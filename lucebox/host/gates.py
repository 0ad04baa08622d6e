"""What faster settings must still get right."""

from dataclasses import replace
from typing import Any, NamedTuple

from lucebox.bench.client import Client
from lucebox.bench.snapshot import Outcome, run_suite
from lucebox.bench.suites import Setup

LONG_CONTEXT = "capability-long"


class Gate(NamedTuple):
    suite: str
    pass_mark: float  # the share of cases; at 0, the suite only has to finish
    options: dict[str, Any]

    def run(self, client: Client) -> Outcome:
        return run_suite(self.suite, replace(Setup(client, runs=1), **self.options))

    def is_passed(self, outcome: Outcome) -> bool:
        marked = (measure for measure in outcome.measures if measure.unit == "passed")
        return not outcome.error and all(measure.mean >= self.pass_mark for measure in marked)


_FIRST = {
    "capability": Gate("quiz", 0.8, {}),
    "agentic-tools": Gate("tools", 1, {}),
    "agentic-session": Gate("session", 1, {"turns": 6}),
    "http-frontiers": Gate("frontiers", 0, {"lengths": (512, 2048)}),
}
_SECOND = _FIRST | {
    "reasoning": Gate("reasoning", 0, {}),
    LONG_CONTEXT: Gate("needles", 1, {"lengths": (2048, 8192)}),
    "http-frontiers": Gate("frontiers", 0, {"lengths": (2048, 4096, 8192, 16384), "runs": 3}),
}
_THIRD = _SECOND | {
    "agentic-tools": Gate("tools", 1, {"runs": 5}),
    "agentic-session": Gate("session", 1, {"turns": 8, "runs": 2}),
    "http-frontiers": Gate("frontiers", 0, {"lengths": (512, 2048, 4096, 8192), "runs": 3}),
}
GATES = {1: _FIRST, 2: _SECOND, 3: _THIRD}
