"""Tunes one knob at a time, each value on a fresh daemon, and saves what is better and sound."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from pydantic import BaseModel

from lucebox import machine
from lucebox.bench.client import Client, Json, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.snapshot import Outcome
from lucebox.console import console
from lucebox.files import write_result
from lucebox.host.gates import GATES, LONG_CONTEXT
from lucebox.host.knobs import KNOBS, Knob, Situation, timed
from lucebox.host.trial import fresh_daemon
from lucebox.loader.sources import fetch_scorer
from lucebox.settings import Settings, config_path
from lucebox.settings.config_file import ConfigFile, autotune_record

READY_SECONDS = 180
FIRST_READY_SECONDS = 3600  # it may have to quantise the weights

Status = Literal["passed", "failed", "model limit"]
Changes = dict[str, Any]
Starter = Callable[[Settings, Changes, float], AbstractContextManager[Client]]


class Cell(BaseModel):
    changes: Changes
    rate: Measure | None = None
    error: str | None = None


class Verdict(BaseModel):
    changes: Changes
    gate: str
    status: Status
    outcome: Outcome


class Report(BaseModel):
    format: Literal[1] = 1
    level: int
    props: Json = {}
    cells: list[Cell] = []
    verdicts: list[Verdict] = []
    winner: Cell | None = None

    @property
    def was_blocked(self) -> bool:
        return bool(self.verdicts) and not self.winner


class Profiler:
    def __init__(
        self, settings: Settings, level: int, seconds: float, start: Starter = fresh_daemon
    ) -> None:
        self._settings = settings
        self._start = start
        self._began = time.monotonic()
        self._seconds = seconds
        self._gates = GATES[level]
        self._at_present: dict[str, Outcome] = {}
        self.report = Report(level=level)

    def run(self) -> Report:
        if self._settings.prefill_drafter and self.report.level > 1:
            fetch_scorer(self._settings)  # now, or a trial would spend its time on that
        with self._start(self._settings, {}, FIRST_READY_SECONDS) as client:
            self.report.props = client.props or {}
        cores, has_scorer = machine.usable_cores(), bool(self._settings.prefill_drafter)
        situation = Situation(self.report.props, cores, self.report.level, has_scorer)
        gains: list[Cell] = []  # each builds on the one before
        for knob in KNOBS:
            if self._settings.source(knob.setting) == "environment":
                self._say(f"{knob.setting} is set by the environment, so it is left alone")
            elif gain := self._sweep(knob, situation, gains[-1].changes if gains else {}):
                gains.append(gain)
        self.report.winner = next((c for c in reversed(gains) if self._is_sound(c.changes)), None)
        return self.report

    def save(self) -> None:
        path = self._settings.models / ".lucebox" / "bench-report.json"
        write_result(path, self.report.model_dump_json(indent=1))
        self._say(f"the report is {path}")
        if (winner := self.report.winner) and winner.rate:
            record = {
                "winner": _label(winner.changes),
                "timed_on": winner.rate.metric,
                "mean_tps": round(winner.rate.mean, 1),
                "report_path": str(path),
            }
            ConfigFile(config_path()).save(
                winner.changes,
                {"autotune": autotune_record("benchmark"), "benchmark": record},
                dict.fromkeys(winner.changes, "measured by `lucebox profile`"),
            )

    def _sweep(self, knob: Knob, situation: Situation, base: Changes) -> Cell | None:
        values = [value for value in knob.values(situation) if value != knob.present(situation)]
        if not values or not self._has_time(knob.setting):
            return None
        present = self._measure(knob, base)
        if not present.rate:
            return None
        cells = [
            self._measure(knob, base | {knob.setting: value}, present.rate)
            for value in values
            if self._has_time(f"{knob.setting} = {value}")
        ]
        rated = [(cell, cell.rate) for cell in (present, *cells) if cell.rate]
        floor = max(rate.mean for _, rate in rated) * (knob.enough or 1)
        best, rate = next((cell, rate) for cell, rate in rated if rate.mean >= floor)
        if not rate.beats(present.rate):
            return None
        # A machine's speed drifts, which the samples of one daemon cannot show.
        again = self._measure(knob, base).rate
        return best if again and rate.beats(again) else None

    def _measure(self, knob: Knob, changes: Changes, to_beat: Measure | None = None) -> Cell:
        cell = Cell(changes=changes)
        try:
            with self._start(self._settings, changes | knob.held, READY_SECONDS) as client:
                cell.rate = timed(knob.workload, client, to_beat)
        except ServerError as error:
            cell.error = str(error)
        self.report.cells.append(cell)
        self._say(f"{_label(changes)}: {knob.workload.__name__} {cell.rate or cell.error}")
        return cell

    def _is_sound(self, changes: Changes) -> bool:
        outcomes = self._run_gates(changes, list(self._gates))
        failed = [name for name, o in outcomes.items() if not self._gates[name].is_passed(o)]
        if unknown := [name for name in failed if name not in self._at_present]:
            self._at_present |= self._run_gates({}, unknown)
        verdicts = [
            Verdict(changes=changes, gate=name, status=self._status(name, o, changes), outcome=o)
            for name, o in outcomes.items()
        ]
        for verdict in verdicts:
            self._say(f"gate {verdict.gate}: {verdict.status}")
        self.report.verdicts += verdicts
        return all(verdict.status != "failed" for verdict in verdicts)

    def _status(self, name: str, outcome: Outcome, changes: Changes) -> Status:
        if self._gates[name].is_passed(outcome):
            return "passed"
        if name == LONG_CONTEXT and "prefill_compression" in changes:
            return "failed"  # a model's own misses would hide what compression loses
        present = self._at_present[name]
        is_worse = self._gates[name].is_passed(present) or (outcome.error and not present.error)
        return "failed" if is_worse else "model limit"

    def _run_gates(self, changes: Changes, names: list[str]) -> dict[str, Outcome]:
        self._say(f"{_label(changes)}: trying {', '.join(names)}")
        with self._start(self._settings, changes, READY_SECONDS) as client:
            return {name: self._gates[name].run(client) for name in names}

    def _has_time(self, what: str) -> bool:
        if not (has_time := time.monotonic() - self._began < self._seconds):
            self._say(f"{what}: skipped, the time is up")
        return has_time

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        console.print(f"{minutes:3}:{seconds:02}  {text}")


def _label(changes: Changes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in changes.items()) or "present settings"
