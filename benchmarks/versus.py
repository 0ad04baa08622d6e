"""Measures the daemon on the CPU, in turns with llama.cpp and with a plain read of memory.

    python benchmarks/versus.py FOLDER --out speed.json

llama.cpp is timed through llama-cpp-python (`pip install --group peer`), or through the program
that --llama-bench names. Rows that the JSON file already has are kept unless they are measured
again. A chart is written beside it, as SVG. docs/performance.md says how to make the GGUF files.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from baselines import ik_bench_rates, llama_bench_rates, read_bandwidth, script_rates
from chart import chart
from probes import LONG_PROMPT_TOKENS, Daemon, Samples, start_seconds

from lucebox import machine
from lucebox.bench.engine import EngineBench
from lucebox.errors import LuceboxError
from lucebox.files import write_result
from lucebox.host.facts import probe
from lucebox.settings import load_settings

Json = dict[str, Any]
Sampler = Callable[[], Samples]  # Each call takes one sample of one or more quantities.
SamplerSetup = Callable[[Path, argparse.Namespace], AbstractContextManager[list[Sampler]]]

FORMAT = 1


@dataclass(frozen=True)
class Figure:
    """A figure is the median of the samples named `of`, divided by that of those named `over`."""

    name: str
    of: str
    over: str | None = None
    unit: str = "x"

    def evaluate(self, medians: Samples) -> Json:
        value = medians[self.of]
        if self.over:
            value /= medians[self.over]
        if self.unit == "%":
            value *= 100
        return asdict(self) | {"value": value}


@dataclass(frozen=True)
class Benchmark:
    title: str
    file: str
    setup: SamplerSetup
    figures: tuple[Figure, ...]

    @property
    def needs_peer(self) -> bool:
        return PEER_RATIOS[0] in self.figures

    def evaluate(self, medians: Samples) -> list[Json]:
        figures = self.figures + (IK_RATIOS if "ik decode" in medians else ())
        return [figure.evaluate(medians) for figure in figures]


PEER_RATIOS = (
    Figure("prefill", "prefill", "peer prefill"),
    Figure("decode", "decode", "peer decode"),
)
IK_RATIOS = (
    Figure("prefill, to ik_llama.cpp", "prefill", "ik prefill"),
    Figure("decode, to ik_llama.cpp", "decode", "ik decode"),
)
BANDWIDTH_SHARE = Figure("decode, of read bandwidth", "decode GB/s", "roofline GB/s", "%")


def peer_rates(path: Path, args: argparse.Namespace, depth: int) -> Samples:
    if args.llama_bench:
        return llama_bench_rates(args.llama_bench, path, depth, args.threads)
    return script_rates(args.peer_python, args.peer, path, depth, args.threads)


def gigabytes_per_token(path: Path, threads: int) -> float:
    """Returns what the engine reads to decode one token."""
    bench = EngineBench(load_settings(model=str(path), device="cpu", threads=threads), depth=0)
    with closing(bench.model):
        return bench.token_bytes / 1e9


@contextmanager
def against_peer(path: Path, args: argparse.Namespace, depth: int = 0) -> Iterator[list[Sampler]]:
    with Daemon.started(path, args.threads) as daemon:
        samplers: list[Sampler] = [
            partial(daemon.rates, depth),
            partial(peer_rates, path, args, depth),
        ]
        if args.ik_bench and not depth:  # Its llama-bench cannot fill the KV cache first.
            samplers.append(partial(ik_bench_rates, args.ik_bench, path, args.threads))
        yield samplers


@contextmanager
def against_peer_and_bandwidth(path: Path, args: argparse.Namespace) -> Iterator[list[Sampler]]:
    gigabytes = gigabytes_per_token(path, args.threads)
    with against_peer(path, args) as (sample_daemon, *sample_peers):

        def sample_with_bandwidth() -> Samples:
            rates = sample_daemon()
            return rates | {"decode GB/s": rates["decode"] * gigabytes}

        sample_memory = partial(read_bandwidth, args.roofline, args.threads)
        yield [sample_memory, sample_with_bandwidth, *sample_peers]


def on_one_daemon(*probes: Callable[[Daemon], Samples]) -> SamplerSetup:
    @contextmanager
    def setup(path: Path, args: argparse.Namespace) -> Iterator[list[Sampler]]:
        with Daemon.started(path, args.threads) as daemon:
            yield [partial(method, daemon) for method in probes]

    return setup


@contextmanager
def warm_starts(path: Path, args: argparse.Namespace) -> Iterator[list[Sampler]]:
    start_seconds(path, args.threads)  # The first start brings the file into the page cache.
    yield [partial(start_seconds, path, args.threads)]


def dense_benchmark(title: str, file: str) -> Benchmark:
    return Benchmark(title, file, against_peer_and_bandwidth, (*PEER_RATIOS, BANDWIDTH_SHARE))


def serving_benchmark(setup: SamplerSetup, figure: Figure) -> Benchmark:
    return Benchmark("SmolLM2-1.7B Q8_0", "1.7B-Q8_0.gguf", setup, (figure,))


BENCHMARKS = {
    "1.7b-q8": dense_benchmark("SmolLM2-1.7B Q8_0", "1.7B-Q8_0.gguf"),
    "1.7b-q4": dense_benchmark("SmolLM2-1.7B Q4_K_M", "1.7B-Q4_K_M.gguf"),
    "3b-q4": dense_benchmark("SmolLM3-3B Q4_K_M", "SmolLM3-3B-Q4_K_M.gguf"),
    "deep": Benchmark(
        "SmolLM2-360M Q8_0, after 4096",
        "360M-Q8_0.gguf",
        partial(against_peer, depth=LONG_PROMPT_TOKENS),
        PEER_RATIOS,
    ),
    "qwen": Benchmark("Qwen3.6-27B layers", "qwen35.gguf", against_peer, PEER_RATIOS),
    "moe": Benchmark("Qwen3.6-35B-A3B layers", "qwen35moe.gguf", against_peer, PEER_RATIOS),
    "granite": Benchmark(
        "Granite 3.1 1B-A400M Q4_K_M", "granite-Q4_K_M.gguf", against_peer, PEER_RATIOS
    ),
    **{
        quant.lower(): Benchmark(
            f"SmolLM2-1.7B {quant}", f"1.7B-{quant}.gguf", against_peer, PEER_RATIOS
        )
        for quant in ("Q2_K", "Q3_K_S", "IQ3_S", "IQ3_XXS", "IQ2_M", "MXFP4")
    },
    "rows": serving_benchmark(
        on_one_daemon(partial(Daemon.step_ms, rows=1), partial(Daemon.step_ms, rows=4)),
        Figure("a step of 4 rows, to one of 1", "ms for 4", "ms for 1"),
    ),
    "clients": serving_benchmark(
        on_one_daemon(partial(Daemon.total_rate, clients=1), partial(Daemon.total_rate, clients=4)),
        Figure("four clients, to one", "rate of 4", "rate of 1"),
    ),
    "gap": serving_benchmark(
        on_one_daemon(Daemon.longest_gap),
        Figure("longest gap beside a 4K prefill", "gap", unit=" s"),
    ),
    "start": serving_benchmark(
        warm_starts, Figure("warm start to first token", "start", unit=" s")
    ),
    "idle": serving_benchmark(
        on_one_daemon(Daemon.idle_load), Figure("idle load", "load", unit="%")
    ),
}


def measure(benchmark: Benchmark, path: Path, args: argparse.Namespace) -> Json:
    """Returns the benchmark's row of the JSON file."""
    samples: dict[str, list[float]] = {}
    with benchmark.setup(path, args) as samplers:
        for _ in range(args.turns):
            for sampler in samplers:
                for name, value in sampler().items():
                    samples.setdefault(name, []).append(value)
            samplers.reverse()  # A machine whose speed drifts then favours neither side.
    medians = {name: statistics.median(values) for name, values in samples.items()}
    facts = probe(path.parent)
    return {
        "title": benchmark.title if path.name == benchmark.file else path.stem,
        "date": str(date.today()),
        "machine": f"{facts.cpu}, {args.threads} threads",
        "kernels": load_settings().kernels or facts.kernels[0],
        "samples": samples,
        "medians": medians,
        "figures": benchmark.evaluate(medians),
    }


def print_row(row: Json) -> None:
    medians = row["medians"]
    for figure in row["figures"]:
        line = f"{row['title']}, {figure['name']}: {figure['value']:.2f}{figure['unit']}"
        if figure["over"]:
            line += f" ({medians[figure['of']]:.1f} / {medians[figure['over']]:.1f})"
        print(line, flush=True)


def save(rows: Json, out: Path) -> None:
    in_order = {name: rows[name] for name in BENCHMARKS if name in rows}
    results = {"format": FORMAT, "rows": in_order}
    write_result(out, json.dumps(results, indent=1) + "\n")
    if svg := chart(results):
        write_result(out.with_suffix(".svg"), svg)


def make_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:8} {benchmark.file}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"rows and their files:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", type=Path, help="a folder of GGUF files, or one file for all rows")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file")
    parser.add_argument(
        "--rows", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), metavar="ROW"
    )
    parser.add_argument("--turns", type=int, default=3, help="samples of each quantity")
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument(
        "--llama-bench", metavar="PROGRAM", help="time this in place of llama-cpp-python"
    )
    parser.add_argument(
        "--ik-bench", metavar="PROGRAM", help="also time ik_llama.cpp's llama-bench"
    )
    parser.add_argument(
        "--peer-python",
        metavar="PYTHON",
        default=sys.executable,
        help="the Python that has llama-cpp-python; by default this one",
    )
    parser.add_argument(
        "--peer",
        type=Path,
        metavar="SCRIPT",
        help="a script that times another engine: it takes peer.py's arguments and --runs=1, "
        "and prints the same JSON",
    )
    parser.add_argument(
        "--roofline",
        type=Path,
        metavar="PROGRAM",
        help="a program to run in place of read_bandwidth.c: it obeys OMP_NUM_THREADS, "
        "and prints rates in GB/s",
    )
    return parser


def model_path(args: argparse.Namespace, row: str) -> Path:
    files: Path = args.files
    return files / BENCHMARKS[row].file if files.is_dir() else files


def first_problem(args: argparse.Namespace) -> str | None:
    """Finds what would otherwise stop the run only after minutes of measuring."""
    if args.turns < 1 or args.threads < 1:
        return "--turns and --threads must be at least 1"
    for path in (args.peer, args.roofline, *(model_path(args, row) for row in args.rows)):
        if path and not path.is_file():
            return f"there is no file {path}"
    if args.llama_bench and (args.peer or args.peer_python != sys.executable):
        return "--llama-bench takes the place of --peer and --peer-python"
    for program in (args.llama_bench, args.ik_bench, args.peer_python):
        if program and not shutil.which(program):
            return f"there is no program {program}"

    needs_peer = any(BENCHMARKS[row].needs_peer for row in args.rows)
    if needs_peer and not args.llama_bench and not args.peer:
        imported = subprocess.run([args.peer_python, "-c", "import llama_cpp"], capture_output=True)
        if imported.returncode:
            return "llama-cpp-python is missing: `pip install --group peer`, or give --llama-bench"
    return None


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if problem := first_problem(args):
        parser.error(problem)
    rows = json.loads(args.out.read_text())["rows"] if args.out.exists() else {}
    for name in args.rows:
        rows[name] = measure(BENCHMARKS[name], model_path(args, name), args)
        print_row(rows[name])
        save(rows, args.out)


if __name__ == "__main__":
    try:
        main()
    except (LuceboxError, subprocess.CalledProcessError) as error:
        sys.exit(f"versus.py: {error}")
