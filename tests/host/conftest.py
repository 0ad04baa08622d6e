"""Runs the launcher with a stand-in for Docker."""

import os

import pytest

from support.containers import LAUNCHER, Container


@pytest.fixture
def user(host, monkeypatch):
    """Returns the user's home, which is the current folder too. It has no hub login or proxy."""
    for name in list(os.environ):
        if (
            name.startswith(("HF_", "HUGGING", "SSL_", "XDG_CACHE", "OLLAMA_"))
            or "proxy" in name.lower()
        ):
            monkeypatch.delenv(name)
    folder = host.folder / "the user"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def docker(host, user):
    host.write_config('[service]\nruntime = "docker"')
    host.has("docker")
    host.has("python3", "exit 1")
    return lambda *argv, **options: host.run(*argv, command=LAUNCHER, **options)


@pytest.fixture
def container(host, docker):
    """Runs a command, and returns the container that it started."""
    record = host.folder / "run"
    host.has("docker", f"""[[ $1 != run ]] || printf '%s\\0' "$@" >"{record}" """)

    def start(*argv):
        docker(*argv)
        return Container(record.read_text().split("\0")[:-1])

    return start
