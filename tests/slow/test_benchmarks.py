"""Runs the timing scripts briefly on a tiny model, so that none falls behind the code unseen.

The GPU check runs gpu.py and scaling.py, and test_memory.py runs random_model.py.
"""

import json
import re
import subprocess
import sys

import pytest
from probes import TOKEN_IDS
from tokenizers.models import BPE
from versus import BENCHMARKS

from support import tiny
from support.host import ROOT
from support.serving import daemon

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": TOKEN_IDS.stop, "max_position_embeddings": 8192}
    tokenizer = tiny.byte_tokenizer()
    last = TOKEN_IDS.stop - 1
    tokenizer.add_tokens([f"<{index}>" for index in range(last - tokenizer.get_vocab_size())])
    letters = tokenizer.get_vocab(with_added_tokens=False)
    tokenizer.model = BPE(letters | {"ĀĀ": last}, [("Ā", "Ā")])  # llama.cpp insists on a merge.
    path = tmp_path_factory.mktemp("benchmarks") / "tiny.gguf"
    return tiny.write_gguf(path, tiny.BASE | sizes, tokenizer=tokenizer)


def run(script, *args, check=True):
    argv = [sys.executable, ROOT / "benchmarks" / script, *args]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=check).stdout


def test_versus(model, tmp_path):
    peer = tmp_path / "peer.py"
    peer.write_text('print(\'{"prefill": 1e4, "decode": 1e3}\')')
    out = tmp_path / "speed.json"
    rows = ["1.7b-q8", "deep", "rows", "clients", "gap", "start", "idle"]
    run("versus.py", model, "--peer", peer, "--out", out, "--turns=1", "--rows", *rows)
    results = json.loads(out.read_text())["rows"]
    for name in rows:
        assert len(results[name]["figures"]) == len(BENCHMARKS[name].figures)
    assert results["1.7b-q8"]["medians"]["roofline GB/s"] > 0
    assert "</svg>" in out.with_suffix(".svg").read_text()


def test_peer(model):
    pytest.importorskip("llama_cpp")
    rates = json.loads(run("peer.py", model, "--depth=64", "--threads=1"))
    assert list(rates) == ["prefill", "decode"]


def test_disk_cache(model):
    assert "median: longest gap" in run("disk_cache.py", model, "--runs=1")


def test_overhead(model):
    assert re.search(r"slower\na 30000-token request", run("overhead.py", model, "--pairs=2"))


def test_host_gap(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    table = run("host_gap.py", "--runs=1").splitlines()[2:]
    assert len(table) == 8 and all(float(line.split("|")[2]) > 0 for line in table)


def test_responsiveness(model):
    with daemon(model) as server:
        # Its exit status depends on the times that it measures.
        output = run("responsiveness.py", server.url, "--clients=2", "--probes=2", check=False)
    assert "generations running" in output


def test_speculation(model):
    assert run("speculation.py", model, model, "--tokens=16").count("with the draft model") == 3


def test_worst_case(model):
    assert run("worst_case.py", model, "--pairs=2").count("plain decoding") == 2
