"""Each way of installing, from the last commit, serves from outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.serving import daemon

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    return subprocess.run(
        list(map(str, argv)), check=True, capture_output=True, text=True, **options
    )


def assert_serves(program, model, folder):
    with daemon(model, command=[program], cwd=folder) as server:
        response = server.chat("What is the capital of France?", temperature=0)
        assert "Paris" in response["choices"][0]["message"]["content"]
        assert server.get("/props")["model_card"]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip(tmp_path, smollm2, way):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    pip = tmp_path / "env/bin/pip"
    source = f"git+file://{ROOT}"
    if way == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (source,) = tmp_path.glob("lucebox-*.whl")
    run(pip, "install", source)
    assert_serves(tmp_path / "env/bin/lucebox", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)


def test_the_launcher_builds_once_and_again_when_sources_change(tmp_path, smollm2):
    checkout = tmp_path / "a checkout"
    run("git", "clone", ROOT, checkout)
    launcher = checkout / "lucebox.sh"
    assert_serves(launcher, "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    assert not run(launcher, "--version").stderr
    with (checkout / "engine_c/core/common.c").open("a") as source:
        source.write("\n")
    assert "building" in run(launcher, "--version").stderr
