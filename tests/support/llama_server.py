"""Runs llama.cpp's server on loopback, as an oracle."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from support.loading import free_port
from support.serving import wait_until


@contextmanager
def llama_server(path, *flags):
    """Yields an HTTP client for it."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")
    port = free_port()
    argv = ["llama-server", "--model", path, "--threads", "1", "--port", str(port), *flags]
    with (
        subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready, 120)
            yield client
        finally:
            process.kill()
