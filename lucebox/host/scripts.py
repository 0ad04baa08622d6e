"""Runs share/host. Those commands are in bash, because a Docker host need not have Python."""

import os
import subprocess
import sys
from typing import NoReturn

from lucebox.files import bundled
from lucebox.settings import Process


def hand_over(*words: str) -> NoReturn:
    launcher = Process().launcher
    cli = [str(launcher)] if launcher else [sys.executable, "-m", "lucebox"]
    os.execvp("bash", ["bash", str(bundled("share/host/main.sh")), *cli, "--", *words])


def probed_facts() -> dict[str, str]:
    command = ["bash", str(bundled("share/host/facts.sh"))]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return {key: value for key, _, value in (line.partition("=") for line in lines) if value}
