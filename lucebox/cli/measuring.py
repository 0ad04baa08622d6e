"""Commands that measure: the engine alone, any server, and this machine's best settings."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lucebox.cli.flags import ApiKey, AsJson, Url, setting_flags
from lucebox.cli.output import print_errors, print_rows
from lucebox.settings import load_settings
from lucebox.settings.values import counts

MAX_DEPTH = 1 << 23
MAX_PROMPT_TOKENS = 1 << 24
MAX_CLIENTS = 256

commands = typer.Typer()
benchmarks = typer.Typer(invoke_without_command=True)
commands.add_typer(benchmarks, name="benchmark")

Runs = Annotated[int, typer.Option(min=1, max=1000, help="Times to repeat each measurement.")]


@commands.command()
@setting_flags(
    *("model", "quant", "device", "split", "expert_cache", "threads", "chunk", "kernels"),
    *("cache_type_k", "cache_type_v"),
)
def bench(
    *,
    depth: Annotated[int, typer.Option(min=0, max=MAX_DEPTH, help="Tokens already cached.")] = 0,
    prefill: Annotated[int, typer.Option(min=1, max=MAX_DEPTH, help="Tokens to prefill.")] = 512,
    runs: Runs = 3,
    ops: Annotated[bool, typer.Option("--ops", help="Also show where a step's time goes.")] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Time the engine: a prefill, and decoding."""
    from lucebox.bench.engine import EngineBench
    from lucebox.bench.ops import cost_rows, op_costs
    from lucebox.inventory.tables import with_own_table

    settings = with_own_table(load_settings(**flags), may_ask_hub=True)
    engine_bench = EngineBench(settings, depth, prefill)
    rates = engine_bench.measure(runs)
    costs = op_costs(engine_bench, runs) if ops else {}
    if as_json:
        result = asdict(rates)
        if ops:
            result["ops"] = costs
        print(json.dumps(result, default=asdict))
        return
    print(f"{rates.model}, {rates.weights}, {rates.kernels} x {rates.threads}, depth {depth}")
    if rates.expert_cache_bytes:
        print(f"on {rates.device}, with an expert cache of {rates.expert_cache_bytes / 1e9:.1f} GB")
    elif "," in rates.device:
        print(f"on {rates.device}")
    print(f"prefill {rates.prefill:8.1f} tokens/s")
    print(f"decode  {rates.decode:8.1f} tokens/s  {rates.decode_gb_per_s:.1f} GB/s")
    for phase, phase_costs in costs.items():
        print()
        print_rows(cost_rows(phase, phase_costs))


@benchmarks.callback()
def benchmark(
    context: typer.Context,
    url: Url = None,
    api_key: ApiKey = None,
    model_name: Annotated[str | None, typer.Option(help="By default, the server's own.")] = None,
    suites: Annotated[str | None, typer.Option(help="Comma-separated. By default, all.")] = None,
    runs: Runs = 3,
    lengths: Annotated[str, typer.Option(help="Prompt lengths, in tokens.")] = "512,2k,4k",
    clients: Annotated[str, typer.Option(help="Numbers of clients at once.")] = "1,2,4",
    out: Annotated[
        Path | None, typer.Option(help="A folder, or a name for the JSON and HTML.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the speed and correctness of any compatible server."""
    if context.invoked_subcommand:
        return
    from lucebox.bench.client import Client
    from lucebox.bench.connection import server_address
    from lucebox.bench.report import save_results
    from lucebox.bench.snapshot import BenchmarkSnapshot, parse_suites
    from lucebox.bench.suites import SuiteConfig
    from lucebox.bench.tables import result_rows
    from lucebox.host.facts import probe

    settings = load_settings()
    suite_names = parse_suites(suites)
    prompt_lengths = counts("--lengths", lengths, MAX_PROMPT_TOKENS)
    client_counts = counts("--clients", clients, MAX_CLIENTS)
    client = Client(*server_address(settings, url, api_key), model_name)
    config = SuiteConfig(client, runs, prompt_lengths, client_counts)
    snapshot = BenchmarkSnapshot.take(config, suite_names, probe(settings.models).model_dump())
    # A closed pipe must not lose the files, nor an unwritable folder the printed results.
    try:
        if as_json:
            print(snapshot.model_dump_json())
        else:
            print_rows(result_rows([snapshot]))
        print_errors(snapshot.errors)
    finally:
        save_results(snapshot, out, settings.models)
    if snapshot.errors:
        raise typer.Exit(1)


@benchmarks.command()
def compare(
    before: Path,
    after: Path,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a report with charts.")
    ] = None,
) -> None:
    """Show how two snapshots differ, in results and in settings."""
    from lucebox.bench.report import write_html_report
    from lucebox.bench.snapshot import BenchmarkSnapshot
    from lucebox.bench.tables import result_rows, setting_rows

    snapshots = [BenchmarkSnapshot.read(before), BenchmarkSnapshot.read(after)]
    print_rows(result_rows(snapshots))
    heading, *differences = setting_rows(snapshots)
    if differences:
        print()
        print_rows([heading, *differences])
    for snapshot in snapshots:
        print_errors(snapshot.errors)
    if html:
        write_html_report(snapshots, html)


@commands.command()
def smoke(url: Url = None, api_key: ApiKey = None) -> None:
    """Check a running server: /props, a streamed token and a tool call, or a vector or a score."""
    from lucebox.bench.client import Client
    from lucebox.bench.smoke import run_smoke_test
    from lucebox.clients.connect import connect

    server = connect(load_settings(), url, api_key)
    for line in run_smoke_test(Client(server.url, server.api_key)):
        print(f"ok  {line}")


@commands.command()
def profile(
    level: Annotated[
        int,
        typer.Option(
            min=1,
            max=3,
            help="2 also tries lossy settings, and tests long prompts. 3 tests more tool calls.",
        ),
    ] = 1,
    minutes: Annotated[float, typer.Option(min=0, help="Try no new value after this long.")] = 20,
) -> None:
    """Find faster settings for the configured model, and save them if they pass the gates."""
    from lucebox.host.profile import run_profile
    from lucebox.inventory.tables import with_own_table

    if saved := run_profile(with_own_table(load_settings()), level, minutes):
        print_rows(("Saved", name, value) for name, value in saved.items())
    else:
        print("Nothing beat the present settings by more than the noise.")
