"""These tests cover the access log, the metrics and the page's security policy."""

import logging
import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lucebox.chat.engine import ChatEngine
from lucebox.engine import ExpertStats
from support.serving import scripted, user, wait_until

LOGGER = "lucebox.server.http.access_log"


@pytest.fixture
def fresh_server(tiny_model, caplog):
    """The shared server has counted other tests' requests, so each test here gets its own."""
    caplog.set_level(logging.INFO, LOGGER)
    with scripted(tiny_model) as server:
        yield server


def samples(server):
    """Returns each sample's value, keyed by its name and the values of its labels."""
    values = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            values[sample.name, *sample.labels.values()] = sample.value
    return values


def test_each_request_is_one_line_without_its_prompt(fresh_server, caplog):
    fresh_server.model.says("abc")
    tokens = fresh_server.chat("a secret")["usage"]["prompt_tokens"]
    fresh_server.get("/health")
    fresh_server.http.get("/no%0Awhere")
    fresh_server.model.says("a", error=ValueError("a secret"))
    fresh_server.stream("/v1/messages", messages=user("hi"))
    fresh_server.model.says("a" * 3000, delay=0.02)
    with pytest.raises(httpx.ReadTimeout):
        fresh_server.http.post("/v1/responses", json={"input": "hi"}, timeout=0.5)

    def lines():
        return [record.getMessage() for record in caplog.records if record.name == LOGGER]

    wait_until(lambda: len(lines()) == 4)
    patterns = [
        rf"POST /v1/chat/completions 200 \S+s, prompt {tokens} \(0 cached\), reply 4 at \S+ tok.*",
        r"GET /no%0Awhere 404 \S+s: Not Found: GET /no\\nwhere",
        r"POST /v1/messages 200 .*, reply 0: internal error: see the server's log",
        r"POST /v1/responses 499 .*: cancelled",
    ]
    for pattern, line in zip(patterns, lines(), strict=True):
        assert re.fullmatch(pattern, line)


def test_metrics_add_up_to_what_the_clients_were_told(fresh_server):
    fresh_server.model.says("abc")
    usage = fresh_server.chat()["usage"]
    fresh_server.chat(status=400, n=0)
    fresh_server.http.get("/made/up")
    fresh_server.http.get("/responses/made-up")
    wait_until(lambda: fresh_server.load == (0, 0))
    found = samples(fresh_server)
    assert {key[1:]: n for key, n in found.items() if key[0] == "lucebox_requests_total"} == {
        ("/v1/chat/completions", "200"): 1,
        ("/v1/chat/completions", "400"): 1,
        ("/responses/{id}", "404"): 1,
        ("other", "404"): 1,
    }
    assert found["lucebox_tokens_total", "prompt"] == usage["prompt_tokens"]
    assert found["lucebox_step_tokens_total", "prefill"] == usage["prompt_tokens"]
    assert found["lucebox_tokens_total", "generated"] == usage["completion_tokens"] == 4
    assert found["lucebox_step_tokens_total", "decode"] == 3
    assert found["lucebox_first_output_seconds_count",] == 1
    assert found["lucebox_kv_pages", "running"] == 0 < found["lucebox_kv_pages", "free"]


def test_the_gauges_show_the_queue(fresh_server):
    fresh_server.model.says("a" * 3000, delay=0.02)
    body = {"messages": user("hi"), "stream": True, "n": 40}
    with (
        fresh_server.http.stream("POST", "/v1/chat/completions", json=body),
        fresh_server.http.stream("POST", "/v1/chat/completions", json=body),
    ):
        wait_until(lambda: samples(fresh_server)["lucebox_generations", "running"] == 64)
        assert samples(fresh_server)["lucebox_generations", "waiting"] == 16


def test_the_expert_cache_shows_only_if_experts_are_offloaded(fresh_server, monkeypatch):
    def expert_samples():
        return {key: value for key, value in samples(fresh_server).items() if "expert" in key[0]}

    assert not expert_samples()
    experts = ExpertStats(experts=32, capacity=8, hits=5, misses=3, fetched_bytes=4096)
    stats = fresh_server.chat_engine.stats._replace(experts=experts)
    monkeypatch.setattr(ChatEngine, "stats", stats)
    assert expert_samples() == {
        ("lucebox_offloaded_experts",): 32,
        ("lucebox_expert_cache_capacity",): 8,
        ("lucebox_expert_cache_lookups_total", "hit"): 5,
        ("lucebox_expert_cache_lookups_total", "miss"): 3,
        ("lucebox_expert_cache_fetched_bytes_total",): 4096,
    }


def test_the_page_is_open_and_may_load_nothing(tiny_model):
    with scripted(tiny_model, api_key="k") as server:
        page = server.http.get("/")
        assert page.headers["content-security-policy"].startswith("default-src 'none'")
        assert "<title>lucebox" in page.text and not re.search(r"https?:", page.text)
        assert server.http.get("/metrics").status_code == 401
