"""Builds the image with buildah, which needs no Docker engine, and asks it a question."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from support.host import ROOT
from support.serving import wait_until

pytestmark = pytest.mark.slow
CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


@pytest.fixture
def buildah(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap", "ip"))):
        pytest.skip("needs root, buildah, debootstrap and iproute2")
    store = tmp_path / "store"
    yield ["buildah", "--storage-driver=vfs", f"--root={store}", f"--runroot={store}/run"]
    shutil.rmtree(store)


def output(*argv):
    return subprocess.check_output(list(map(str, argv)), text=True).strip()


def build(buildah, folder):
    root = folder / "debian"
    output("debootstrap", "--variant=minbase", "bookworm", root)
    # The base trusts what this host trusts, so that pip works behind the same mirrors.
    shutil.copy(CERTIFICATES, root / "etc/host.crt")
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host.crt\n")
    scratch = output(*buildah, "from", "scratch")
    output(*buildah, "add", scratch, root, "/")
    output(*buildah, "commit", "--rm", scratch, "localhost/base")
    options = "--isolation=chroot", "--format=docker", "--build-arg=BASE_IMAGE=localhost/base"
    output(*buildah, "build", *options, "--pull=false", "--tag=localhost/lucebox", ROOT)
    return json.loads(output(*buildah, "inspect", "localhost/lucebox"))["Docker"]["config"]


def test_the_image_serves_its_volume(buildah, tmp_path, smollm2):
    config = build(buildah, tmp_path)
    assert (config["User"], list(config["Volumes"])) == ("10001", ["/models"])
    volume = tmp_path / "models"
    shutil.copytree(smollm2, volume / "SmolLM2-135M-Instruct")
    shutil.chown(volume, 10001)
    container = output(*buildah, "from", "--pull=false", "localhost/lucebox")
    # The image's volume is removed, because buildah would mount it over ours.
    output(*buildah, "config", "--volume=/models-", container)
    run = [*buildah, "run", "--isolation=chroot", f"--volume={volume}:/models", container, "--"]

    # The server gets a network of its own, so that its fixed port is free.
    private = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [*private, *run, *config["Entrypoint"], *config["Cmd"]], stderr=log
        )
    try:
        wait_until(lambda: process.poll() or "Listening" in (tmp_path / "log").read_text(), 120)
        assert process.poll() is None, (tmp_path / "log").read_text()
        run_in_its_network = ["nsenter", f"--target={process.pid}", "--net", *run]
        healthcheck = [*run_in_its_network, *config["Healthcheck"]["Test"][1:]]
        wait_until(lambda: subprocess.run(healthcheck).returncode == 0, 120)
        assert output(*run_in_its_network, "entrypoint", "lucebox", "smoke").count("ok ") == 3
        assert output(*run, "entrypoint", "id", "-u") == "10001"
        assert list(volume.glob(".lucebox/cache/quantized/*"))
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.terminate()
        process.wait(60)
