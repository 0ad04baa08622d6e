"""Runs one stage: its commands share a log and a time limit, and a failure ends only that stage."""

import os
import shlex
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from gpu_check import ROOT

Status = Literal["passed", "skipped", "failed", "timed out", "blocked"]
LOG_TAIL_LINES = 60  # The report keeps this much of the log of a stage that failed.


class FailedError(Exception):
    """A command failed, or a result is wrong. `output` is what the command printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class SkippedError(Exception):
    """The host lacks an optional tool."""


@dataclass
class Outcome:
    name: str
    status: Status
    summary: str
    seconds: float = 0
    limit_seconds: float = 0
    results: dict[str, Any] = field(default_factory=dict)
    log_tail: list[str] = field(default_factory=list)

    @property
    def is_failure(self) -> bool:
        return self.status not in ("passed", "skipped")


class StageRun:
    """Runs a stage's commands, and collects its results for the report and notes for the table."""

    def __init__(self, log: Path, limit: float, environment: Mapping[str, str]) -> None:
        self.results: dict[str, Any] = {}
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._log = log
        self._environment = environment
        self._deadline = time.monotonic() + limit

    def command(self, *argv: str | Path, **variables: str | Path) -> str:
        """Runs a command with these variables, logs its output as it comes, and returns that."""
        with self._log.open("a") as log:
            print("$", shlex.join(map(str, argv)), file=log, flush=True)
            start = log.tell()
            status = self._wait_for(argv, variables, log)
        output = self._log.read_bytes()[start:].decode(errors="replace")
        if status:
            last_line = output.strip().rpartition("\n")[2]
            ending = f"died of signal {-status}" if status < 0 else f"exited with {status}"
            raise FailedError(last_line or f"{Path(argv[0]).name} {ending}", output)
        return output

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A failure in this block fails the stage, but its other parts still run."""
        try:
            yield
        except FailedError as error:
            self.problems.append(f"{name}: {error}")

    def _wait_for(
        self, argv: tuple[str | Path, ...], variables: Mapping[str, str | Path], log: IO[str]
    ) -> int:
        try:
            process = subprocess.Popen(
                argv,
                cwd=ROOT,
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise FailedError(f"cannot run {argv[0]}: {error.strerror}") from None
        try:
            return process.wait(max(0, self._deadline - time.monotonic()))
        finally:
            # The whole group is killed, since a child would hold the GPU during the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_stage(
    name: str,
    work: Callable[[StageRun], None],
    log: Path,
    limit: float,
    environment: Mapping[str, str],
) -> Outcome:
    log.write_text("")
    run = StageRun(log, limit, environment)
    started_at = time.monotonic()
    status: Status = "passed"
    try:
        work(run)
    except SkippedError as reason:
        status = "skipped"
        run.notes.append(str(reason))
    except FailedError as error:
        run.problems.append(str(error))
    except subprocess.TimeoutExpired:
        status = "timed out"
        run.problems.append(f"stopped after {limit:.0f} s")
    except Exception as error:  # A fault of the check itself must not stop the other stages.
        with log.open("a") as file:
            traceback.print_exc(file=file)
        run.problems.append(repr(error))
    if run.problems and status != "timed out":
        status = "failed"
    summary = "; ".join(run.problems + run.notes)
    seconds = round(time.monotonic() - started_at, 1)
    outcome = Outcome(name, status, summary, seconds, limit, run.results)
    if outcome.is_failure:
        outcome.log_tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
    return outcome
