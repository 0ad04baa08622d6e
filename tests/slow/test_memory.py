"""These tests hold the memory plan's estimate to what a real daemon takes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lucebox import machine
from lucebox.loader.footprint import CACHE_SLACK_BYTES
from lucebox.loader.graphs import graph_for
from lucebox.loader.planner import make_plan
from lucebox.settings import load_settings
from support.host import ROOT
from support.serving import daemon

pytestmark = pytest.mark.slow


def assert_peak_is_as_planned(model):
    with daemon(model) as server:
        tokens = server.chat("Count the waves. " * 300, max_tokens=8)["usage"]["total_tokens"]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
    settings = load_settings(model=str(model))
    model_graph = graph_for(settings)
    plan = make_plan(model_graph, settings, machine.available_memory())
    allowed = 1.1 * plan.weight_bytes + plan.footprint.sequence(tokens) + 300e6
    estimate = plan.estimate(tokens)
    print(f"peak {peak / 1e6:.0f} MB, estimate {estimate / 1e6:.0f}, allowed {allowed / 1e6:.0f}")
    assert peak <= allowed
    # The plan counts half a huge page of waste for each cache, and one length may waste 0 or all.
    rounding = CACHE_SLACK_BYTES * len(model_graph.graph.caches)
    assert estimate == pytest.approx(peak, abs=0.03 * peak + rounding)


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_peak_memory_at_real_widths(family, tmp_path):
    script = ROOT / "benchmarks/random_model.py"
    path = tmp_path / "m.gguf"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, script, family, path], check=True, env=environment)
    assert_peak_is_as_planned(path)
    path.unlink()


@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM3-3B"])
def test_peak_memory_while_quantising(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LUCEBOX_HOME", str(tmp_path))
    assert_peak_is_as_planned(f"HuggingFaceTB/{model}")


@pytest.mark.parametrize(
    ("size", "quant"), [("135M", "Q4_K_M"), ("1.7B", "Q4_K_M"), ("1.7B", "Q8_0")]
)
def test_peak_memory_from_gguf(gguf_of, size, quant):
    assert_peak_is_as_planned(gguf_of(size, quant))
