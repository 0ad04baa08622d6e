"""What a router reads of one daemon. tests/slow/test_routers.py puts real ones before three."""

import pytest

from lucebox.errors import EngineError
from support.serving import CHAT, scripted, user, wait_until

PAGE_TOKENS = 64


def load_of(server):
    (load,) = server.get("/v1/loads")["loads"]
    return load


def gauge(server, name):
    (line,) = (line for line in server.http.get("/metrics").iter_lines() if line.startswith(name))
    return float(line.split()[-1])


def test_the_load_counts_requests_and_the_pages_that_they_hold(tiny_model):
    with scripted(tiny_model, prefix_cache_budget=1 << 24) as server:
        server.model.says("a" * 3000, delay=0.02)
        body = {"messages": user("a" * 300), "stream": True, "n": 40}
        with (
            server.http.stream("POST", CHAT, json=body),
            server.http.stream("POST", CHAT, json=body),
        ):
            wait_until(lambda: load_of(server)["num_running_reqs"] == 64)
            load = load_of(server)
            assert (load["num_waiting_reqs"], load["num_total_reqs"]) == (16, 80)
            assert load["num_used_tokens"] >= 64 * PAGE_TOKENS
            assert load["token_usage"] == load["num_used_tokens"] / load["max_total_num_tokens"]
            assert gauge(server, 'vllm:num_requests_running{model_name="tiny"}') == 64
            assert gauge(server, "vllm:num_requests_waiting") == 16
            assert load["token_usage"] <= gauge(server, "vllm:kv_cache_usage_perc") <= 1

        wait_until(lambda: server.load == (0, 0))
        cached = gauge(server, 'lucebox_kv_pages{state="cached"}')
        free = gauge(server, 'lucebox_kv_pages{state="free"}')
        load = load_of(server)
        assert cached > 0 and load["max_total_num_tokens"] == (cached + free) * PAGE_TOKENS
        assert load["num_used_tokens"] == load["token_usage"] == 0
        assert gauge(server, "vllm:kv_cache_usage_perc") == 0


def test_the_probes_need_no_key_but_the_load_does(tiny_model):
    with scripted(tiny_model, api_key="k") as server:
        assert server.get("/health") == server.get("/health/live") == {"status": "ok"}
        assert server.http.get("/v1/loads").status_code == 401
        assert server.http.get("/v1/loads", headers={"authorization": "Bearer k"}).is_success


def test_an_engine_that_has_failed_is_neither_ready_nor_live(tiny_model):
    def fail():
        raise EngineError("the device has failed")

    with scripted(tiny_model) as server:
        server.chat_engine.instance.engine._require_healthy = fail
        server.http.post(CHAT, json={"messages": user("hi")})
        wait_until(lambda: not server.chat_engine.is_alive)
        for path in ("/health", "/health/live"):
            response = server.http.get(path)
            assert (response.status_code, response.json()) == (503, {"status": "failed"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_header_names_a_response_that_is_stored(server, stream):
    server.model.says("a")
    body = {"input": "hi", "stream": stream}
    response = server.http.post("/v1/responses", json=body)
    response_id = response.headers["lucebox-response-id"]
    assert f'"id":"{response_id}"' in response.text
    assert server.openai.responses.retrieve(response_id).output_text == "a"
    unstored = server.http.post("/v1/responses", json=body | {"store": False})
    assert "lucebox-response-id" not in unstored.headers
