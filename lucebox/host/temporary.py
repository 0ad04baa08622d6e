"""Serves a model for as long as one command needs it, out of sight."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import httpx

from lucebox.bench.waiting import get_progress, show_load
from lucebox.console import WARNING_PREFIX, warn
from lucebox.errors import LuceboxError
from lucebox.host.parent_death import with_parent_death_signal
from lucebox.settings import Settings
from lucebox.settings.per_model import configured_model

TEMPORARY_FLAGS = ("--host=127.0.0.1", "--port=0", "--runtime=native", "--temporary")
TEMPORARY_SERVE = (sys.executable, "-P", "-m", "lucebox", "serve", *TEMPORARY_FLAGS)
CLOSING_SECONDS = 5  # The daemon gets this long for the disk cache's last writes.


@contextmanager
def temporary_server(model: str) -> Iterator[str]:
    """Downloads and loads the model, shows how far that is, and yields the server's URL."""
    with (
        TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            with_parent_death_signal([*TEMPORARY_SERVE, "--", model]),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C stops a reply, and must not reach the daemon.
        ) as process,
    ):
        try:
            yield _wait_until_ready(process, log)
        finally:
            _stop(process)


def under_own_name(settings: Settings) -> Settings:
    """`model_name` is meant for the configured model. Another would hide that one behind it."""
    from lucebox.inventory.tables import Tables  # Only the server needs this slow import.

    typed = settings.model
    if not typed or settings.model_name in (None, typed):
        return settings
    configured = configured_model(settings)
    if configured and Tables(settings).are_same(typed, configured):
        return settings
    return settings.model_copy(update={"model_name": None})


def _wait_until_ready(process: "subprocess.Popen[str]", log: IO[str]) -> str:
    assert process.stdout
    url = process.stdout.readline().strip()
    is_ready = bool(url) and _follow_load(url)
    if not is_ready:
        with suppress(subprocess.TimeoutExpired):
            process.wait(CLOSING_SECONDS)  # The cause is the last thing that it prints.

    log.seek(0)
    cause = None
    for line in log.read().splitlines():
        if line.startswith(WARNING_PREFIX):
            warn(line.removeprefix(WARNING_PREFIX))
        else:
            cause = line.removeprefix("lucebox: ")
    if is_ready:
        return url
    if (status := process.poll()) and status < 0:
        cause = f"the server was ended by {signal.Signals(-status).name} while it loaded the model"
    raise LuceboxError(cause or "the server ended before it had loaded the model")


def _follow_load(url: str) -> bool:
    with httpx.Client(base_url=url, trust_env=False) as http, suppress(LuceboxError):
        poll = partial(get_progress, http, url)
        show_load(poll(), poll)
        return True
    return False


def _stop(process: "subprocess.Popen[str]") -> None:
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(CLOSING_SECONDS)
    finally:
        process.kill()
