"""Replicas and real routers on loopback, from the very files in deploy/."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from support.host import ROOT
from support.loading import free_port
from support.outside import from_pypi, require
from support.serving import Server, daemon, wait_until

DEPLOY = ROOT / "deploy"
API_KEY = "open-sesame"
MODEL = "local"
REPLICA_ENV = dict(
    line.split("=")
    for line in (DEPLOY / "replica.env").read_text().splitlines()
    if not line.startswith("#")
)
(SMG_PACKAGE,) = (
    word for word in (DEPLOY / "smg.Dockerfile").read_text().split() if word.startswith("smg==")
)


def with_key(server):
    server.http.headers["authorization"] = f"Bearer {API_KEY}"
    return server


@contextmanager
def replicas(model, count, port=0):
    environment = os.environ | REPLICA_ENV | {"LUCEBOX_API_KEY": API_KEY}
    options = ["--model-name", MODEL, "--threads", 1, "--max-ctx", 2048]
    with ExitStack() as stack:
        servers = []
        for _ in range(count):
            server = stack.enter_context(daemon(model, *options, port=port, env=environment))
            stack.callback(server.process.send_signal, signal.SIGINT)  # This skips the drain.
            servers.append(with_key(server))
        yield servers


@contextmanager
def _router(argv, variables, port, is_ready):
    server = with_key(Server(f"http://127.0.0.1:{port}", API_KEY))
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(argv, env=os.environ | variables, stdout=log, stderr=log) as process,
    ):
        server.log = Path(log.name).read_text

        def has_started():
            assert process.poll() is None, server.log()
            with suppress(httpx.ConnectError):
                return is_ready(server.http)

        try:
            wait_until(has_started, 120)
            yield server
        finally:
            process.kill()


def haproxy_with(variables, wrapper=()):
    require("haproxy")
    port = free_port()
    argv = [*wrapper, "haproxy", "-f", DEPLOY / "haproxy.cfg"]
    variables = variables | {"LISTEN": f"127.0.0.1:{port}"}
    return _router(argv, variables, port, lambda http: http.get("/health").is_success)


def haproxy(servers):
    addresses = [server.url.removeprefix("http://") for server in servers]
    return haproxy_with({f"REPLICA_{n}": address for n, address in enumerate(addresses, 1)})


def smg(servers, command=(DEPLOY / "smg.sh",)):
    port = free_port()
    path = f"{from_pypi(SMG_PACKAGE)}{os.pathsep}{os.environ['PATH']}"
    argv = [*command, "--port", str(port), "--prometheus-port", str(free_port())]
    argv += ["--worker-urls", *(server.url for server in servers)]

    def has_all(http):
        return http.get("/readiness").json().get("healthy_workers") == len(servers)

    return _router(argv, {"PATH": path, "LUCEBOX_API_KEY": API_KEY}, port, has_all)


def round_robin(servers):
    """This is smg without the recipe, which would pin sessions under any policy."""
    local = [
        "--host",
        "127.0.0.1",
        "--prometheus-host",
        "127.0.0.1",
        "--disable-tokenizer-autoload",
    ]
    return smg(servers, ["smg", "launch", *local, "--api-key", API_KEY, "--policy", "round_robin"])
