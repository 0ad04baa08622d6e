"""Installs other makers' clients, each apart from the rest, and runs them with only loopback."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from support.host import ROOT

# Outside the checkout, as they take 3.5 GB. They are kept between runs.
FOLDER = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "lucebox-tests")
NODE_MAJOR = 24
NODE_MINOR = 16  # OpenClaw needs this, and refuses Node.js 25.


def require(*programs):
    if not all(map(shutil.which, programs)) or platform.machine() != "x86_64":
        pytest.skip(f"needs {' and '.join(programs)}, on x86-64")


def _installed(packages, install):
    """Returns the folder of these pinned packages, and fills it the first time."""
    folder = FOLDER / "+".join(packages).replace("/", "-")
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / "complete").touch()
    return folder


@cache
def node_bin():
    """Returns the folder of a Node.js that every client accepts: the system's, or conda-forge's."""
    if node := shutil.which("node"):
        version = subprocess.check_output([node, "--print", "process.versions.node"], text=True)
        major, minor, _ = map(int, version.split("."))
        if major == NODE_MAJOR and minor >= NODE_MINOR:
            return Path(node).parent
    if not shutil.which("micromamba"):
        pytest.skip(f"needs Node.js {NODE_MAJOR}.{NODE_MINOR}, or micromamba to install it")
    package = f"nodejs={NODE_MAJOR}.{NODE_MINOR}"

    def install(folder):
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, package], check=True)

    return _installed([package], install) / "bin"


def from_npm(*packages):
    """Returns their node_modules."""
    require("npm")

    def install(folder):
        # Their install scripts would run them, outside the namespace.
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit"]
        subprocess.run(["npm", "install", *options, *packages], check=True)

    return _installed(packages, install) / "node_modules"


def from_pypi(*packages):
    """Returns the bin folder of a virtual environment of their own."""

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/python", "-m", "pip"]
        subprocess.run([*pip, "install", "--quiet", *packages], check=True)

    return _installed(packages, install) / "bin"


def run_offline(module, folder, *args):
    """Runs a module in a network namespace, and returns the report that it leaves in the folder."""
    require("unshare", "ip")
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    script = [sys.executable, "-m", module, folder, *args]
    subprocess.run([*unshare, *script], cwd=ROOT / "tests", check=True)
    return json.loads((folder / "report.json").read_text())


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a closed namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
