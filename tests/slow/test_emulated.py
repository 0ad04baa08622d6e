"""Runs the GPU's slow tests on an emulator without sanitizers, which is ten times quicker."""

import os
import subprocess
import sys

import pytest

from support.foreign import ROOT, run

pytestmark = pytest.mark.slow


def test_experts_in_ram_and_splits_for_every_family(tmp_path):
    library = tmp_path / "liblucebox_emulated.so"
    makefile = ROOT / "engine_c/cuda/Makefile"
    run("make", "-j", os.cpu_count(), "-f", makefile, "SANITIZERS=", f"OUT={tmp_path}", library)
    environment = os.environ | {"LUCEBOX_CUDA_LIBRARY": str(library)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    argv = [sys.executable, "-m", "pytest", "-m", "slow", "--gpu", "cuda:0", "tests/cuda"]
    subprocess.run(argv, cwd=ROOT, env=environment, check=True)
