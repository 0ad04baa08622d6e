"""Commands that run the server: in the foreground, as a service, in Docker."""

import sys
from typing import Annotated, Any

import typer

from lucebox.cli.flags import setting_flags
from lucebox.cli.help import GroupedFlags
from lucebox.cli.passing import PassesArguments
from lucebox.host.scripts import exec_host_command
from lucebox.settings import load_settings, read_environment
from lucebox.settings.schema import SECTIONS

commands = typer.Typer()

HOST_COMMANDS = {
    "install": "Configure if need be, download the model, and enable the service.",
    "uninstall": "Remove the service. The config and the models stay.",
    "start": "Start the service, and wait until it is ready.",
    "restart": "Stop the service and start it again.",
    "enable": "Start the service at boot.",
    "disable": "Do not start the service at boot.",
    "logs": "Show the service's log. Extra arguments, such as -f, go to journalctl.",
    "build": "Build the Docker image. Extra arguments go to docker build.",
    "print-run": "Print the docker run line that serve would use.",
}
TAKE_EXTRA_ARGS = ("logs", "build", "print-run")


@commands.command(cls=GroupedFlags)
@setting_flags(*(name for name, section in SECTIONS.items() if section != "service"), "runtime")
def serve(
    *,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Alias of --default-max-tokens.")
    ] = None,
    temporary: Annotated[
        bool, typer.Option("--temporary", hidden=True, help="Serve one command, and print the URL.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve a model over HTTP, and any other downloaded one that a request names.

    Each flag is also a variable and a key in config.toml: --max-ctx, LUCEBOX_MAX_CTX, max_ctx.
    """
    flags["default_max_tokens"] = flags["default_max_tokens"] or max_tokens
    settings = load_settings(**flags)
    if settings.runtime == "docker" and not read_environment().in_image:
        exec_host_command(sys.argv[1:])

    from lucebox.clients.records import write_record
    from lucebox.server.daemon import run

    if temporary:
        from lucebox.host.temporary import under_own_name

        settings = under_own_name(settings)

    def announce(url: str) -> None:
        port = int(url.rpartition(":")[2])
        write_record(settings.host, port, is_temporary=temporary)
        if temporary:
            print(url, flush=True)

    run(settings, announce)


def _run_host_command(context: typer.Context) -> None:
    exec_host_command([str(context.info_name), *context.args])


for name, help_text in HOST_COMMANDS.items():
    takes_args = name in TAKE_EXTRA_ARGS
    commands.command(
        name,
        cls=PassesArguments if takes_args else None,
        help=help_text,
        context_settings={"allow_extra_args": takes_args},
    )(_run_host_command)
