"""Sweeps the moment of a signal over the life of the real command, as a terminal would send it."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from support.serving import COMMAND, wait_until

pytestmark = pytest.mark.slow

STEP_SECONDS = 0.06
EXIT_SECONDS = 25


def catches_sigterm_or_has_imported(pid):
    """Python's own start is beyond lucebox's reach, and is over when either of these holds."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    if int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1:
        return True
    return any("pydantic_core" in part.path for part in psutil.Process(pid).memory_maps())


def interrupted(arguments, seconds, signals):
    """Returns the command's status and its stderr."""
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: catches_sigterm_or_has_imported(process.pid))
            time.sleep(seconds)
            for number in signals:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
                time.sleep(0.003)
            _, log = process.communicate(timeout=EXIT_SECONDS)
        finally:
            process.kill()
    return process.returncode, log


@pytest.mark.parametrize(
    "signals",
    [[signal.SIGINT], [signal.SIGTERM], [signal.SIGTERM, *[signal.SIGINT] * 5]],
    ids=["Ctrl-C", "SIGTERM", "many"],
)
def test_the_daemon_ends_quietly_at_any_moment(tiny_model, tmp_path, signals):
    arguments = ["serve", tiny_model, "--port", 0, "--kv-cache-dir", tmp_path]
    seconds = 0
    times_ready = 0
    while times_ready < 3:
        status, log = interrupted(arguments, seconds, signals)
        assert status == 0 and "Traceback" not in log and "Error" not in log, (seconds, log)
        times_ready += "Listening on" in log
        seconds += STEP_SECONDS


@pytest.mark.parametrize("command", ["check", "bench", "models", "config show", "--help"])
def test_other_commands_end_quietly_at_any_moment(tiny_model, monkeypatch, command):
    monkeypatch.setenv("LUCEBOX_MODEL", str(tiny_model))
    seconds = 0
    status = 130
    while status in (130, -signal.SIGINT):
        status, log = interrupted(command.split(), seconds, [signal.SIGINT] * 2)
        assert "Traceback" not in log and "KeyboardInterrupt" not in log, (seconds, log)
        seconds += STEP_SECONDS
