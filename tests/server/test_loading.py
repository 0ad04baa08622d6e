"""These tests cover the daemon from when it takes its port until its model is ready."""

import asyncio
import http.client
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx
import openai
import pytest

from lucebox.server.fleet import startup
from support.loading import progress_of, stalled_daemon
from support.serving import user, wait_until

PAGE = "https://chat.example"


def test_the_daemon_reports_progress_and_then_serves_on_the_same_connection(host, monkeypatch):
    with (
        stalled_daemon(host, monkeypatch) as server,
        closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection,
    ):
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "loading")
        assert int(health.headers["retry-after"]) > 0
        progress = health.json()["progress"]
        assert progress["stage"] == "downloading" and 0 < progress["done"] < progress["total"]
        assert progress["message"].startswith("Downloading owner/tiny")
        assert str(host.folder) not in health.text
        live = server.http.get("/health/live")
        assert (live.status_code, live.json()["status"]) == (200, "loading")
        assert "<title>lucebox" in server.http.get("/").text
        assert "/health" in server.get("/openapi.json")["paths"]

        with ThreadPoolExecutor(8) as clients:
            options = {"model": "any", "messages": user("hi"), "max_tokens": 1}
            chat = clients.submit(server.openai.chat.completions.create, **options)
            message = clients.submit(server.anthropic.messages.create, **options)
            polls = clients.map(server.get, ["/props", "/v1/models", "/metrics"])
            # This body is too big for the socket's buffers, so the daemon must drain it.
            connection.request("POST", "/v1/responses", b" " * (8 << 20))
            refusal = connection.getresponse()
            first_socket = connection.sock
            assert refusal.status == 503 and b"Downloading owner/tiny" in refusal.read()
        assert {poll["error"]["code"] for poll in polls} == {"model_loading"}
        for refused, error_type in (
            (chat, openai.APIStatusError),
            (message, anthropic.APIStatusError),
        ):
            with pytest.raises(error_type, match=r"Downloading owner/tiny.*: \d+%") as error:
                refused.result()
            assert error.value.status_code == 503 and error.value.response.headers["retry-after"]
        assert error.value.body["error"]["type"] == "overloaded_error"
        wait_until(lambda: f"{server.url} shows the progress" in server.log())
        assert "Listening" not in server.log()

        server.resume()
        wait_until(lambda: server.log().endswith(f"Listening on {server.url}\n"))
        assert server.log().count(" 503 ") == server.log().count("POST") == 3
        assert server.get("/health") == {"status": "ok"}
        connection.request("GET", "/v1/models")
        assert connection.getresponse().status == 200 and connection.sock is first_socket
        assert server.openai.chat.completions.create(**options).usage.completion_tokens == 1


def test_the_guard_and_cors_apply_during_the_load(host, monkeypatch):
    with stalled_daemon(host, monkeypatch, "--api-key", "k", "--allow-origin", PAGE) as server:
        get = server.http.get
        assert get("/props").status_code == 401
        assert get("/absent", headers={"x-api-key": "k"}).status_code == 404
        assert get("/health", headers={"host": "other.example"}).status_code == 403
        assert get("/health", headers={"origin": "https://other.example"}).status_code == 403
        allowed = get("/health", headers={"origin": PAGE})
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (503, PAGE)


def test_systemd_follows_a_rate_limit(host, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0lucebox-loading-{os.getpid()}")
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@lucebox-loading-{os.getpid()}")
        with stalled_daemon(host, monkeypatch, refusals=[(429, {"Retry-After": 300})]) as server:
            progress = progress_of(server)
            assert "300 s for the hub's rate limit" in progress["message"]
            assert progress["done"] is progress["total"] is None
            assert systemd.recv(999) == b"STATUS=Loading the model"
            assert systemd.recv(999).decode() == f"STATUS={progress['message']}"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_download_that_would_never_end(host, monkeypatch, signal_number):
    with stalled_daemon(host, monkeypatch) as server:
        server.process.send_signal(signal_number)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log() and "Listening" not in server.log()


def test_a_failed_load_ends_the_daemon_though_clients_are_connected(host, monkeypatch):
    with stalled_daemon(host, monkeypatch) as server:
        server.spoil()
        assert server.process.wait(30) == 1
        assert server.log().splitlines()[-1] == (
            "lucebox: model.safetensors of owner/tiny arrived damaged: try again"
        )
        assert "Traceback" not in server.log()
        with pytest.raises(httpx.TransportError):
            server.get("/health")


def test_a_request_that_is_held_gets_the_model_as_soon_as_it_is_there(server, monkeypatch):
    monkeypatch.setattr(startup, "HOLD_SECONDS", 600)

    async def ask_early():
        starting = startup.Startup()
        held = asyncio.create_task(starting.get())
        await starting.load(lambda: (server.chat_engine.settings, server.chat_engine))
        return await asyncio.wait_for(held, 30)

    assert asyncio.run(ask_early()).default.model is server.chat_engine
