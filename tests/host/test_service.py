import os
import shlex
import shutil
import socket
import subprocess
import threading

import httpx
import pytest

from support.host import ROOT
from support.serving import Server

LAUNCHER = [ROOT / "lucebox.sh"]


@pytest.fixture
def unit(host, tiny_model, monkeypatch):
    host.has("systemctl")
    monkeypatch.setenv("LUCEBOX_MODEL", str(tiny_model))
    monkeypatch.setenv("LUCEBOX_PORT", "0")
    # The launcher, as seen through a path that needs quoting.
    (odd := host.folder / "100% my checkout").symlink_to(ROOT)
    monkeypatch.setenv("LUCEBOX_LAUNCHER", str(odd / "lucebox.sh"))
    assert "sudo loginctl enable-linger" in host.run("install").stderr
    return host.folder / "my config/systemd/user/lucebox.service"


def words(unit, key):
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith(f"{key}="))
    return shlex.split(line.removeprefix(f"{key}=").replace("%%", "%"))


def verify(unit):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    environment = os.environ | {"XDG_RUNTIME_DIR": str(unit.parent)}
    command = ["systemd-analyze", "--user", "verify", unit]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0 and "lucebox" not in result.stderr, result.stderr


def test_install_configures_enables_and_uninstall_keeps_the_config(host, unit):
    assert host.calls.index("systemctl --user daemon-reload") < host.calls.index(
        "systemctl --user enable lucebox"
    )
    assert [word.partition("=")[0] for word in words(unit, "Environment")] == [
        "PATH",
        "LUCEBOX_HOME",
    ]
    verify(unit)
    host.run("uninstall")
    assert host.config.exists() and not unit.exists()
    assert "not installed" in host.refusal("start")


def test_the_unit_is_ready_once_it_serves_and_drains_on_sigterm(unit):
    assert words(unit, "Type") == ["notify"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0lucebox-test-{os.getpid()}")
        systemd.settimeout(300)
        environment = dict(word.split("=", 1) for word in words(unit, "Environment"))
        environment |= {"NOTIFY_SOCKET": f"@lucebox-test-{os.getpid()}", "HOME": str(unit.parent)}
        with subprocess.Popen(words(unit, "ExecStart"), env=environment, cwd="/") as process:
            watchdog = threading.Timer(300, process.kill)
            watchdog.start()
            try:
                assert b"Loading" in systemd.recv(999)
                state, status = systemd.recv(999).decode().splitlines()
                assert state == "READY=1"
                server = Server(status.split()[-1])
                body = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": True}
                with server.http.stream("POST", "/v1/completions", json=body) as response:
                    process.terminate()
                    assert systemd.recv(999).startswith(b"STOPPING=1")
                    assert b'"finish_reason":"length"' in response.read()
                assert process.wait() == 0
                with pytest.raises(httpx.TransportError):
                    server.get("/health")
            finally:
                watchdog.cancel()
                process.kill()


def test_start_reports_success_or_shows_the_journal(host, unit):
    answers = '*Type) echo notify;; *ActiveState) echo "$state";; *StatusText) echo Serving;;'
    host.has("journalctl", "echo the cause")
    host.has("systemctl", f'state=active; case "$*" in {answers} esac')
    assert "Started. Serving" in host.run("restart").stdout
    host.has("systemctl", f'state=activating; case "$*" in {answers} esac')
    assert "the cause\nlucebox: the service did not start" in host.refusal("start", lines=None)
    assert host.calls[-2] == "systemctl --user stop lucebox"


def test_the_other_commands_reach_systemd(host, unit):
    for verb in ("stop", "enable", "disable", "status"):
        host.run(verb)
        assert host.calls[-1] == f"systemctl --user --no-pager {verb} lucebox"
    host.has("journalctl")
    host.run("logs", "-f")
    assert host.calls[-1] == "journalctl --user --unit lucebox --lines 200 -f"


@pytest.mark.parametrize("verb", ["install", "start", "status", "logs"])
def test_without_systemd_it_names_the_alternative(host, verb):
    assert "run 'lucebox serve'" in host.refusal(verb)


def test_install_refuses_what_the_service_would_not_see(host, unit, monkeypatch):
    monkeypatch.setenv("LUCEBOX_RUNTIME", "docker")
    assert "config set runtime docker" in host.refusal("install")
    assert "takes no '--dry-run'" in host.refusal("uninstall", "--dry-run", command=LAUNCHER)


def test_the_docker_unit(host):
    host.write_config(f'runtime = "docker"\ncontainer = "box"\nmodels = "{host.models}"')
    for name in ("systemctl", "docker"):
        host.has(name)
    host.run("install", command=LAUNCHER)
    unit = host.folder / "my config/systemd/user/lucebox.service"
    assert words(unit, "Type") == ["exec"] and words(unit, "ExecStop")[1:] == [
        "stop",
        "-t",
        "40",
        "box",
    ]
    assert any(call.endswith("lucebox:cpu lucebox download-models") for call in host.calls)
    verify(unit)
