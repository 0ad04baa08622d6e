"""Measures how a short request, /health and memory fare beside each heavy client.

python benchmarks/admission.py [MODEL] [--only WORDS]

Each client gets a new daemon, with 8 GB of address space, 1024 files and a context of 1024. It
sends again and again, while the probes take turns. This exits 1 if a figure misses its bound.
"""

import argparse
import http.client
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from heavy_clients import CHAT, REFUSED, SERVED, Address, HeavyClient, chat

ADDRESS_SPACE_BYTES = 8 << 30
OPEN_FILES = 1024
LOAD_SECONDS = 5
PROBES_ALONE = 15
LONGEST_PAUSE_SECONDS = 0.05  # Random pauses keep the probes out of step with the load.

MAX_HEALTH_SECONDS = 0.2
MAX_SLOWDOWN = 3
MAX_GROWTH_MB = 300


class Daemon(NamedTuple):
    address: Address
    pid: int

    def megabytes(self, field: str) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def seconds_for(self, path: str, body: bytes | None = None) -> float:
        time.sleep(random.uniform(0, LONGEST_PAUSE_SECONDS))
        began = time.perf_counter()
        with closing(http.client.HTTPConnection(*self.address)) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            content = response.read()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{path} answered {response.status}: {content!r}")
        return time.perf_counter() - began


class Result(NamedTuple):
    statuses: set[int | None]
    worst_health: float
    median_slowdown: float
    worst_slowdown: float
    growth_mb: float


def set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))


@contextmanager
def started(model: str) -> Iterator[Daemon]:
    command = [sys.executable, "-m", "lucebox", "serve", model, "--max-ctx", "1024", "--port", "0"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, preexec_fn=set_limits) as process,
    ):
        output = Path(log.name).read_text
        try:
            while not (match := re.search(r"Listening on http://(\S+):(\d+)\n", output())):
                if process.poll() is not None:
                    sys.exit(output())
                time.sleep(0.1)
            yield Daemon((match[1], int(match[2])), process.pid)
        finally:
            process.kill()


def measure(daemon: Daemon, client: HeavyClient, short: bytes) -> Result:
    alone = statistics.median(daemon.seconds_for(CHAT, short) for _ in range(PROBES_ALONE))
    daemon.forget_peak()
    resident = daemon.megabytes("VmRSS")
    statuses = {client.send(daemon.address)}  # This builds the body, which takes our own GIL.
    deadline = time.monotonic() + LOAD_SECONDS

    def keep_sending() -> None:
        while time.monotonic() < deadline:
            statuses.add(client.send(daemon.address))

    health = []
    slowdowns = []
    with ThreadPoolExecutor(client.copies) as threads:
        senders = [threads.submit(keep_sending) for _ in range(client.copies)]
        while not all(sender.done() for sender in senders):
            health.append(daemon.seconds_for("/health"))
            slowdowns.append(daemon.seconds_for(CHAT, short) / alone)
    for sender in senders:
        sender.result()
    growth = daemon.megabytes("VmHWM") - resident
    return Result(statuses, max(health), statistics.median(slowdowns), max(slowdowns), growth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="a pattern for the clients' names")
    parser.add_argument("--tokens", type=int, default=1, help="of the short request's reply")
    args = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    short = chat(max_tokens=args.tokens, ignore_eos=True)

    print(f"{'':40}{'status':>8}{'/health':>9}{'median':>8}{'worst':>8}{'memory':>9}")
    misses = []
    for name, client in (REFUSED | SERVED).items():
        if not re.search(args.only, name):
            continue
        with started(args.model) as daemon:
            result = measure(daemon, client, short)
        statuses = ",".join(str(status or "-") for status in result.statuses)
        print(
            f"{name:40}{statuses:>8}{1000 * result.worst_health:6.0f} ms"
            f"{result.median_slowdown:7.1f}x{result.worst_slowdown:7.1f}x"
            f"{result.growth_mb:6.0f} MB",
            flush=True,
        )
        if (
            result.statuses != {client.status}
            or result.worst_health > MAX_HEALTH_SECONDS
            or result.median_slowdown > MAX_SLOWDOWN
            or (name in REFUSED and result.growth_mb > MAX_GROWTH_MB)
        ):
            misses.append(name)
    if misses:
        sys.exit(f"out of bounds: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
