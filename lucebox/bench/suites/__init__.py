"""The suites that `benchmark` runs and `profile` uses as gates."""

from collections.abc import Callable

from lucebox.bench.suites import agent, code, compression, questions, speed
from lucebox.bench.suites.base import Measurements, SuiteConfig

__all__ = ["SUITES", "SuiteConfig"]

SUITES: dict[str, Callable[[SuiteConfig], Measurements]] = {
    "frontiers": speed.by_prompt_length,
    "concurrency": speed.concurrency,
    "agreement": speed.agreement,
    "quiz": questions.quiz,
    "reasoning": questions.reasoning,
    "needles": questions.needles,
    "code": code.code,
    "tools": agent.tools,
    "session": agent.session,
    "compressed-speed": compression.compressed_speed,
    "compressed-answers": compression.compressed_answers,
    "compressed-agent": compression.compressed_agent,
    "oversize": compression.oversize,
}
