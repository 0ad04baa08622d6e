"""A fresh daemon with some settings changed, which never outlives its caller."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from lucebox.bench.client import Client, ServerError
from lucebox.host.leash import leashed
from lucebox.settings import Settings


@contextmanager
def fresh_daemon(
    settings: Settings, changes: Mapping[str, object], patience: float
) -> Iterator[Client]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in changes.items()]
    command = [sys.executable, "-m", "lucebox", "serve", "--host=127.0.0.1", "--port=0"]
    with NamedTemporaryFile() as log, TemporaryDirectory() as scratch:
        if settings.kv_cache_dir:  # where test prompts would push out the user's conversations
            flags.append(f"--kv-cache-dir={scratch}")
        process = subprocess.Popen(
            leashed(*command, "--runtime=native", *flags), stderr=log, start_new_session=True
        )
        try:
            yield Client(_address(process, Path(log.name), patience), settings.plain("api_key"))
        finally:
            process.kill()
            process.wait()


def _address(process: "subprocess.Popen[bytes]", log: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    while not (match := re.search(r"Listening on (\S+)\n", log.read_text())):
        if process.poll() is not None:
            last = log.read_text().strip().rpartition("\n")[2].removeprefix("lucebox: ")
            raise ServerError(last or f"the daemon ended with status {process.returncode}")
        if time.monotonic() > deadline:
            raise ServerError(f"the daemon was not ready in {patience:.0f} s")
        time.sleep(0.01)
    return match[1]
