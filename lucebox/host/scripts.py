"""Runs the scripts in share/host. They are in bash because a Docker host need not have Python."""

import os
import subprocess
import sys
from typing import NoReturn

from lucebox.files import bundled
from lucebox.settings import read_environment


def exec_host_command(argv: list[str]) -> NoReturn:
    """Replaces this process with the script that runs a service or Docker command."""
    launcher = read_environment().launcher
    cli = [str(launcher)] if launcher else [sys.executable, "-m", "lucebox"]
    os.execvp("bash", ["bash", str(bundled("share/host/main.sh")), *cli, "--", *argv])


def run_facts_script() -> dict[str, str]:
    argv = ["bash", str(bundled("share/host/facts.sh"))]
    facts = {}
    for line in subprocess.run(argv, capture_output=True, text=True).stdout.splitlines():
        name, _, value = line.partition("=")
        if value:
            facts[name] = value
    return facts
