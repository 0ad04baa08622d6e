"""Presents the results as a table for the terminal, and as a JSON file that can be shared."""

import json
import os
import platform
import subprocess
import textwrap
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpu_check import ROOT
from gpu_check.running import Outcome

FORMAT = 1
SUMMARY_COLUMNS = 150


def write_report(path: Path, gpu: str, planned: list[str], outcomes: list[Outcome]) -> None:
    """The check calls this after each stage, so that an interrupted run still leaves a report."""
    unfinished = planned[len(outcomes) :]
    report = {
        "format": FORMAT,
        "ok": not unfinished and not any(outcome.is_failure for outcome in outcomes),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _commit(),
        "gpu": gpu,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "stages": [_without_paths(asdict(outcome)) for outcome in outcomes],
        "unfinished": unfinished,
    }
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def table(outcomes: list[Outcome]) -> str:
    return "\n".join(
        f"{outcome.name:10} {outcome.status:9} {outcome.seconds:4.0f} s  "
        + textwrap.shorten(outcome.summary, SUMMARY_COLUMNS, placeholder=" ...")
        for outcome in outcomes
    )


def _without_paths(value: Any) -> Any:
    """Shortens the paths of the checkout and of the home folder, which name the user."""
    if isinstance(value, dict):
        return {key: _without_paths(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_paths(member) for member in value]
    if isinstance(value, str):
        for folder, short in ((ROOT, "."), (Path.home(), "~")):
            if folder != Path(os.sep):
                value = value.replace(str(folder), short)
    return value


def _commit() -> str | None:
    """Returns None in a copy of the working tree that has no history."""
    with suppress(OSError, subprocess.CalledProcessError):
        argv = ["git", "describe", "--always", "--dirty"]
        described = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True)
        return described.stdout.strip()
    return None
