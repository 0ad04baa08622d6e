"""Measures how long a device has nothing to do in each decoding step, while the host works.

PYTHONPATH=tests python benchmarks/host_gap.py --device cuda:0

Tiny models stream through the real server. A gap lasts from the end of a wait that leaves nothing
queued until the next submission has returned, and a step's gaps are summed, with those around a
drafter's passes. A commit does not end a gap, although it gives a GPU work.
"""

import argparse
import json
import random
import socket
import statistics
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from overhead import serving

from lucebox.chat.engine import ChatEngine
from lucebox.engine.native import lib
from lucebox.runtime.speculation.ngram import HISTORY_TOKENS, NgramDrafter
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.settings import load_settings
from support import drafts

# A tiny model's own times would say that no draft pays. These are nearer to a large one's on a GPU.
ROW_COST = 0.02  # of each further row, in steps of one row
WAIT_SECONDS = 0.002  # is added to each wait, so that the event loop streams during the step

BLOCK_SIZE = 16  # that of the published DFlash drafters
REPLY_TOKENS = 1000  # of each earlier reply in the history
MAX_RESPONSE_BYTES = 1 << 20


class Case(NamedTuple):
    name: str
    speculation: str = "auto"
    drafter: str | None = None
    clients: int = 1
    history: int = 0  # tokens of earlier replies


CASES = {
    "plain": Case("No speculation", speculation="off"),
    "lookup": Case("Suffix lookup"),
    "history": Case("Suffix lookup, with a full history", history=HISTORY_TOKENS),
    "clients": Case("Suffix lookup, 4 requests", clients=4),
    "dflash": Case("DFlash", drafter="dflash"),
    "mtp": Case("MTP", drafter="mtp"),
}


class Step(NamedTuple):
    gap_seconds: float
    rows: int
    waits: int


class GapMeter:
    """Wraps the engine's own functions, so it sees all that Python and a back end do between."""

    def __init__(self, clock: Callable[[], float], computes_commits: bool) -> None:
        self.steps: list[Step] = []
        self._clock = clock
        self._computes_commits = computes_commits
        self._idle_since: float | None = None
        self._gap_seconds = 0.0
        self._waits = 0
        self._submit = lib.lb_submit
        self._wait = lib.lb_wait
        self._commit = lib.lb_commit

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patch.multiple(lib, lb_submit=self.submit, lb_wait=self.wait, lb_commit=self.commit):
            yield

    def submit(self, program: Any, batch: Any, *results: Any) -> Any:
        succeeded = self._submit(program, batch, *results)
        if self._idle_since is not None:
            self._gap_seconds += self._clock() - self._idle_since
            self._idle_since = None
        if getattr(batch, "pass") == 0:
            self.steps.append(Step(self._gap_seconds, batch.row_count, self._waits))
            self._gap_seconds = 0.0
            self._waits = 0
        return succeeded

    def wait(self, program: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        self._waits += 1
        succeeded = self._wait(program)
        self._idle_since = self._clock()
        return succeeded

    def commit(self, *arguments: Any) -> Any:
        began = self._clock()
        succeeded = self._commit(*arguments)
        if self._computes_commits:
            self._gap_seconds -= self._clock() - began
        return succeeded


def load(case: Case, device: str, folder: Path) -> ChatEngine:
    """Its drafters were fitted to the reply that is asked for, so their drafts are accepted."""
    options = {"speculation": case.speculation, "quant": "none", "threads": 1, "device": device}
    if kind := case.drafter:
        changes = {"block_size": BLOCK_SIZE} if kind == "dflash" else None
        options["draft"] = str(drafts.write(folder / "draft", changes, drafts.fitted(kind), kind))
    target = drafts.write_target(folder / "target", "dflash")
    return ChatEngine.load(load_settings(model=str(target), **options))


def assume_cheap_rows(speculator: Speculator) -> None:
    learn = speculator.costs.learn
    speculator.costs.learn = lambda rows, _: learn(rows, 1 + ROW_COST * (rows - 1))


def replace_history(speculator: Speculator, tokens: int) -> None:
    """Lookup would otherwise find the whole reply, from the run before."""
    rng = random.Random(0)
    speculator.ngram = NgramDrafter(speculator.rates)
    for _ in range(tokens // REPLY_TOKENS):
        reply = rng.choices(range(drafts.VOCABULARY), k=REPLY_TOKENS)
        speculator.ngram.add_reply(array("i", reply))


def stream(port: int, clients: int) -> None:
    """Each response is read in one call, so that the clients never contend for the GIL."""
    with ExitStack() as stack:
        connections = []
        for client in range(clients):
            request = {
                "prompt": drafts.FITTED_PROMPT[client:],
                "max_tokens": drafts.FITTED_TOKENS,
                "stop": ["THE END"],
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
            }
            body = json.dumps(request)
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            connections.append(connection)
        for connection in connections:
            response = connection.recv(MAX_RESPONSE_BYTES, socket.MSG_WAITALL)
            if b'"finish_reason":"length"' not in response:
                raise RuntimeError(f"a stream did not finish: {response[-500:]!r}")


def measure(case: Case, device: str, runs: int, clock: Callable[[], float]) -> list[Step]:
    """Returns the decoding steps of all runs but the first, which captures the CUDA graphs."""
    steps: list[Step] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(load(case, device, Path(folder))) as chat_engine,
        serving(chat_engine) as port,
    ):
        instance = chat_engine.instance
        speculator = instance.scheduler.speculator
        if speculator:
            assume_cheap_rows(speculator)
        for run in range(1 + runs):
            if speculator:
                instance.engine.tasks.call(lambda: replace_history(speculator, case.history))
            meter = GapMeter(clock, computes_commits=device == "cpu")
            with meter.installed():
                stream(port, case.clients)
            if run:
                steps += meter.steps[1 + case.clients :]  # The others follow a prefill.
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=5, help="of each case, after one to warm up")
    parser.add_argument("--cpu-time", action="store_true", help="count only the engine's thread")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    clock = time.thread_time if args.cpu_time else time.perf_counter
    print("| Case | Median gap, ms | 90th percentile | Rows in a step | Waits in a step |")
    print("|---|---|---|---|---|")
    for case in (CASES[key] for key in args.cases):
        steps = measure(case, args.device, args.runs, clock)
        deciles = statistics.quantiles((1000 * step.gap_seconds for step in steps), n=10)
        rows = statistics.mean(step.rows for step in steps)
        waits = statistics.mean(step.waits for step in steps)
        print(f"| {case.name} | {deciles[4]:.3f} | {deciles[8]:.3f} | {rows:.1f} | {waits:.1f} |")


if __name__ == "__main__":
    main()
