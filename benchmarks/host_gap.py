"""Measures how long a device has nothing to do in each decoding step, while the host works.

PYTHONPATH=tests python benchmarks/host_gap.py --device cuda:0

Tiny models stream through the real server. A gap lasts from the end of a wait until the next
submission has returned, and a step's gaps are summed, with those around a drafter's passes. That
errs on the long side: a GPU starts on a commit, or on a chain's first step, before the gap ends.
"""

import argparse
import hashlib
import json
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from overhead import serving

from lucebox.chat.engine import ChatEngine
from lucebox.engine.native import lib
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.settings import load_settings
from support import drafts, tiny

# A tiny model's own times would say that no draft pays. These are nearer to a large one's on a GPU.
ROW_COST = 0.02  # of each further row, in steps of one row
FLAT_COST = 1e9  # If every step costs this, every draft is verified.
SPIN_ROUNDS = 6000  # take about 2 ms

BLOCK_SIZE = 16  # that of the published DFlash drafters
HISTORY_REPLIES = 200  # fill the history that lookup searches
REPLY_TOKENS = 1000  # of each earlier reply in the history
WARM_TOKENS = 4
MAX_RESPONSE_BYTES = 1 << 20
THINKING_TEMPLATE = "{{ messages[0].content }}{# A thought ends in </think>. #}<think>"
THINKING: dict[str, Any] = {
    "messages": [{"role": "user", "content": "Hello"}],
    "thinking": {"type": "enabled"},
    "presence_penalty": 1.5,
    "logit_bias": {tiny.byte_tokenizer().token_to_id("</think>"): -100},
}


class Case(NamedTuple):
    name: str
    speculation: str = "auto"
    drafter: str | None = None
    clients: int = 1
    earlier_replies: int = 0
    thinks: bool = False
    is_repeated: bool = False  # lookup finds the whole reply in its history


CASES = {
    "plain": Case("No speculation", speculation="off"),
    "lookup": Case("Suffix lookup"),
    "history": Case("Suffix lookup, with a full history", earlier_replies=HISTORY_REPLIES),
    "copying": Case("Suffix lookup, with every draft accepted", is_repeated=True),
    "thinking": Case("Suffix lookup, with thinking and a penalty", thinks=True),
    "clients": Case("Suffix lookup, 4 requests", clients=4),
    "dflash": Case("DFlash, with a full tree", drafter="dflash"),
    "mtp": Case("MTP", drafter="mtp"),
}


class Step(NamedTuple):
    gap_seconds: float
    engine_seconds: float  # of the gap, in the calls that submit and commit
    rows: int
    waits: int


def spin() -> None:
    """Stands for a large model's step, in which the event loop streams the last one's text.

    Like CUDA's own wait, this keeps its core busy and lets go of the GIL.
    """
    hashlib.pbkdf2_hmac("sha256", b"", b"", SPIN_ROUNDS)


class GapMeter:
    """Wraps the engine's own functions, so it sees all that Python and a back end do between."""

    def __init__(self, clock: Callable[[], float], computes_commits: bool) -> None:
        self.steps: list[Step] = []
        self._clock = clock
        self._computes_commits = computes_commits
        self._idle_since = 0.0
        self._gap_seconds = 0.0
        self._engine_seconds = 0.0
        self._waits = 0
        self._submit = lib.lb_submit
        self._wait = lib.lb_wait
        self._commit = lib.lb_commit

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patch.multiple(lib, lb_submit=self.submit, lb_wait=self.wait, lb_commit=self.commit):
            yield

    def submit(self, program: Any, batch: Any, *results: Any) -> Any:
        began = self._clock()
        succeeded = self._submit(program, batch, *results)
        now = self._clock()
        self._engine_seconds += now - began
        self._gap_seconds += now - self._idle_since
        if getattr(batch, "pass") == 0:
            step = Step(self._gap_seconds, self._engine_seconds, batch.row_count, self._waits)
            self.steps.append(step)
            self._gap_seconds = 0.0
            self._engine_seconds = 0.0
            self._waits = 0
        return succeeded

    def wait(self, program: Any) -> Any:
        spin()
        self._waits += 1
        succeeded = self._wait(program)
        self._idle_since = self._clock()
        return succeeded

    def commit(self, *arguments: Any) -> Any:
        began = self._clock()
        succeeded = self._commit(*arguments)
        if self._computes_commits:
            self._gap_seconds -= self._clock() - began
        else:
            self._engine_seconds += self._clock() - began
        return succeeded


def load(case: Case, device: str, folder: Path) -> ChatEngine:
    """Its drafters were fitted to the reply that is asked for, so their drafts are accepted."""
    options: dict[str, Any] = {"speculation": case.speculation, "device": device}
    if kind := case.drafter:
        changes = {"block_size": BLOCK_SIZE} if kind == "dflash" else None
        options["draft"] = str(drafts.write(folder / "draft", changes, drafts.fitted(kind), kind))
    target = drafts.write_target(folder / "target", "dflash")
    if case.thinks:
        (target / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return ChatEngine.load(load_settings(model=str(target), quant="none", threads=1, **options))


def prepare(speculator: Speculator, case: Case) -> None:
    costs: Any = speculator.costs  # Its method is replaced.
    learn = costs.learn
    costs.learn = lambda rows, _: learn(rows, 1 + ROW_COST * (rows - 1))
    if case.drafter == "dflash":
        costs.learn = lambda *_: None
        costs.by_rows[:] = FLAT_COST
    rng = random.Random(0)
    for _ in range(case.earlier_replies):
        speculator.drafting.add_reply(rng.choices(range(drafts.VOCABULARY), k=REPLY_TOKENS))


def stream(port: int, prompts: list[dict[str, Any]], tokens: int) -> None:
    """Each response is read in one call, so that the clients never contend for the GIL."""
    with ExitStack() as stack:
        connections = []
        for prompt in prompts:
            path = "/v1/chat/completions" if "messages" in prompt else "/v1/completions"
            request = prompt | {
                "max_tokens": tokens,
                "stop": ["THE END"],
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
            }
            body = json.dumps(request)
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            connections.append(connection)
        for connection in connections:
            response = connection.recv(MAX_RESPONSE_BYTES, socket.MSG_WAITALL)
            if b'"finish_reason":"length"' not in response:
                raise RuntimeError(f"a stream did not finish: {response[-500:]!r}")


def measure(case: Case, device: str, clock: Callable[[], float]) -> list[Step]:
    """Returns the decoding steps of one run. Another reply comes first, to warm up."""
    prompts = [{"prompt": drafts.FITTED_PROMPT[client:]} for client in range(case.clients)]
    if case.thinks:
        prompts = [THINKING]
    meter = GapMeter(clock, computes_commits=device == "cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(load(case, device, Path(folder))) as chat_engine,
        serving(chat_engine) as port,
    ):
        if speculator := chat_engine.instance.scheduler.speculator:
            prepare(speculator, case)
        stream(port, prompts, drafts.FITTED_TOKENS if case.is_repeated else WARM_TOKENS)
        with meter.installed():
            stream(port, prompts, drafts.FITTED_TOKENS)
    return meter.steps[2 + case.clients :]  # The others belong to a prefill, or follow one.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=5, help="of each case")
    parser.add_argument("--cpu-time", action="store_true", help="count only the engine's thread")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    clock = time.thread_time if args.cpu_time else time.perf_counter
    print("| Case | Median gap, ms | 90th percentile | In the back end | Steps | Rows | Waits |")
    print("|---|---|---|---|---|---|---|")
    for case in (CASES[key] for key in args.cases):
        steps = [step for _ in range(args.runs) for step in measure(case, args.device, clock)]
        deciles = statistics.quantiles((1000 * step.gap_seconds for step in steps), n=10)
        rows = statistics.mean(step.rows for step in steps)
        waits = statistics.mean(step.waits for step in steps)
        in_engine = statistics.median(1000 * step.engine_seconds for step in steps)
        gaps = f"{deciles[4]:.3f} | {deciles[8]:.3f} | {in_engine:.3f}"
        print(f"| {case.name} | {gaps} | {len(steps)} | {rows:.1f} | {waits:.1f} |", flush=True)


if __name__ == "__main__":
    main()
