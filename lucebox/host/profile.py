"""Tunes one setting at a time, each value on a fresh daemon, and saves what passes the gates."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from pydantic import BaseModel

from lucebox import machine
from lucebox.bench.client import Client
from lucebox.bench.connection import Json, ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.snapshot import SuiteResult
from lucebox.console import console
from lucebox.errors import LuceboxError
from lucebox.files import write_result
from lucebox.host.gates import GATES_BY_LEVEL, LONG_CONTEXT_GATE
from lucebox.host.knobs import EXPERT_CACHE, Knob, SweepContext, knobs_for, side_effect
from lucebox.host.trial import fresh_daemon
from lucebox.host.workloads import time_workload
from lucebox.loader.fetch import fetch
from lucebox.loader.find import find_model
from lucebox.loader.judge import plain_graph
from lucebox.loader.precision import is_latent
from lucebox.server.daemon import listen
from lucebox.settings import Settings, config_path
from lucebox.settings.config_editor import ConfigEditor, autotune_record
from lucebox.settings.config_file import ConfigFile
from lucebox.settings.scopes import INHERITED_UNLESS_FITTED

START_TIMEOUT_SECONDS = 180
FIRST_START_TIMEOUT_SECONDS = 3600  # The first daemon may have to quantise the weights.
REASON = "measured by `lucebox profile`"
FITTED_SETTINGS = (EXPERT_CACHE.setting, *INHERITED_UNLESS_FITTED)

GateStatus = Literal["passed", "failed", "model limit"]
Changes = dict[str, Any]
StartDaemon = Callable[[Settings, Changes, float], AbstractContextManager[Client]]


class Trial(BaseModel):
    """One daemon with these changes to the settings, timed on one workload."""

    changes: Changes
    rate: Measurement | None = None
    error: str | None = None


class GateResult(BaseModel):
    changes: Changes
    gate: str
    status: GateStatus
    outcome: SuiteResult


class ProfileReport(BaseModel):
    """The fields are the stored JSON format of bench-report.json."""

    format: Literal[1] = 1
    level: int
    props: Json = {}
    cells: list[Trial] = []
    verdicts: list[GateResult] = []
    winner: Trial | None = None

    @property
    def was_blocked(self) -> bool:
        """Returns whether there were faster settings, and none of them passed the gates."""
        return bool(self.verdicts) and not self.winner


def run_profile(settings: Settings, level: int, minutes: float) -> Changes:
    """Writes the report, saves any faster settings to config.toml, and returns them."""
    try:
        listen(settings.host, settings.port).close()
    except LuceboxError as error:
        raise LuceboxError(f"{error}. A running server would spoil the timing: stop it") from None
    # Downloads come first, so that they do not use up the time budget.
    compression = "auto" if settings.prefill_drafter and level > 1 else "off"
    fetch(settings.model_copy(update={"prefill_compression": compression}))

    graph = plain_graph(find_model(settings), settings).graph
    profiler = Profiler(settings, level, 60 * minutes, has_latent_cache=is_latent(graph))
    report = profiler.run()
    profiler.save()
    if report.was_blocked:
        raise LuceboxError("the faster settings failed their gates, so config.toml is untouched")
    return report.winner.changes if report.winner else {}


class Profiler:
    def __init__(
        self,
        settings: Settings,
        level: int,
        budget_seconds: float,
        start_daemon: StartDaemon = fresh_daemon,
        *,
        has_latent_cache: bool = False,
    ) -> None:
        self._has_latent_cache = has_latent_cache
        self._settings = settings
        self._start_daemon = start_daemon
        self._started_at = time.monotonic()
        self._budget_seconds = budget_seconds
        self._gates = GATES_BY_LEVEL[level]
        self._baseline_results: dict[str, SuiteResult] = {}  # of gates, with no setting changed
        self.report = ProfileReport(level=level)

    def run(self) -> ProfileReport:
        self.report.props = self._props_with({})
        context = SweepContext(
            props=self.report.props,
            cores=machine.usable_cores(),
            level=self.report.level,
            has_scorer=bool(self._settings.prefill_drafter),
            has_latent_cache=self._has_latent_cache,
            has_sized_expert_cache=self._settings.expert_cache != "auto",
        )
        improvements: list[Trial] = []  # Each includes the changes of the one before.
        for knob in knobs_for(context):
            if self._settings.source(knob.setting) == "environment":
                self._log(f"{knob.setting} is set by the environment, so it is left alone")
                continue
            changes_so_far = improvements[-1].changes if improvements else {}
            if improvement := self._sweep(knob, context, changes_so_far):
                improvements.append(improvement)
                if context.is_offloaded:  # The change has given the expert cache another size.
                    context = context._replace(props=self._props_with(improvement.changes))
        for trial in reversed(improvements):
            if self._passes_gates(trial.changes):
                self.report.winner = trial
                break
        return self.report

    def save(self) -> None:
        path = self._settings.models / ".lucebox" / "bench-report.json"
        write_result(path, self.report.model_dump_json(indent=1))
        self._log(f"the report is {path}")
        winner = self.report.winner
        if not winner or not winner.rate:
            return
        record = {
            "winner": _label(winner.changes),
            "timed_on": winner.rate.metric,
            "mean_tps": round(winner.rate.mean, 1),
            "report_path": str(path),
        }
        editor = ConfigEditor(ConfigFile(config_path()))
        for name, value in winner.changes.items():
            if table := self._settings.provenance.table_holding(name):
                editor.set_for_model(table, name, value, REASON)
                continue
            editor.set(name, value, REASON)
            if name in FITTED_SETTINGS:
                editor.mark_fitted(name, value)
        editor.set_record("autotune", autotune_record("benchmark"))
        editor.set_record("benchmark", record)
        editor.save()

    def _props_with(self, changes: Changes) -> Json:
        with self._start_daemon(self._settings, changes, FIRST_START_TIMEOUT_SECONDS) as client:
            return client.props or {}

    def _sweep(self, knob: Knob, context: SweepContext, base: Changes) -> Trial | None:
        """Returns the trial of the knob's best value, if that clearly beats the current one."""
        current = knob.value_in(context.props)
        values = [value for value in knob.candidates(context) if value != current]
        if not values or not self._has_time_for(knob.setting):
            return None
        baseline = self._run_trial(knob, context, base)
        if not baseline.rate:
            return None
        trials = [baseline]
        for value in values:
            if self._has_time_for(f"{knob.setting} = {value}"):
                changes = base | {knob.setting: value}
                trials.append(self._run_trial(knob, context, changes, baseline.rate))

        best = _preferred(trials, knob.min_rate_share)
        if not best.rate or not best.rate.beats(baseline.rate):
            return None
        # A machine's speed drifts, which the samples of one daemon cannot show.
        recheck = self._run_trial(knob, context, base)
        return best if recheck.rate and best.rate.beats(recheck.rate) else None

    def _run_trial(
        self,
        knob: Knob,
        context: SweepContext,
        changes: Changes,
        baseline: Measurement | None = None,
    ) -> Trial:
        trial = Trial(changes=changes)
        overrides = changes | knob.fixed_settings
        try:
            with self._start_daemon(self._settings, overrides, START_TIMEOUT_SECONDS) as client:
                props = client.props or {}
                if knob.is_size and isinstance(changes.get(knob.setting), int):
                    trial.changes[knob.setting] = knob.value_in(props)
                if baseline and context.is_offloaded:
                    trial.error = side_effect(context.props, props, changes)
                if not trial.error:
                    trial.rate = time_workload(knob.workload, client, baseline)
        except ServerError as error:
            trial.error = str(error)
        self.report.cells.append(trial)
        self._log(f"{_label(trial.changes)}: {knob.workload.__name__} {trial.rate or trial.error}")
        return trial

    def _passes_gates(self, changes: Changes) -> bool:
        results = self._run_gates(changes, list(self._gates))
        failed = [name for name, gate in self._gates.items() if not gate.accepts(results[name])]
        without_baseline = [name for name in failed if name not in self._baseline_results]
        if without_baseline:
            self._baseline_results |= self._run_gates({}, without_baseline)
        statuses = []
        for name, result in results.items():
            status = self._gate_status(name, result, changes)
            statuses.append(status)
            self._log(f"gate {name}: {status}")
            verdict = GateResult(changes=changes, gate=name, status=status, outcome=result)
            self.report.verdicts.append(verdict)
        return "failed" not in statuses

    def _gate_status(self, name: str, result: SuiteResult, changes: Changes) -> GateStatus:
        """A gate that the current settings fail too is the model's limit, and does not block."""
        gate = self._gates[name]
        if gate.accepts(result):
            return "passed"
        if name == LONG_CONTEXT_GATE and "prefill_compression" in changes:
            return "failed"  # The model's own misses would hide what compression loses.
        baseline = self._baseline_results[name]
        if gate.accepts(baseline) or (result.error and not baseline.error):
            return "failed"
        return "model limit"

    def _run_gates(self, changes: Changes, names: list[str]) -> dict[str, SuiteResult]:
        self._log(f"{_label(changes)}: trying {', '.join(names)}")
        with self._start_daemon(self._settings, changes, START_TIMEOUT_SECONDS) as client:
            return {name: self._gates[name].run(client) for name in names}

    def _has_time_for(self, what: str) -> bool:
        if time.monotonic() - self._started_at < self._budget_seconds:
            return True
        self._log(f"{what}: skipped, the time is up")
        return False

    def _log(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started_at), 60)
        console.print(f"{minutes:3}:{seconds:02}  {text}")


def _preferred(trials: list[Trial], min_rate_share: float) -> Trial:
    """Returns the first trial that reaches this share of the best rate."""
    best_rate = max(trial.rate.mean for trial in trials if trial.rate)
    floor = best_rate * min_rate_share
    return next(trial for trial in trials if trial.rate and trial.rate.mean >= floor)


def _label(changes: Changes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in changes.items()) or "present settings"
