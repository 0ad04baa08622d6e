"""The origins that `allow_origin` admits, as the guard and CORS answer them."""

import logging

import pytest

from lucebox.server.http.origins import AllowedOrigins
from lucebox.settings import Settings
from support.serving import scripted

EDITOR = "vscode-webview://1a2b3c4d5e"


def admits(setting, origin):
    return AllowedOrigins(Settings(allow_origin=setting).allow_origin).admits(origin)


@pytest.mark.parametrize(
    ("setting", "admitted", "refused"),
    [
        ("https://a.example", "https://a.example", "http://a.example https://a.example:1"),
        ("HTTPS://A.Example/", "https://a.example", "https://aXexample https://a.example.org"),
        ("https://a.example:443/chat", "https://a.example", "https://a.example:4430"),
        ("http://a, http://b http://c", "http://a http://b http://c", "http://d"),
        ("http://localhost:*", "http://localhost http://localhost:3", "http://localhost.example"),
        ("http://[::1]:*", "http://[::1]:3000", "http://1 http://[::2]:3000"),
        ("http://10.0.0.*:*", "http://10.0.0.7:3000", "http://10.0.0.example http://10.0.1.7"),
        ("*://localhost", "tauri://localhost http://localhost", "http://localhost:1"),
        ("chrome-extension://*", "chrome-extension://abc", "moz-extension://abc null"),
        (
            "https://*.a.example",
            "https://b.a.example https://c.b.a.example",
            "https://a.example https://ba.example https://b.a.example.org http://b.a.example",
        ),
        (
            "Apps",
            f"{EDITOR} vscode-file://vscode-app app://obsidian.md app://. file:// "
            "tauri://localhost http://tauri.localhost https://tauri.localhost",
            "null https://a.example http://tauri.localhost.example chrome-extension://abc",
        ),
        ("null", "null", "https://null"),
        ("*", "null https://a.example", ""),
    ],
)
def test_what_a_value_admits(setting, admitted, refused):
    origins = f"{admitted} {refused}".split()
    assert [origin for origin in origins if admits(setting, origin)] == admitted.split()


@pytest.mark.parametrize("value", ["localhost:3000", "http://localhost*", "app", "http://a.*"])
def test_a_value_that_is_no_origin_draws_a_warning(value, capsys):
    origins = AllowedOrigins([value, "apps", "*://a:*", "null", "file://"])
    origins.warn_of_malformed()
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"'{value}'" in warning
    assert not origins.admits("http://localhost.example") and not origins.admits("http://a.org")


def preflight(server, origin, **headers):
    asked = {"origin": origin, "access-control-request-method": "POST", **headers}
    return server.http.options("/v1/chat/completions", headers=asked)


def test_the_guard_and_cors_agree(tiny_model, caplog):
    caplog.set_level(logging.INFO, "lucebox")
    with scripted(tiny_model, allow_origin="apps,https://*.a.example", api_key="k") as server:
        for origin in (EDITOR, "https://b.a.example"):
            asked = preflight(server, origin, **{"access-control-request-private-network": "true"})
            answered = server.http.get("/props", headers={"origin": origin, "x-api-key": "k"})
            assert asked.headers["access-control-allow-private-network"] == "true"
            for response in (asked, answered):
                assert response.status_code == 200
                assert response.headers["access-control-allow-origin"] == origin

        other = "https://b.example"
        refusals = preflight(server, other), server.http.get("/health", headers={"origin": other})
        for response in refusals:
            assert response.status_code == 403 and f"add {other} to --allow-origin" in response.text
            assert "access-control-allow-origin" not in response.headers
        for host in ("b.a.example", "obsidian.md"):
            assert server.http.get("/health", headers={"host": host}).status_code == 403
    assert any("OPTIONS" in line and "allow_origin" in line for line in caplog.messages)


def test_the_refusal_of_an_editor_names_the_word_for_all_of_them(tiny_model):
    with scripted(tiny_model) as server:
        assert "add apps to --allow-origin" in preflight(server, EDITOR).text
        assert "any web page can send it" in preflight(server, "null").text
