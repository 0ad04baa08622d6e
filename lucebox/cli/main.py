"""The commands. Each imports what it runs, so that `--help` is quick."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lucebox import __version__
from lucebox.cli.flags import setting_flags
from lucebox.console import console
from lucebox.errors import LuceboxError
from lucebox.settings import Settings

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lucebox {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A local LLM server for coding agents and chat clients."""


@app.command()
@setting_flags(*(name for name, field in Settings.model_fields.items() if field.description))
def serve(
    *,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Alias of --default-max-tokens.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model over HTTP. Each flag is also a variable: --max-ctx is LUCEBOX_MAX_CTX."""
    from lucebox.server.daemon import run

    flags["default_max_tokens"] = flags["default_max_tokens"] or max_tokens
    run(Settings.from_flags(**flags))


@app.command()
@setting_flags("model", "quant", "threads", "chunk", "kernels")
def bench(
    *,
    depth: Annotated[int, typer.Option(min=0, max=1 << 23, help="Tokens already cached.")] = 0,
    runs: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **flags: Any,
) -> None:
    """Time the engine: a prefill of 512 tokens, and decoding."""
    from lucebox.bench.engine import measure

    rates = measure(Settings.from_flags(**flags), depth, runs)
    if as_json:
        print(json.dumps(asdict(rates)))
        return
    print(f"{rates.model}, {rates.weights}, {rates.kernels} x {rates.threads}, depth {depth}")
    print(f"prefill {rates.prefill:8.1f} tokens/s")
    print(f"decode  {rates.decode:8.1f} tokens/s  {rates.decode_gb_per_s:.1f} GB/s")


def main() -> None:
    try:
        app(prog_name="lucebox")
    except LuceboxError as error:
        console.print(f"lucebox: {' '.join(str(error).splitlines())}", style="red")
        raise SystemExit(1) from None
