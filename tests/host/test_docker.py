"""Tests the host's side of the Docker runtime. The slow suite builds and runs the image."""

import re
import shlex
import subprocess

import pytest

from lucebox.server.daemon import CLOSING_SECONDS
from lucebox.settings import Settings, load_settings
from support import drafts, tiny
from support.containers import LAUNCHER, flag_values, touch
from support.host import ROOT
from support.serving import daemon, wait_until


def test_the_run_line_exposes_little(host, docker, monkeypatch):
    monkeypatch.setenv("LUCEBOX_API_KEY", "sesame")
    argv = shlex.split(docker("print-run", "a model.gguf", "--port=9000").stdout)
    assert flag_values(argv, "--publish") == ["127.0.0.1:9000:8080"]
    mounts = [f"{host.models}:{host.models}", f"{host.config}:{host.config}:ro"]
    assert flag_values(argv, "--volume") == mounts
    assert "LUCEBOX_API_KEY" in argv and "sesame" not in str(argv)
    assert argv[-3:] == ["lucebox:cpu", "serve", "a model.gguf"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        '\ufeff[SERVER]\r\nPORT = "9000" # "x"\r\n[model]\r\nmodels=\'~/a # b\'\r\n',
        'service.container = "box"\nservice.variant = "CPU"\nmodels = "here"\n# port = 1',
        '\ufeffcontainer = "box" # port = 2\nserver = {host = "::1", port = 9001}\n'
        'model_name = "a port = 3"',
        'port = 9_001\nhost = "0.0.0.0"\nimage = "registry.example/box"',
        '"port" = 9002\n[service]\n\'container\' = "box"',
        'models = "a \\"b\\" \\\\n" # "c"\nallow_origin = ["a", "port = 3"]',
        "models = 'a \\n'\nserver = {model_name = 'b, port = 3', port = 9003}",
    ],
)
def test_bash_reads_the_config_as_python_does(host, monkeypatch, text):
    monkeypatch.delenv("LUCEBOX_MODELS")
    monkeypatch.setenv("HOME", str(host.folder))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    host.write_config(text)
    argv = shlex.split(host.run("print-run").stdout)
    expected = load_settings()
    assert flag_values(argv, "--publish") == [
        f"{expected.host.replace('::1', '[::1]')}:{expected.port}:8080"
    ]
    assert flag_values(argv, "--name") == [expected.container]
    assert f"LUCEBOX_MODELS={expected.models}" in argv
    assert argv[-2] == f"{expected.image}:{expected.variant}"


def test_bash_has_the_defaults_of_python():
    scripts = [ROOT / "lucebox.sh", *(ROOT / "share/host").glob("*.sh")]
    text = "\n".join(script.read_text() for script in scripts)
    defaults = set(re.findall(r"\$\((?:lowercase_)?setting (\w+) ([\w.]+)", text))
    assert {"host", "port", "runtime", "device", "image", "container"} <= dict(defaults).keys()
    assert defaults == {(name, str(Settings().plain(name))) for name, _ in defaults}


@pytest.mark.parametrize("flag", ["--host", "--port", "--port="])
def test_an_address_needs_its_value(docker, flag):
    assert "needs a value" in docker("print-run", flag, status=1).stderr


def test_docker_waits_for_as_long_as_the_server_may_drain(host, docker, monkeypatch):
    def stop_timeout(*flags):
        argv = shlex.split(docker("print-run", *flags).stdout)
        (seconds,) = flag_values(argv, "--stop-timeout")
        return int(seconds) - CLOSING_SECONDS

    assert stop_timeout() == 30
    host.write_config('runtime = "docker"\ndrain_timeout = 1_200')
    monkeypatch.setenv("LUCEBOX_DRAIN_DELAY", "08")
    assert stop_timeout() == 1208
    assert stop_timeout("--drain-delay", "5", "--drain-timeout=60") == 65
    assert "a plain number, not '5m'" in docker("print-run", "--drain-delay=5m", status=1).stderr


@pytest.mark.parametrize("command", ["serve", "download-models"])
def test_the_shells_variables_reach_the_container(user, container, monkeypatch, command):
    variables = {
        "HF_TOKEN": "hf_sesame",
        "HUGGING_FACE_HUB_TOKEN": "hf_sesame",
        "HF_HUB_OFFLINE": "1",
        "https_proxy": "http://me:sesame@proxy.example:3128",
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_DEVICE_ORDER": "FASTEST_FIRST",
        "SSL_CERT_FILE": str(touch(user / "company.pem")),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:3128")
    inside = container(command)
    assert variables.items() <= inside.variables.items() and "sesame" not in str(inside.argv)
    assert inside.access(user / "company.pem") == "ro"
    assert ("HTTP_PROXY" in inside.variables) == ("--network" in inside.argv)


@pytest.mark.parametrize("command", ["serve", "check"])
def test_gpus_are_requested_in_the_hosts_way(host, container, monkeypatch, command):
    def request():
        argv = container(command).argv
        return flag_values(argv, "--gpus"), flag_values(argv, "--device")

    host.has("grep", 'if [[ $* == */etc/cdi* ]]; then exit 0; fi; PATH=${PATH#*:} exec grep "$@"')
    assert request() == ([], [])
    monkeypatch.setenv("LUCEBOX_VARIANT", "cuda")
    assert request() == ([], ["nvidia.com/gpu=all"])
    monkeypatch.setenv("LUCEBOX_HOST_HAS_CTK", "runtime")
    assert request() == (["all"], [])
    (host.folder / "bin/grep").unlink()
    monkeypatch.setenv("LUCEBOX_HOST_HAS_CTK", "cdi")
    assert request() == ([], ["nvidia.com/gpu=all"])


def test_other_commands_run_in_the_image_with_the_hosts_facts(host, docker):
    host.has("systemctl")
    docker("check", "--json")
    assert "--env LUCEBOX_HOST_HAS_SYSTEMD=1" in host.calls[-1]
    assert host.calls[-1].endswith("lucebox:cpu lucebox check --json")
    assert not any(call.startswith("python3") for call in host.calls)


def test_build_and_pull(host, docker, monkeypatch):
    docker("build", "--no-cache")
    assert host.calls[-1] == f"docker build --target cpu --tag lucebox:cpu --no-cache {ROOT}"
    assert "no image is published" in docker("pull", status=1).stderr
    monkeypatch.setenv("LUCEBOX_IMAGE", "registry.example/box")
    docker("pull")
    assert host.calls[-1] == "docker pull registry.example/box:cpu"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 1", "Docker is not reachable"),
        ("[[ $1 != image ]]", "run 'lucebox build'"),
        ("echo true", "running already"),
    ],
)
def test_serve_refuses(host, docker, script, message):
    host.has("docker", script)
    assert message in docker("serve", status=1).stderr


def test_serve_clears_a_stopped_container_and_stops_its_own(host, docker):
    stopped = host.folder / "stopped"
    run = f"for _ in {{1..600}}; do [[ -e {stopped} ]] && break; sleep 0.05; done"
    host.has(
        "docker", f"case $1 in container) echo false;; stop) touch {stopped};; run) {run};; esac"
    )
    with subprocess.Popen([*LAUNCHER, "serve"]) as process:
        wait_until(lambda: any(call.startswith("docker run") for call in host.calls))
        process.terminate()
        assert process.wait() == 0
    assert "docker rm lucebox" in host.calls and host.calls[-1] == "docker stop lucebox"


def test_in_the_image_the_sole_model_is_served(host, monkeypatch):
    monkeypatch.setenv("LUCEBOX_IN_IMAGE", "1")
    (host.models / "draft").mkdir(parents=True)
    assert "holds none" in host.refusal("serve", "--port", 0)
    for name in ("a.gguf", "draft/d.gguf"):
        tiny.write_gguf(host.models / name)
    with daemon() as server:
        assert server.get("/props")["model_path"] == str(host.models / "a.gguf")
    drafts.write(host.models / "draft/c-misfit", {"num_target_layers": 64})
    with daemon() as server:
        assert "c-misfit is left out" in server.log()
        assert server.get("/props")["model"]["draft_path"] == str(host.models / "draft/d.gguf")
    tiny.write_gguf(host.models / "b.gguf")
    assert "holds a.gguf, b.gguf" in host.refusal("serve", "--port", 0)


@pytest.mark.parametrize(
    "line",
    ["pull owner/name", "ls", "ps", "rm name", "stop name", "status", "start -h", "serve -h"],
)
def test_commands_about_models_and_help_run_in_the_image(host, docker, line):
    docker(*line.split())
    assert host.calls[-1].endswith(f"lucebox:cpu lucebox {line}")


def test_run_gets_its_model_and_its_input_and_its_text_stays(user, container):
    model = touch(user / "a.gguf")
    inside = container("run", "--effort", "low", "a.gguf", "a.gguf", "is --runtime native bad?")
    assert inside.argv[-3:] == [str(model), "a.gguf", "is --runtime native bad?"]
    assert inside.access(model) and "--interactive" in inside.argv


def test_status_in_docker_is_the_services_if_that_is_installed(host, docker):
    touch(host.folder / "my config/systemd/user/lucebox.service")
    host.has("systemctl", "[[ $* != *status* ]] || exit 3")
    docker("status", status=3)
    assert host.calls[-1].endswith("lucebox:cpu lucebox status")
    docker("stop")
    assert host.calls[-1] == "systemctl --user --no-pager stop lucebox"
