"""Measures the CPU speed goals through the daemon, in turns with a peer and the machine's limit.

    python benchmarks/versus.py FOLDER --peer peer_bench.py --roofline ./roofline --out speed.json

The peer is a Python script that takes a file, --depth, --threads and --runs, and prints
{"prefill": x, "decode": y}. The roofline is a program that prints rates in GB/s. Rows already in
the JSON are kept unless they are measured again. A chart is written beside it, as SVG.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from pathlib import Path

from chart import chart
from probes import Daemon, Samples, start_seconds

from lucebox import machine
from lucebox.bench.engine import Bench
from lucebox.files import write_result
from lucebox.host.facts import probe
from lucebox.settings import load_settings

Turns = list[Callable[[], Samples]]


@dataclass(frozen=True)
class Goal:
    """For the median of the samples `of`, divided by that of the samples `over`."""

    name: str
    of: str
    over: str | None = None
    unit: str = "x"
    least: float | None = None
    most: float | None = None

    def figure(self, medians: Samples) -> dict:
        value = medians[self.of] / medians.get(self.over, 1) * (100 if self.unit == "%" else 1)
        is_met = value >= self.least if self.least else value <= self.most
        return asdict(self) | {"value": value, "is_met": is_met}


@dataclass(frozen=True)
class Row:
    title: str
    file: str
    turns: Callable[[Path, argparse.Namespace], Iterator[Turns]]
    goals: tuple[Goal, ...]


def peer_rates(path: Path, args: argparse.Namespace, depth: int) -> Samples:
    options = f"--depth={depth}", f"--threads={args.threads}", "--runs=1"
    rates = json.loads(subprocess.check_output([args.peer_python, args.peer, path, *options]))
    return {f"peer {name}": rates[name] for name in ("prefill", "decode")}


def bandwidth(args: argparse.Namespace) -> Samples:
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    output = subprocess.check_output([args.roofline.resolve()], env=environment, text=True)
    return {"roofline GB/s": max(map(float, re.findall(r"([\d.]+) GB/s", output)))}


def against_peer(
    path: Path, args: argparse.Namespace, depth: int = 0, roofline: bool = False
) -> Iterator[Turns]:
    settings = load_settings(model=str(path), device="cpu", threads=args.threads)
    gigabytes = Bench(settings, 0).token_bytes / 1e9 if roofline else None
    with Daemon.started(path, args.threads) as daemon:

        def ours() -> Samples:
            rates = daemon.rates(depth)
            return rates | ({"decode GB/s": rates["decode"] * gigabytes} if gigabytes else {})

        turns = [ours, partial(peer_rates, path, args, depth)]
        yield [partial(bandwidth, args), *turns] if roofline else turns


def on_one_daemon(*probes: Callable[[Daemon], Samples]) -> Callable[..., Iterator[Turns]]:
    def turns(path: Path, args: argparse.Namespace) -> Iterator[Turns]:
        with Daemon.started(path, args.threads) as daemon:
            yield [partial(each, daemon) for each in probes]

    return turns


def restarts(path: Path, args: argparse.Namespace) -> Iterator[Turns]:
    start_seconds(path, args.threads)  # brings the file into the page cache
    yield [partial(start_seconds, path, args.threads)]


def ratios(prefill: float, decode: float) -> tuple[Goal, ...]:
    goals = {"prefill": prefill, "decode": decode}
    return tuple(Goal(name, name, f"peer {name}", least=goal) for name, goal in goals.items())


def dense(title: str, file: str, prefill: float) -> Row:
    share = Goal("decode, of read bandwidth", "decode GB/s", "roofline GB/s", "%", least=90)
    return Row(title, file, partial(against_peer, roofline=True), (*ratios(prefill, 1.15), share))


def served(turns: Callable[..., Iterator[Turns]], goal: Goal) -> Row:
    return Row("SmolLM2-1.7B Q8_0", "1.7B-Q8_0.gguf", turns, (goal,))


ROWS = {
    "1.7b-q8": dense("SmolLM2-1.7B Q8_0", "1.7B-Q8_0.gguf", 1.8),
    "1.7b-q4": dense("SmolLM2-1.7B Q4_K_M", "1.7B-Q4_K_M.gguf", 2.2),
    "3b-q4": dense("SmolLM3-3B Q4_K_M", "SmolLM3-3B-Q4_K_M.gguf", 2.2),
    "deep": Row(
        "SmolLM2-360M Q8_0, after 4096",
        "360M-Q8_0.gguf",
        partial(against_peer, depth=4096),
        ratios(2.5, 3),
    ),
    "qwen": Row("Qwen3.6-27B layers", "qwen35.gguf", against_peer, ratios(2, 1.15)),
    "moe": Row("Qwen3.6-35B-A3B layers", "qwen35moe.gguf", against_peer, ratios(2, 1.15)),
    "rows": served(
        on_one_daemon(*(partial(Daemon.step_ms, rows=rows) for rows in (1, 4))),
        Goal("a step of 4 rows, to one of 1", "ms for 4", "ms for 1", most=1.25),
    ),
    "clients": served(
        on_one_daemon(*(partial(Daemon.total_rate, clients=count) for count in (1, 4))),
        Goal("four clients, to one", "rate of 4", "rate of 1", least=3),
    ),
    "gap": served(
        on_one_daemon(Daemon.longest_gap),
        Goal("longest gap beside a 4K prefill", "gap", unit=" s", most=1),
    ),
    "start": served(restarts, Goal("warm start to first token", "start", unit=" s", most=1.5)),
    "idle": served(on_one_daemon(Daemon.idle_load), Goal("idle load", "load", unit="%", most=0.5)),
}


def measure(row: Row, path: Path, args: argparse.Namespace) -> dict:
    samples: dict[str, list[float]] = {}
    with contextmanager(row.turns)(path, args) as turns:
        for _ in range(args.turns):
            for turn in turns:
                for name, value in turn().items():
                    samples.setdefault(name, []).append(value)
            turns.reverse()  # so that a drifting machine favours nobody
    medians = {name: statistics.median(values) for name, values in samples.items()}
    facts = probe(path.parent)
    return {
        "title": row.title if path.name == row.file else path.stem,
        "date": str(date.today()),
        "machine": f"{facts.cpu}, {args.threads} threads",
        "kernels": load_settings().kernels or facts.kernels[0],
        "samples": samples,
        "medians": medians,
        "figures": [goal.figure(medians) for goal in row.goals],
    }


def report(result: dict) -> None:
    for f in result["figures"]:
        parts = " / ".join(f"{result['medians'][f[key]]:.1f}" for key in ("of", "over") if f[key])
        goal = f"at least {f['least']}" if f["least"] else f"at most {f['most']}"
        print(
            f"{result['title']}, {f['name']}: {parts + ' = ' if f['over'] else ''}"
            f"{f['value']:.2f}{f['unit']} ({goal}: {'met' if f['is_met'] else 'MISSED'})",
            flush=True,
        )


def arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:8} {row.file}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"rows and their files:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", type=Path, help="a folder of GGUF files, or one for every row")
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--peer-python", default=sys.executable, help="that has the peer's engine")
    parser.add_argument("--roofline", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    args = parser.parse_args()
    args.paths = {
        name: args.files / ROWS[name].file if args.files.is_dir() else args.files
        for name in args.rows
    }
    for path in (args.peer, args.roofline, *args.paths.values()):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    return args


def main() -> None:
    args = arguments()
    rows = json.loads(args.out.read_text())["rows"] if args.out.exists() else {}
    for name, path in args.paths.items():
        rows[name] = measure(ROWS[name], path, args)
        report(rows[name])
        results = {"format": 1, "rows": {key: rows[key] for key in ROWS if key in rows}}
        write_result(args.out, json.dumps(results, indent=1) + "\n")
        if picture := chart(results):
            write_result(args.out.with_suffix(".svg"), picture)


if __name__ == "__main__":
    main()
