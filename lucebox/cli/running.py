"""Commands that show what is running, and stop it."""

import json
from typing import Annotated

import typer

from lucebox.cli.flags import ApiKey, AsJson, Url
from lucebox.cli.output import print_error, print_rows
from lucebox.console import console
from lucebox.errors import LuceboxError
from lucebox.host.scripts import exec_host_command, show_service_status
from lucebox.settings import load_settings, read_environment

commands = typer.Typer()


@commands.command()
def ps(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the models that are loaded or loading."""
    from lucebox.clients.discovery import probe_all, require_running
    from lucebox.clients.report import ServerReport, model_rows, models_json

    probes = require_running(probe_all(load_settings(), url, api_key))
    reports = list(map(ServerReport.of, probes))
    if (refusal := reports[0].refusal) and all(report.refusal for report in reports):
        raise refusal
    if as_json:
        print(json.dumps({"models": models_json(reports)}))
    else:
        print_rows(model_rows(reports))
    for report in reports:
        if report.refusal or report.probe.progress:
            console.print(report.summary())


@commands.command()
def stop(
    model: Annotated[str | None, typer.Argument(help="A name from `lucebox ps`.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Unload MODEL, or without one stop the service. Requests in flight may end first."""
    if model is None:
        if url or api_key:
            raise LuceboxError("--url and --api-key need a MODEL to unload")
        exec_host_command(["stop"])

    from lucebox.clients.discovery import probe_all, require_running
    from lucebox.clients.loading import unload_from

    probes = require_running(probe_all(load_settings(), url, api_key))
    for line in unload_from([probe.server for probe in probes], model):
        print(line)


@commands.command()
def status(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show whether the server is running, however it was started.

    The exit status is systemd's if the service is installed. Otherwise, and with --url or --json,
    it is 0 if a server is running, and 1 if none is.
    """
    is_about_service = not (url or as_json or read_environment().in_image)
    service_status = show_service_status() if is_about_service else None
    try:
        _show_servers(url, api_key, as_json)
    except LuceboxError as error:
        if service_status is None:
            raise
        print_error(error)
    raise typer.Exit(service_status or 0)


def _show_servers(url: str | None, api_key: str | None, as_json: bool) -> None:
    from lucebox.clients.discovery import probe_all, require_running
    from lucebox.clients.report import ServerReport

    probes = probe_all(load_settings(), url, api_key)
    if as_json:
        print(json.dumps({"servers": [ServerReport.of(probe).as_json() for probe in probes]}))
    running = require_running(probes)
    if not as_json:
        for probe in running:
            print(ServerReport.of(probe).summary())
