"""Runs the thread pool under ThreadSanitizer."""

import subprocess

import pytest

from support.host import ROOT

pytestmark = pytest.mark.slow


def test_the_pool_has_no_race_and_visits_each_item_once(tmp_path):
    sources = ["tests/slow/pool_race.c", "engine_c/cpu/pool.c", "engine_c/core/common.c"]
    flags = ["-fsanitize=thread", "-O1", "-g", "-Iengine_c", "-Iengine_c/include"]
    subprocess.run(["cc", *flags, *sources, "-o", tmp_path / "race"], cwd=ROOT, check=True)
    # Older TSans cannot cope with the address randomisation of newer kernels.
    result = subprocess.run(["setarch", "-R", tmp_path / "race"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
