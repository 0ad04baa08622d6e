import os
import re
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
    # The launcher is reached through a path that needs quoting.
    checkout = host.folder / "100% my checkout"
    checkout.symlink_to(ROOT)
    monkeypatch.setenv("LUCEBOX_LAUNCHER", str(checkout / "lucebox.sh"))
    assert "sudo loginctl enable-linger" in host.run("install").stderr
    return host.folder / "my config/systemd/user/lucebox.service"


def unit_values(unit, key):
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith(f"{key}="))
    return shlex.split(line.removeprefix(f"{key}=").replace("%%", "%"))


def kept_variables(unit):
    """Reads the environment file with sh, whose rules within double quotes are systemd's."""
    file = unit.with_suffix(".env")
    script = ["/bin/sh", "-ac", '. "$0" && env -0', file]
    lines = subprocess.check_output(script, env={}, text=True).split("\0")[:-1]
    names = re.findall(r"(?m)^(\w+)=", file.read_text())
    variables = dict(line.split("=", 1) for line in lines)
    return {name: variables[name] for name in names if name in variables}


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
    assert [value.partition("=")[0] for value in unit_values(unit, "Environment")] == [
        "PATH",
        "LUCEBOX_HOME",
    ]
    verify(unit)
    host.run("uninstall")
    assert host.config.exists() and not list(unit.parent.glob("lucebox*"))
    assert "not installed" in host.refusal("start")


def test_the_unit_is_ready_once_it_serves_and_drains_on_sigterm(unit):
    assert unit_values(unit, "Type") == ["notify"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0lucebox-test-{os.getpid()}")
        systemd.settimeout(300)
        environment = dict(value.split("=", 1) for value in unit_values(unit, "Environment"))
        environment |= kept_variables(unit)
        environment |= {"NOTIFY_SOCKET": f"@lucebox-test-{os.getpid()}", "HOME": str(unit.parent)}
        environment["LUCEBOX_DRAIN_TIMEOUT"] = "600"
        with subprocess.Popen(unit_values(unit, "ExecStart"), env=environment, cwd="/") as process:
            watchdog = threading.Timer(300, process.kill)
            watchdog.start()
            try:
                assert b"Loading" in systemd.recv(999)
                while (message := systemd.recv(999).decode()).startswith("STATUS="):
                    pass  # A slow load reports its progress.
                state, status = message.splitlines()
                assert state == "READY=1"
                server = Server(status.split()[-1])
                body = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": True}
                with server.http.stream("POST", "/v1/completions", json=body) as response:
                    process.terminate()
                    stopping = systemd.recv(999).splitlines()
                    assert {b"STOPPING=1", b"EXTEND_TIMEOUT_USEC=615000000"} <= set(stopping)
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
    for command in ("stop", "enable", "disable", "status"):
        host.run(command)
        assert host.calls[-1] == f"systemctl --user --no-pager {command} lucebox"
    host.has("journalctl")
    host.run("logs", "-f")
    assert host.calls[-1] == "journalctl --user --unit lucebox --lines 200 -f"


@pytest.mark.parametrize("command", ["install", "start", "status", "logs"])
def test_without_systemd_it_names_the_alternative(host, command, monkeypatch):
    monkeypatch.setenv("LUCEBOX_PORT", "0")
    advice = "run `lucebox serve`" if command == "status" else "run 'lucebox serve'"
    assert advice in host.refusal(command)


def test_install_refuses_what_the_service_would_not_see(host, unit, monkeypatch):
    monkeypatch.setenv("LUCEBOX_RUNTIME", "docker")
    assert "config set runtime docker" in host.refusal("install")
    assert "takes no '--dry-run'" in host.refusal("uninstall", "--dry-run", command=LAUNCHER)


def test_an_api_key_in_the_shell_alone_is_named_and_not_shown(host, unit, monkeypatch):
    monkeypatch.setenv("LUCEBOX_API_KEY", "sesame")
    error = host.run("install").stderr
    assert "LUCEBOX_API_KEY" in error and "sesame" not in error
    host.run("config", "set", "api_key", "sesame")
    assert "LUCEBOX_API_KEY" not in host.run("install").stderr


def test_a_model_is_refused_under_its_alias_too(host, unit, monkeypatch):
    monkeypatch.delenv("LUCEBOX_MODEL")
    monkeypatch.setenv("DFLASH_TARGET", "owner/name")
    assert "DFLASH_TARGET sets: unset it, or run 'lucebox config set model owner/name'" in (
        host.refusal("install")
    )


def test_other_settings_in_the_shell_alone_are_named_and_not_pinned(host, unit, monkeypatch):
    monkeypatch.chdir(host.folder)
    monkeypatch.setenv("LUCEBOX_KV_CACHE_DIR", "kv")
    monkeypatch.setenv("DFLASH_BUDGET", "8")
    assert "not from DFLASH_BUDGET LUCEBOX_KV_CACHE_DIR:" in host.run("install").stderr
    assert not [name for name in kept_variables(unit) if name.startswith(("LUCEBOX", "DFLASH"))]
    host.run("config", "set", "kv_cache_dir", "kv")
    assert "not from DFLASH_BUDGET:" in host.run("install").stderr


def test_a_model_that_only_this_folder_has_is_named(host, unit, tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    monkeypatch.setenv("LUCEBOX_MODEL", "./tiny/")
    assert "config" not in host.run("install").stderr
    monkeypatch.delenv("LUCEBOX_MODEL")
    host.write_config(f'model = "tiny"\nmodels = "{host.models}"')
    assert "this folder, where the model tiny lies" in host.run("install").stderr


def test_the_service_gets_the_shells_variables(host, unit, monkeypatch):
    here = host.folder
    home = host.folder / "the user"
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(home))
    verbatim = {
        "HF_TOKEN": "hf_sesame",
        "HUGGING_FACE_HUB_TOKEN": "hf_sesame",
        "HF_ENDPOINT": "https://hub.example",
        "HF_HUB_OFFLINE": "1",
        "https_proxy": "http://me:sesame \"'$x`y`\\%h&#\n@proxy.example",
        "NO_PROXY": "localhost",
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_DEVICE_ORDER": "FASTEST_FIRST",
        "NVCC_CCBIN": "g++-12",
        "DOCKER_HOST": "ssh://box.example",
        "DOCKER_CONTEXT": "box",
        "LUCEBOX_HOST_HAS_CTK": "cdi",
    }
    paths = {
        "HF_HOME": ("~/hub", f"{home}/hub"),
        "HF_HUB_CACHE": ("./cache", f"{here}/cache"),
        "HUGGINGFACE_HUB_CACHE": ("$HOME/old", f"{home}/old"),
        "HF_TOKEN_PATH": ("../token", f"{here.parent}/token"),
        "XDG_DATA_HOME": ("/data", "/data"),
        "XDG_CACHE_HOME": ("my cache", f"{here}/my cache"),
        "CUDA_HOME": ("cuda", f"{here}/cuda"),
        "LUCEBOX_CUDA_LIBRARY": ("cuda.so", f"{here}/cuda.so"),
        "LD_LIBRARY_PATH": ("lib:/opt/lib:", f"{here}/lib:/opt/lib"),
        "SSL_CERT_FILE": ("ca.pem", f"{here}/ca.pem"),
    }
    for name, value in (verbatim | {name: typed for name, (typed, _) in paths.items()}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTHER_SECRET", "sesame")
    result = host.run("install")

    kept = kept_variables(unit)
    file = unit.with_suffix(".env")
    expected = verbatim | {name: meant for name, (_, meant) in paths.items()}
    assert {name: kept.get(name) for name in expected} == expected and "OTHER_SECRET" not in kept
    assert f"{file}: {' '.join(sorted(kept))}\n" in result.stdout
    assert f"EnvironmentFile={file}\n" in unit.read_text() and file.stat().st_mode & 0o777 == 0o600
    assert "sesame" not in f"{unit.read_text()} {result.stdout} {result.stderr} {host.calls}"
    verify(unit)


def test_installing_again_refreshes_the_variables(host, unit, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    host.run("install")
    file = unit.with_suffix(".env")
    file.chmod(0o644)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "Next: lucebox restart" in host.run("install").stdout
    assert not {"HF_TOKEN", "CUDA_VISIBLE_DEVICES"} & set(kept_variables(unit))
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_unit_with_no_file_of_variables_is_still_managed(host, unit):
    unit.with_suffix(".env").unlink()
    unit.write_text(re.sub("EnvironmentFile=.*\n", "", unit.read_text()))
    host.run("status")
    host.run("uninstall")
    assert not unit.exists()


def test_the_docker_unit(host):
    host.write_config(f'runtime = "docker"\ncontainer = "box"\nmodels = "{host.models}"')
    for name in ("systemctl", "docker"):
        host.has(name)
    host.run("install", command=LAUNCHER)
    unit = host.folder / "my config/systemd/user/lucebox.service"
    assert unit_values(unit, "Type") == ["exec"]
    assert unit_values(unit, "ExecStop")[1:] == ["stop", "box"]
    assert unit_values(unit, "TimeoutStopSec") == ["infinity"]
    assert any(call.endswith("lucebox:cpu lucebox download-models") for call in host.calls)
    verify(unit)
