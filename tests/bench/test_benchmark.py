import json
import re
import socket

import pytest

from lucebox.bench.client import Client, TimedReply
from lucebox.bench.connection import ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.smoke import run_smoke_test
from lucebox.bench.snapshot import BenchmarkSnapshot, run_suite
from lucebox.bench.suites import SUITES, SuiteConfig, agent, code
from lucebox.bench.tables import result_rows
from support import tiny
from support.serving import daemon


def measured(*samples, unit="tokens/s"):
    return Measurement(metric="m", case="c", unit=unit, samples=samples)


def test_intervals_match_the_textbook():
    assert measured(10, 12, 14).interval == pytest.approx((7.03, 16.97), abs=0.01)
    assert measured(*range(1, 32)).interval == pytest.approx((12.665, 19.335), abs=0.02)
    assert measured(*[1] * 8, 0, 0, unit="passed").interval == pytest.approx(
        (0.49, 0.943), abs=0.001
    )
    assert measured(5).interval is None and not measured(50).beats(measured(5, 5))
    assert measured(1, 1.01, unit="s").beats(measured(2, 2.01, unit="s"))


@pytest.mark.parametrize(
    ("reply", "works"),
    [
        (
            "Sure:\n```python\nfrom typing import List\ndef f(x: List): return x * 2\nf(0)\n```",
            True,
        ),
        ("def f(x):\n    return ' '.join('ab').count(' ') * 2 * x", True),
        ("def f(x): return x", False),
        ("I cannot.", False),
        ("def f(x):\n    import os\n    return 2 * x", False),
        ("def f(x): return open and 2 * x", False),
        ("def f(x): return x.__class__(2 * x)", False),
        ("def f(x): return len([0] * 10**10)", False),
    ],
)
def test_code_is_run_and_kept_pure(reply, works):
    assert code.is_correct(reply, "f", [([2], 4), ([3], 6)]) == works


def pass_samples(server, suite, **options):
    result = run_suite(suite, SuiteConfig(Client(server.url), runs=1, **options))
    assert not result.error
    return [m.samples for m in result.measures if m.unit == "passed"]


def test_suites_tell_right_from_wrong(server):
    server.model.says("Paris, 404")
    assert pass_samples(server, "quiz") == [[1, 0, 0, 0, 0, 1]]
    server.model.says("It is 55340.")  # The first seed hides this code.
    assert pass_samples(server, "needles", lengths=(600,)) == [[1, 0, 0]]
    assert 540 < len(server.model.prompt_tokens) < 700
    _, name, arguments = agent.tool_case(1)
    server.model.says(
        f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    )
    assert pass_samples(server, "tools") == pass_samples(server, "session", turns=3) == [[0, 1, 0]]


def test_a_session_falls_back_to_chat(server, monkeypatch):
    def absent(*_, **__):
        raise ServerError("not found", 404)

    monkeypatch.setattr(Client, "message", absent)
    server.model.says("No.")
    assert pass_samples(server, "session", turns=2) == [[0, 0]]
    assert "Done." in server.model.prompt


def test_smoke_finds_a_silent_server(server):
    server.model.says("")
    with pytest.raises(ServerError, match="no text"):
        list(run_smoke_test(Client(server.url)))


def test_smoke_passes_on_the_configured_server(host, smollm2):
    with daemon(smollm2, "--api-key", "sesame") as server:
        host.write_config(f'port = {server.url.rpartition(":")[2]}\napi_key = "sesame"')
        assert host.run("smoke").stdout.count("ok ") == 3
        assert "401" in host.refusal("smoke", "--url", server.url)


def test_benchmark_and_compare(host, tiny_model, tmp_path):
    def benchmark(name, chunk, *suites):
        flags = "--chunk", chunk, "--model-name", "<b>", "--max-ctx", "8k"
        with daemon(tiny_model, *flags) as server:
            options = "--url", f"{server.url}/v1", "--runs", 2, "--lengths", "300,1000k"
            table = host.run("benchmark", *options, *suites, "--out", tmp_path / name).stdout
        assert re.search(r"same reply as alone +10 at once +20/20 passed +84% to 100%", table)
        return tmp_path / f"{name}.json"

    before = benchmark("v1.a", 64)
    after = benchmark("v1.b", 128, "--suites", "frontiers,agreement")
    snapshot = BenchmarkSnapshot.read(before)
    assert list(snapshot.suites) == list(SUITES) and snapshot.host["cores"] >= 1
    assert ("decode rate", "7424 tokens") in snapshot.measurements

    table = host.run("benchmark", "compare", before, after, "--html", tmp_path / "both.html").stdout
    assert re.search(r"props.runtime.chunk +64 +128", table)
    assert re.search(r"same reply as alone .* \+0 points, in the noise", table)
    for name in ("v1.a.html", "both.html"):
        page = (tmp_path / name).read_text()
        assert "<rect" in page and not re.search(r"<script|<b>|src=|href=", page)


@pytest.mark.parametrize(
    ("samples", "unit", "change"),
    [
        ((20, 20.1, 19.9), "tokens/s", "+100%, better"),
        ((20, 20.1, 19.9), "s", "+100%, worse"),
        ((9, 11, 13), "tokens/s", "+10%, in the noise"),
        ((5,), "tokens/s", "-50%, one run"),
    ],
)
def test_a_change_counts_only_if_the_intervals_do_not_overlap(samples, unit, change):
    def snapshot(*samples):
        suites = {"frontiers": {"measures": [measured(*samples, unit=unit)]}}
        return BenchmarkSnapshot(url="", model="", props=None, host={}, suites=suites)

    _, row = result_rows([snapshot(10, 10.1, 9.9), snapshot(*samples)])
    assert row[-1] == change


def test_a_timed_reply_takes_its_rate_from_the_tokens_after_the_first():
    assert TimedReply(completion_tokens=11, ttft=3, latency=5).decode_rate == 5
    with pytest.raises(ServerError, match="too short to time"):
        _ = TimedReply(completion_tokens=1, ttft=3, latency=3).decode_rate


def test_stored_snapshots_of_format_1_still_open():
    stored = tiny.DATA / "benchmark-1.json"
    assert BenchmarkSnapshot.read(stored).model_dump(mode="json") == json.loads(stored.read_text())


def test_refusals(host, server, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "cannot reach" in host.refusal("benchmark", "--url", address)
    assert "no suite 'speed'" in host.refusal("benchmark", "--url", server.url, "--suites", "speed")
    assert "--lengths" in host.refusal("benchmark", "--url", server.url, "--lengths", "long")
    path = tmp_path / "x.json"
    path.write_text('{"format": 2}')
    assert "not a benchmark snapshot: format" in host.refusal("benchmark", "compare", path, path)
