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
LOG_TAIL_LINES = 60  # that the report keeps of a stage that went wrong


class FailedError(Exception):
    """Something is wrong, and the message says what."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output  # of the command that failed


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
    def is_wrong(self) -> bool:
        return self.status not in ("passed", "skipped")


class Run:
    """What a stage works with."""

    def __init__(self, log: Path, limit: float, environment: Mapping[str, str]) -> None:
        self.results: dict[str, Any] = {}  # for the report
        self.notes: list[str] = []  # for the table
        self.problems: list[str] = []
        self._log, self._environment = log, environment
        self._deadline = time.monotonic() + limit

    def command(self, *words: str | Path, **variables: str | Path) -> str:
        """Returns what it printed, which is also in the log as it comes."""
        with self._log.open("a") as log:
            print("$", shlex.join(map(str, words)), file=log, flush=True)
            start = log.tell()
            status = self._wait_for(words, variables, log)
        output = self._log.read_bytes()[start:].decode(errors="replace")
        if status:
            last_line = output.strip().rpartition("\n")[2]
            ending = f"died of signal {-status}" if status < 0 else f"exited with {status}"
            raise FailedError(last_line or f"{Path(words[0]).name} {ending}", output)
        return output

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A failure in here fails the stage, but its other parts still run."""
        try:
            yield
        except FailedError as error:
            self.problems.append(f"{name}: {error}")

    def _wait_for(
        self, words: tuple[str | Path, ...], variables: Mapping[str, str | Path], log: IO[str]
    ) -> int:
        try:
            process = subprocess.Popen(
                words,
                cwd=ROOT,
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise FailedError(f"cannot run {words[0]}: {error.strerror}") from None
        try:
            return process.wait(max(0, self._deadline - time.monotonic()))
        finally:
            # With its children, which would hold the GPU during the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_stage(
    name: str, work: Callable[[Run], None], log: Path, limit: float, environment: Mapping[str, str]
) -> Outcome:
    log.write_text("")
    run, began = Run(log, limit, environment), time.monotonic()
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
    except Exception as error:  # a fault of the check itself must not cost the other stages
        with log.open("a") as file:
            traceback.print_exc(file=file)
        run.problems.append(repr(error))
    if run.problems and status != "timed out":
        status = "failed"
    summary, seconds = "; ".join(run.problems + run.notes), round(time.monotonic() - began, 1)
    outcome = Outcome(name, status, summary, seconds, limit, run.results)
    if outcome.is_wrong:
        outcome.log_tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
    return outcome
