"""Ollama's own command, with OLLAMA_HOST pointing at a daemon."""

import json
import os
import subprocess

import pytest

from support import pooling, several
from support.outside import require
from support.serving import daemon

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require("ollama")
    models = several.write_models(tmp_path_factory.mktemp("models"), ["alpha", "beta", "embedder"])
    with daemon("acme/alpha", "--models", models, "--threads", 1) as running:
        yield running


@pytest.fixture
def ollama(server, tmp_path):
    def run(*arguments, status=0):
        variables = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)}
        result = subprocess.run(
            ["ollama", *arguments], env=variables, input="", capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


def rows(table):
    return {line.split()[0]: line for line in table.splitlines()[1:]}


def test_list_and_show(ollama):
    assert rows(ollama("list")).keys() == {"alpha", "beta", "embedder"}
    words = " ".join(ollama("show", "beta").split())
    assert "architecture llama" in words and "Capabilities completion" in words
    assert "FROM beta" in ollama("show", "beta", "--modelfile")


def test_run_ps_and_stop(ollama, server):
    reply = server.post("/api/generate", model="beta", prompt="hi", stream=False, think=False)
    printed = ollama("run", "beta", "hi", "--think=false", "--keepalive=3h", "--nowordwrap")
    assert printed.split() == reply["response"].split()
    running = rows(ollama("ps"))
    assert "100% CPU" in running["alpha"] and "Forever" in running["alpha"]
    assert "3 hours from now" in running["beta"]
    ollama("stop", "beta")
    assert "beta" not in rows(ollama("ps"))
    assert "couldn't find model" in ollama("stop", "delta", status=1)


def test_run_an_embedding_model(ollama):
    assert len(json.loads(ollama("run", "embedder", "hi"))) == pooling.SIZE


def test_pull_and_rm_say_what_to_do(ollama):
    ollama("pull", "beta")
    assert "lucebox pull" in ollama("pull", "delta", status=1)
    assert "lucebox rm" in ollama("rm", "beta", status=1)
