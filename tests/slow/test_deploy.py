"""Checks the compose and Kubernetes files as far as can be done without Docker or a cluster."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from lucebox.server.daemon import CLOSING_SECONDS
from lucebox.server.http.guard import PATHS_WITHOUT_KEY
from lucebox.settings import Settings
from support import tiny
from support.host import ROOT
from support.hub import hub
from support.outside import from_pypi, require, run_offline
from support.routers import DEPLOY, REPLICA_ENV
from support.serving import daemon

pytestmark = pytest.mark.slow

STOP_SECONDS = sum(map(int, REPLICA_ENV.values())) + CLOSING_SECONDS


def in_dockerfile(instruction):
    return re.search(rf"(?m)^{instruction} (\S+)", (ROOT / "Dockerfile").read_text())[1]


PORT = int(in_dockerfile("EXPOSE"))


def assert_are_settings(variables):
    assert {name.removeprefix("LUCEBOX_").lower() for name in variables} <= {*Settings.model_fields}


def test_compose_agrees_with_the_image():
    require("docker-compose")
    argv = ["docker-compose", "--profile", "*", "config", "--format", "json"]
    variables = os.environ | {"LUCEBOX_MODEL": "owner/model"}
    keyless = subprocess.run(argv, cwd=DEPLOY, env=variables, capture_output=True, text=True)
    assert keyless.returncode and "choose a key" in keyless.stderr
    output = subprocess.check_output(argv, cwd=DEPLOY, env=variables | {"LUCEBOX_API_KEY": "k"})
    services = json.loads(output)["services"]
    haproxy = services.pop("haproxy")
    smg = services.pop("smg")

    for gpu, replica in enumerate(services.values()):
        assert replica["stop_grace_period"] == "{}m{}s".format(*divmod(STOP_SECONDS, 60))
        assert REPLICA_ENV.items() <= replica["environment"].items()
        assert_are_settings(replica["environment"].keys() - {"HF_TOKEN"})
        assert replica["volumes"][0]["target"] == in_dockerfile("VOLUME")
        assert replica["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == [
            str(gpu)
        ]
        (alias,) = replica["networks"]["default"]["aliases"]
        assert haproxy["environment"]["REPLICAS_DNS"] == f"{alias}:{PORT}"
        assert "ports" not in replica
    assert smg["command"][1:] == [f"http://{name}:{PORT}" for name in services]
    assert haproxy["ports"][0]["host_ip"] == smg["ports"][0]["host_ip"] == "127.0.0.1"


def test_kubernetes_fits_its_schemas_and_agrees_with_the_image(tmp_path):
    require("kubectl")
    rendered = tmp_path / "all.yaml"
    rendered.write_bytes(subprocess.check_output(["kubectl", "kustomize", DEPLOY]))
    validator = from_pypi("kubernetes-validate==1.37.0") / "kubernetes-validate"
    subprocess.run([validator, "--strict", rendered], check=True)
    objects = {
        (each["kind"], each["metadata"]["name"]): each
        for each in yaml.safe_load_all(rendered.read_text())
    }

    replicas = objects["StatefulSet", "lucebox"]["spec"]
    pod = replicas["template"]["spec"]
    (container,) = pod["containers"]
    variables = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert REPLICA_ENV.items() <= variables.items()
    assert_are_settings(variables)
    assert pod["terminationGracePeriodSeconds"] == STOP_SECONDS
    assert pod["securityContext"]["fsGroup"] == int(in_dockerfile("USER"))
    assert container["ports"][0]["containerPort"] == PORT
    assert container["volumeMounts"][0]["mountPath"] == in_dockerfile("VOLUME")
    for probe in ("readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["path"] in PATHS_WITHOUT_KEY

    service = replicas["serviceName"]
    assert objects["Service", service]["spec"]["selector"] == replicas["selector"]["matchLabels"]
    (smg,) = objects["Deployment", "lucebox-smg"]["spec"]["template"]["spec"]["containers"]
    urls = [f"http://lucebox-{index}.{service}:{PORT}" for index in range(replicas["replicas"])]
    assert smg["args"][1:] == urls


def test_haproxy_follows_a_name_and_lets_a_stream_outlive_it(tmp_path, tiny_model):
    require("haproxy", "mount")
    assert run_offline("support.discovery", tmp_path, tiny_model)["stream_outlived_the_name"]


def send_slowly(out, body):
    time.sleep(1)  # The other daemons come to the same file meanwhile.
    out.write(body)


def test_replicas_that_share_a_folder_download_once(host, monkeypatch):
    tiny.write_safetensors(host.folder / "hub/owner/tiny")
    with hub(host.folder / "hub") as source, ExitStack() as stack, ThreadPoolExecutor(3) as starts:
        monkeypatch.setenv("HF_ENDPOINT", source.url)
        monkeypatch.setenv("HF_HOME", str(host.folder / "hf"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        source.send = send_slowly
        servers = starts.map(stack.enter_context, [daemon("owner/tiny") for _ in range(3)])
        replies = [server.chat(max_tokens=4)["choices"] for server in servers]
    assert replies[0] == replies[1] == replies[2]
    assert source.downloads and len(source.downloads) == len(set(source.downloads))
