"""Starts a temporary daemon with some settings changed, which never outlives its caller."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError
from lucebox.host.parent_death import with_parent_death_signal
from lucebox.host.temporary import TEMPORARY_SERVE
from lucebox.loader.use_counts import USE_COUNTS_FOLDER
from lucebox.settings import Settings
from lucebox.settings.schema import flag_for

POLL_SECONDS = 0.01
SHARED_CACHES = ("cuda", "quantized")  # These take long to make, and no traffic changes them.


@contextmanager
def fresh_daemon(
    settings: Settings,
    changes: Mapping[str, object],
    timeout: float,
) -> Iterator[Client]:
    argv = [*TEMPORARY_SERVE, *(f"{flag_for(name)}={value}" for name, value in changes.items())]
    with NamedTemporaryFile() as log, TemporaryDirectory() as scratch:
        argv.append(f"--cache-dir={_stand_in_for(settings.cache_dir, Path(scratch, 'cache'))}")
        if settings.kv_cache_dir:
            # In the user's folder, the test prompts would evict the user's conversations.
            argv.append(f"--kv-cache-dir={scratch}/kv")
        process = subprocess.Popen(
            with_parent_death_signal(argv),
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        )
        try:
            url = _wait_for_url(process, Path(log.name), timeout)
            yield Client(url, settings.plain("api_key"))
        finally:
            process.kill()
            process.wait()


def _stand_in_for(cache_dir: Path, folder: Path) -> Path:
    """Each trial starts from a copy of the experts' use counts, so the user's stay as they are."""
    folder.mkdir()
    for name in SHARED_CACHES:
        (folder / name).symlink_to(cache_dir / name)
        with suppress(OSError):  # The daemon says what it cannot write.
            (cache_dir / name).mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        shutil.copytree(cache_dir / USE_COUNTS_FOLDER, folder / USE_COUNTS_FOLDER)
    return folder


def _wait_for_url(process: "subprocess.Popen[bytes]", log: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while not (match := re.search(r"Listening on (\S+)\n", log.read_text())):
        if process.poll() is not None:
            last_line = log.read_text().strip().rpartition("\n")[2].removeprefix("lucebox: ")
            raise ServerError(last_line or f"the daemon ended with status {process.returncode}")
        if time.monotonic() > deadline:
            raise ServerError(f"the daemon was not ready in {timeout:.0f} s")
        time.sleep(POLL_SECONDS)
    return match[1]
