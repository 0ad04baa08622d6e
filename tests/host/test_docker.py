"""The Docker runtime's side on the host. The slow suite builds and runs the image."""

import shlex
import subprocess

import pytest

from lucebox.settings import load_settings
from support import drafts, tiny
from support.host import ROOT
from support.serving import daemon, wait_until

LAUNCHER = [ROOT / "lucebox.sh"]


@pytest.fixture
def docker(host):
    host.write_config('[service]\nruntime = "docker"')
    host.has("docker")
    host.has("python3", "exit 1")
    return lambda *words, **options: host.run(*words, command=LAUNCHER, **options)


def values(words, flag):
    return [words[i + 1] for i, word in enumerate(words) if word == flag]


def test_the_run_line_exposes_little(host, docker, monkeypatch):
    monkeypatch.setenv("LUCEBOX_API_KEY", "sesame")
    words = shlex.split(docker("print-run", "a model.gguf", "--port=9000").stdout)
    assert values(words, "--publish") == ["127.0.0.1:9000:8080"]
    mounts = [f"{host.models}:{host.models}", f"{host.config}:{host.config}:ro"]
    assert values(words, "--volume") == mounts
    assert "LUCEBOX_API_KEY" in words and "sesame" not in str(words)
    assert words[-3:] == ["lucebox:cpu", "serve", "a model.gguf"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        '\ufeff[SERVER]\r\nPORT = "9000" # "x"\r\n[model]\r\nmodels=\'~/a # b\'\r\n',
        'service.container = "box"\nservice.variant = "CPU"\nmodels = "here"\n# port = 1',
        '\ufeffcontainer = "box" # port = 2\nserver = {host = "::1", port = 9001}\n'
        'model_name = "a port = 3"',
        'port = 9_001\nhost = "0.0.0.0"\nimage = "registry.example/box"',
    ],
)
def test_bash_reads_the_config_as_python_does(host, monkeypatch, text):
    monkeypatch.delenv("LUCEBOX_MODELS")
    monkeypatch.setenv("HOME", str(host.folder))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    host.write_config(text)
    words, wanted = shlex.split(host.run("print-run").stdout), load_settings()
    assert values(words, "--publish") == [
        f"{wanted.host.replace('::1', '[::1]')}:{wanted.port}:8080"
    ]
    assert values(words, "--name") == [wanted.container]
    assert f"LUCEBOX_MODELS={wanted.models}" in words
    assert words[-2] == f"{wanted.image}:{wanted.variant}"


def test_paths_that_settings_or_words_name_are_mounted(host, docker, tiny_model, monkeypatch):
    host.write_config('runtime = "docker"\nkv-cache-dir = "kv"')
    monkeypatch.chdir(tiny_model.parent)
    words, kv = shlex.split(docker("print-run", "./tiny").stdout), host.config.parent / "kv"
    assert {f"{kv}:{kv}", f"{tiny_model}:{tiny_model}:ro"} <= set(values(words, "--volume"))
    assert words[-1] == str(tiny_model)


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
