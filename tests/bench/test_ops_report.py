"""Tests `lucebox bench --ops`. The clock is replaced wherever a figure is checked."""

import json
import subprocess

import pytest

from lucebox.bench.engine import DECODE_TOKENS, EngineBench
from lucebox.bench.ops import op_costs
from lucebox.engine import Program
from lucebox.settings import load_settings
from support import families
from support.serving import COMMAND


def costs_at_a_microsecond_an_op(model, monkeypatch):
    monkeypatch.setattr(Program, "timed_step", lambda p, *_: dict.fromkeys(p.graph.ops, 1e-6))
    bench = EngineBench(load_settings(model=str(model), quant="none", chunk=256), depth=100)
    costs = op_costs(bench, runs=1)
    prefill = {(cost.kind, cost.role): cost for cost in costs["prefill"]}
    decode = {(cost.kind, cost.role): cost for cost in costs["decode"]}
    return bench.model, prefill, decode


def test_ops_are_grouped_across_layers_with_their_work(tiny_model, monkeypatch):
    model, prefill, decode = costs_at_a_microsecond_an_op(tiny_model, monkeypatch)
    layers = model.config.num_hidden_layers
    graph = model.program.graph
    gate = graph.tensors["model.layers.0.mlp.gate_proj.weight"]
    key = "gated", "mlp.gate_proj + up_proj"

    assert prefill[key].count == layers > 1
    assert [prefill[key].ms, decode[key].ms] == pytest.approx([layers / 1000] * 2)
    assert prefill[key].share == pytest.approx(layers / len(graph.ops))
    rows = (256 * (layers - 1) + 1) / layers  # The last layer's FFN sees only the output row.
    assert prefill[key].rate == pytest.approx(rows * 2 * gate.rows * gate.columns / 1000)
    assert decode[key].rate == pytest.approx(2 * gate.nbytes / 1000)
    mean_depth = 100 + DECODE_TOKENS // 2
    cached = mean_depth * graph.caches[0].token_bytes(model.plan.limits.kv_types)
    assert decode["attention", ""].rate == pytest.approx(cached / 1000)
    assert prefill["rope", ""].rate is decode["rope", ""].rate is None


def test_roles_name_a_fused_matrix_once_and_a_constant_as_such(tmp_path, monkeypatch):
    _, _, decode = costs_at_a_microsecond_an_op(families.write(tmp_path, "lfm2moe"), monkeypatch)
    assert ("matmul", "conv.in_proj") in decode
    assert ("route", "mlp.experts.e_score_correction_bias + constant") in decode


def test_only_the_experts_in_use_count(tmp_path, monkeypatch):
    folder = families.write(tmp_path, "qwen35moe")
    model, _, decode = costs_at_a_microsecond_an_op(folder, monkeypatch)
    (experts,) = (cost for cost in decode.values() if cost.kind == "experts")
    stacks = sum(t.nbytes for t in model.plan.tensors if ".experts." in t.name) / experts.count
    used = model.config.num_experts_per_tok / model.config.num_experts
    assert used < 1 and experts.rate == pytest.approx(stacks * used / 1000)


def test_the_command(tiny_model):
    argv = [*COMMAND, "bench", tiny_model, "--ops", "--runs", "1"]
    report = json.loads(subprocess.check_output([*argv, "--json"]))
    for phase in ("prefill", "decode"):
        shares = [cost["share"] for cost in report["ops"][phase]]
        assert sum(shares) == pytest.approx(1) and shares == sorted(shares, reverse=True)
    text = subprocess.check_output(argv, text=True)
    assert "GMAC/s" in text and text.count("self_attn.q_proj + k_proj + v_proj") == 2
