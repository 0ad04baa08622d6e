"""Runs the whole GPU check on the emulator, in a fresh clone that can reach only loopback."""

import json
import os
import subprocess

import pytest

from gpu_check.stages import STAGES
from support.host import ROOT

pytestmark = pytest.mark.slow
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def test_the_check_passes_with_the_kit_alone(tmp_path):
    if subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    checkout = tmp_path / "my checkout"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    subprocess.run(["make", "gpu-kit"], cwd=checkout, check=True)
    assert sum(file.stat().st_size for file in (checkout / "build/kit").iterdir()) < 55e6

    environment = {name: os.environ[name] for name in ("PATH", "HOME")}
    argv = [*OFFLINE, "make", "gpu-check", "GPU=emulated"]
    subprocess.run(argv, cwd=checkout, env=environment, check=True)
    text = (checkout / "build/gpu-check/report.json").read_text()
    stages = {stage["name"]: stage for stage in json.loads(text)["stages"]}
    assert list(stages) == list(STAGES)
    assert not (checkout / ".venv").exists()
    # Without transformers, `layers` is skipped.
    assert {name for name in stages if stages[name]["status"] != "passed"} <= {"layers"}
    assert stages["suites"]["results"]["tests"]["passed"] > 300
    assert str(tmp_path) not in text
