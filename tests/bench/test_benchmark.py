import json
import re
import socket

import pytest

from lucebox.bench.client import Client, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.smoke import smoke
from lucebox.bench.snapshot import Snapshot, run_suite
from lucebox.bench.suites import SUITES, Setup, agent, code
from support import tiny
from support.serving import daemon


def measure(*samples, unit="tokens/s"):
    return Measure(metric="m", case="c", unit=unit, samples=samples)


def test_intervals_match_the_textbook():
    assert measure(10, 12, 14).interval == pytest.approx((7.03, 16.97), abs=0.01)
    assert measure(*range(1, 32)).interval == pytest.approx((12.665, 19.335), abs=0.02)
    assert measure(*[1] * 8, 0, 0, unit="passed").interval == pytest.approx(
        (0.49, 0.943), abs=0.001
    )
    assert measure(5).interval is None and not measure(50).beats(measure(5, 5))
    assert measure(1, 1.01, unit="s").beats(measure(2, 2.01, unit="s"))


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


def shares(server, suite, **options):
    outcome = run_suite(suite, Setup(Client(server.url), runs=1, **options))
    assert not outcome.error
    return [m.samples for m in outcome.measures if m.unit == "passed"]


def test_suites_tell_right_from_wrong(server):
    server.model.says("Paris, 404")
    assert shares(server, "quiz") == [[1, 0, 0, 0, 0, 1]]
    server.model.says("It is 55340.")  # the code that the first seed hides
    assert shares(server, "needles", lengths=(600,)) == [[1, 0, 0]]
    assert 540 < len(server.model.prompt_tokens) < 700
    _, name, arguments = agent.errand(1)
    server.model.says(
        f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    )
    assert shares(server, "tools") == shares(server, "session", turns=3) == [[0, 1, 0]]


def test_a_session_falls_back_to_chat(server, monkeypatch):
    def absent(*_, **__):
        raise ServerError("not found", 404)

    monkeypatch.setattr(Client, "message", absent)
    server.model.says("No.")
    assert shares(server, "session", turns=2) == [[0, 0]]
    assert "Done." in server.model.prompt


def test_smoke_finds_a_silent_server(server):
    server.model.says("")
    with pytest.raises(ServerError, match="no text"):
        list(smoke(Client(server.url)))


def test_smoke_passes_on_the_configured_server(host, smollm2):
    with daemon(smollm2, "--api-key", "sesame") as server:
        host.write_config(f'port = {server.url.rpartition(":")[2]}\napi_key = "sesame"')
        assert host.run("smoke").stdout.count("ok ") == 3
        assert "401" in host.refusal("smoke", "--url", server.url)


def test_benchmark_and_compare(host, tiny_model, tmp_path):
    for name, chunk in (("a", 64), ("b", 128)):
        with daemon(
            tiny_model, "--chunk", chunk, "--model-name", "<b>", "--max-ctx", "8k"
        ) as server:
            options = "--url", f"{server.url}/v1", "--runs", 2, "--lengths", "300,1000k"
            suites = ("--suites", "frontiers,agreement") * (name == "b")
            table = host.run(
                "benchmark", *options, *suites, "--out", tmp_path / f"v1.{name}"
            ).stdout
        assert re.search(r"same reply as alone +10 at once +20/20 passed +84% to 100%", table)
    first = Snapshot.read(tmp_path / "v1.a.json")
    assert list(first.suites) == list(SUITES) and first.host["cores"] >= 1
    assert ("decode rate", "7424 tokens") in first.measures

    words = "benchmark", "compare", tmp_path / "v1.a.json", tmp_path / "v1.b.json"
    table = host.run(*words, "--html", tmp_path / "both.html").stdout
    assert re.search(r"props.runtime.chunk +64 +128", table) and "in the noise" in table
    for page in ((tmp_path / name).read_text() for name in ("v1.a.html", "both.html")):
        assert "<svg" in page and not re.search(r"<script|<b>|src=|href=", page)


def test_stored_snapshots_of_format_1_still_open():
    stored = tiny.DATA / "benchmark-1.json"
    assert Snapshot.read(stored).model_dump(mode="json") == json.loads(stored.read_text())


def test_refusals(host, server, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "cannot reach" in host.refusal("benchmark", "--url", address)
    assert "no suite 'speed'" in host.refusal("benchmark", "--url", server.url, "--suites", "speed")
    assert "--lengths" in host.refusal("benchmark", "--url", server.url, "--lengths", "long")
    (path := tmp_path / "x.json").write_text('{"format": 2}')
    assert "not a benchmark snapshot: format" in host.refusal("benchmark", "compare", path, path)
