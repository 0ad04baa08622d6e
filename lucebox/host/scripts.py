"""Runs the scripts in share/host. They are in bash because a Docker host need not have Python."""

import os
import subprocess
import sys
from typing import NoReturn

from lucebox.files import bundled
from lucebox.settings import read_environment

NO_SUCH_UNIT = 4  # This is an exit status of `systemctl status`.


def exec_host_command(argv: list[str]) -> NoReturn:
    """Replaces this process with the script that runs a service or Docker command."""
    os.execvp("bash", _host_command(argv))


def show_service_status() -> int | None:
    """Prints systemd's view of the service and returns its exit status, if it is installed."""
    status = subprocess.run(_host_command(["service-status"])).returncode
    return None if status == NO_SUCH_UNIT else status


def _host_command(argv: list[str]) -> list[str]:
    launcher = read_environment().launcher
    cli = [str(launcher)] if launcher else [sys.executable, "-m", "lucebox"]
    return ["bash", str(bundled("share/host/main.sh")), *cli, "--", *argv]


def run_facts_script() -> dict[str, str]:
    argv = ["bash", str(bundled("share/host/facts.sh"))]
    facts = {}
    for line in subprocess.run(argv, capture_output=True, text=True).stdout.splitlines():
        name, _, value = line.partition("=")
        if value:
            facts[name] = value
    return facts
