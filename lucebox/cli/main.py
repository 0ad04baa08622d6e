"""The commands. Each imports what it runs, so that `--help` is quick."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lucebox import __version__
from lucebox.console import console
from lucebox.errors import LuceboxError
from lucebox.settings import Settings

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _flag(name: str, text: str, metavar: str | None = None) -> Any:
    """A flag for a setting. Its own default is None, which leaves the choice to `Settings`."""
    default = Settings.model_fields[name].default
    suffix = "" if default is None else f"  [default: {default}]"
    return typer.Option(f"--{name.replace('_', '-')}", help=text + suffix, metavar=metavar)


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        help="A Hugging Face id, id:QUANT for a GGUF repository, a folder or a file.  "
        "[default: SmolLM3-3B, or SmolLM2-360M-Instruct when memory is short]"
    ),
]
Quant = Annotated[
    str | None, _flag("quant", "Quantise safetensors at load.", "auto|none|q8_0|q4_k")
]
Threads = Annotated[int | None, _flag("threads", "Compute threads.  [default: usable cores]")]
Chunk = Annotated[int | None, _flag("chunk", "Most prompt tokens in one step.")]
Kernels = Annotated[str | None, _flag("kernels", "Kernel set.  [default: the fastest]")]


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
def serve(
    context: typer.Context,
    model: ModelArgument = None,
    host: Annotated[str | None, _flag("host", "Address to listen on.")] = None,
    port: Annotated[int | None, _flag("port", "Port to listen on; 0 picks a free one.")] = None,
    max_ctx: Annotated[
        int | None, _flag("max_ctx", "Tokens of prompt plus reply.  [default: what fits]")
    ] = None,
    threads: Threads = None,
    chunk: Chunk = None,
    quant: Quant = None,
    kernels: Kernels = None,
    model_name: Annotated[
        str | None, _flag("model_name", "The id that clients see.  [default: the model's own]")
    ] = None,
    api_key: Annotated[str | None, _flag("api_key", "Require this key of clients.")] = None,
) -> None:
    """Serve a model over HTTP."""
    from lucebox.server.daemon import run

    run(Settings.from_flags(**context.params))


@app.command()
def bench(
    model: ModelArgument = None,
    depth: Annotated[int, typer.Option(min=0, max=1 << 23, help="Tokens already in the cache.")] = 0,
    runs: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    threads: Threads = None,
    chunk: Chunk = None,
    quant: Quant = None,
    kernels: Kernels = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time the engine: a prefill of 512 tokens, and decoding."""
    from lucebox.bench.engine import measure

    settings = Settings.from_flags(
        model=model, threads=threads, chunk=chunk, quant=quant, kernels=kernels
    )
    rates = measure(settings, depth, runs)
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
