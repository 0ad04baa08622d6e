"""The check's results: a table for the terminal, and a JSON file that can be sent to others."""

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
    """It is written after each stage, so that a check that is cut off still leaves one."""
    unfinished = planned[len(outcomes) :]
    report = {
        "format": FORMAT,
        "ok": not unfinished and not any(outcome.is_wrong for outcome in outcomes),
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
    """Logs name the checkout and the home folder, and with them the user."""
    if isinstance(value, dict):
        return {key: _without_paths(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    if isinstance(value, str):
        for folder, short in ((ROOT, "."), (Path.home(), "~")):
            if folder != Path(os.sep):
                value = value.replace(str(folder), short)
    return value


def _commit() -> str | None:
    """A copy of the working tree may have no history."""
    with suppress(OSError, subprocess.CalledProcessError):
        words = ["git", "describe", "--always", "--dirty"]
        described = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
        return described.stdout.strip()
    return None
