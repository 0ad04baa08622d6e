import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lucebox import machine
from lucebox.loader.plan import make_plan
from lucebox.loader.sources import graph_for
from lucebox.settings import load_settings
from support.host import ROOT
from support.serving import daemon

pytestmark = pytest.mark.slow


def peak_and_plan(model):
    """The daemon's peak memory after one request, its plan, and the tokens that it held."""
    with daemon(model) as server:
        used = server.chat("Count the waves. " * 300, max_tokens=8)["usage"]["total_tokens"]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    settings = load_settings(model=str(model))
    plan = make_plan(graph_for(settings), settings, machine.available_memory())
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024, plan, used


def assert_lean(model):
    peak, plan, used = peak_and_plan(model)
    allowed, estimate = (
        1.1 * plan.weight_bytes + plan.footprint.sequence(used) + 300e6,
        plan.estimate(used),
    )
    print(f"peak {peak / 1e6:.0f} MB, estimate {estimate / 1e6:.0f}, allowed {allowed / 1e6:.0f}")
    assert peak <= allowed
    assert estimate == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_peak_memory_at_real_widths(family, tmp_path):
    script, path = ROOT / "benchmarks/random_model.py", tmp_path / "m.gguf"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, script, family, path], check=True, env=environment)
    assert_lean(path)
    path.unlink()


@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM3-3B"])
def test_peak_memory_while_quantising(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LUCEBOX_HOME", str(tmp_path))
    assert_lean(f"HuggingFaceTB/{model}")


@pytest.mark.parametrize(
    ("size", "quant"), [("135M", "Q4_K_M"), ("1.7B", "Q4_K_M"), ("1.7B", "Q8_0")]
)
def test_peak_memory_from_gguf(gguf_of, size, quant):
    assert_lean(gguf_of(size, quant))
