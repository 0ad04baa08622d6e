"""Commands that measure: the engine alone, any server, and this machine's best settings."""

import json
import re
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lucebox.cli.flags import AsJson, setting_flags
from lucebox.cli.output import print_rows
from lucebox.cli.target import Key, Url, target
from lucebox.console import console
from lucebox.errors import LuceboxError
from lucebox.files import write_result
from lucebox.settings import load_settings
from lucebox.settings.values import counts

if TYPE_CHECKING:
    from lucebox.bench.snapshot import Snapshot

commands = typer.Typer()
benchmarks = typer.Typer(invoke_without_command=True)
commands.add_typer(benchmarks, name="benchmark")

Runs = Annotated[int, typer.Option(min=1, max=1000, help="Times to repeat each measurement.")]


@commands.command()
@setting_flags(
    "model", "quant", "device", "threads", "chunk", "kernels", "cache_type_k", "cache_type_v"
)
def bench(
    *,
    depth: Annotated[int, typer.Option(min=0, max=1 << 23, help="Tokens already cached.")] = 0,
    runs: Runs = 3,
    ops: Annotated[bool, typer.Option("--ops", help="Also show where a step's time goes.")] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Time the engine: a prefill of 512 tokens, and decoding."""
    from lucebox.bench.engine import Bench, measure
    from lucebox.bench.ops import cost_rows, op_costs

    loaded = Bench(load_settings(**flags), depth)
    rates, costs = measure(loaded, runs), op_costs(loaded, runs) if ops else {}
    if as_json:
        print(json.dumps(asdict(rates) | ({"ops": costs} if ops else {}), default=asdict))
        return
    print(f"{rates.model}, {rates.weights}, {rates.kernels} x {rates.threads}, depth {depth}")
    print(f"prefill {rates.prefill:8.1f} tokens/s")
    print(f"decode  {rates.decode:8.1f} tokens/s  {rates.decode_gb_per_s:.1f} GB/s")
    for phase, of_phase in costs.items():
        print()
        print_rows(cost_rows(phase, of_phase))


@benchmarks.callback()
def benchmark(
    context: typer.Context,
    url: Url = None,
    api_key: Key = None,
    model_name: Annotated[str | None, typer.Option(help="By default, the first listed.")] = None,
    suites: Annotated[str | None, typer.Option(help="Comma-separated. By default, all.")] = None,
    runs: Runs = 3,
    lengths: Annotated[str, typer.Option(help="Of prompts, in tokens.")] = "512,2k,4k",
    clients: Annotated[str, typer.Option(help="Numbers of clients at once.")] = "1,2,4",
    out: Annotated[
        Path | None, typer.Option(help="A folder, or a name for the JSON and HTML.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the speed and soundness of any compatible server."""
    if context.invoked_subcommand:
        return
    from lucebox.bench.client import Client
    from lucebox.bench.snapshot import Snapshot
    from lucebox.bench.suites import SUITES, Setup
    from lucebox.host.facts import probe

    settings = load_settings()
    sizes = counts("--lengths", lengths, 1 << 24), counts("--clients", clients, 256)
    setup = Setup(Client(*target(settings, url, api_key), model_name), runs, *sizes)
    names = suites.lower().replace(",", " ").split() if suites else list(SUITES)
    stem = out or settings.models / ".lucebox"
    if not out or out.is_dir():
        stem /= f"benchmark-{datetime.now():%Y%m%d-%H%M%S}"
    name = re.sub(r"\.(json|html)$", "", str(stem))
    snapshot = Snapshot.take(setup, names, probe(settings.models).model_dump())
    if as_json:
        print(snapshot.model_dump_json())
    try:
        _present([snapshot], Path(f"{name}.html"), quiet=as_json)
    finally:
        write_result(Path(f"{name}.json"), snapshot.model_dump_json(indent=1))
    console.print(f"Wrote {name}.json")
    raise typer.Exit(bool(snapshot.errors))


@benchmarks.command()
def compare(
    before: Path,
    after: Path,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a report with charts.")
    ] = None,
) -> None:
    """Show how two snapshots differ, in results and in settings."""
    from lucebox.bench.snapshot import Snapshot

    _present([Snapshot.read(before), Snapshot.read(after)], html)


@commands.command()
def smoke(url: Url = None, api_key: Key = None) -> None:
    """Check a running server: /props, a streamed token and a tool call."""
    from lucebox.bench.client import Client
    from lucebox.bench.smoke import smoke as check

    for line in check(Client(*target(load_settings(), url, api_key))):
        print(f"ok  {line}")


@commands.command()
def profile(
    level: Annotated[int, typer.Option(min=1, max=3, help="Higher has stricter gates.")] = 1,
    minutes: Annotated[float, typer.Option(min=0, help="Try no new value after this long.")] = 20,
) -> None:
    """Find faster settings for the configured model, and save them if they are sound."""
    from lucebox.host.profile import Profiler
    from lucebox.loader.sources import fetch, fetch_draft
    from lucebox.server.daemon import listen

    settings = load_settings()
    try:
        listen(settings.host, settings.port).close()
    except LuceboxError as error:
        raise LuceboxError(f"{error}. A running server would spoil the timing: stop it") from None
    fetch(settings)
    fetch_draft(settings)
    profiler = Profiler(settings, level, 60 * minutes)
    report = profiler.run()
    profiler.save()
    if report.was_blocked:
        raise LuceboxError("the faster settings failed their gates, so config.toml is untouched")
    if not report.winner:
        print("Nothing beat the present settings by more than the noise.")
        return
    print_rows(("Saved", name, value) for name, value in report.winner.changes.items())


def _present(snapshots: "list[Snapshot]", html: Path | None, quiet: bool = False) -> None:
    from lucebox.bench import tables
    from lucebox.bench.report import html_report

    if not quiet:
        print_rows(tables.results(snapshots))
    if len(snapshots) > 1 and len(differences := tables.circumstances(snapshots)) > 1:
        print()
        print_rows(differences)
    for error in (error for snapshot in snapshots for error in snapshot.errors):
        console.print(error, style="red")
    if html:
        write_result(html, html_report(snapshots))
        console.print(f"Wrote {html}")
