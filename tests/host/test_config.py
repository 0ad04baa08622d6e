import json
import tomllib
from pathlib import Path

import pytest

from lucebox.engine.nvcc import find_compilers
from lucebox.errors import LuceboxError
from lucebox.host.configure import set_setting
from lucebox.settings import load_settings
from lucebox.settings.schema import SECTIONS
from support import tiny
from support.host import ROOT
from support.serving import daemon

PLAIN = """format = 1

[model]
quant = "q4_k"
cache_dir = "~/fast"

[engine]
max_ctx = 32768  # my note
"""


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("32768", '"32768"'),
        PLAIN.replace("32768", '"32k"'),
        PLAIN.replace("32768", "' 32 K'"),
        PLAIN.replace("32768", "32_768.0"),
        PLAIN.upper().replace("FAST", "fast"),
        PLAIN.replace("max_ctx", "max-ctx").replace("format = 1", ""),
        PLAIN.replace("[model]", "").replace("[engine]", ""),
        PLAIN + 'threads = ""\n[host]\ncores = 99\n',
    ],
)
def test_the_file_is_read_as_people_save_it(host, text):
    host.write_config(text)
    for _ in range(2):
        settings = load_settings()
        assert (settings.quant, settings.max_ctx, settings.threads) == ("q4_k", 32768, None)
        assert settings.cache_dir == Path.home() / "fast"
        set_setting("max_ctx", "32k")
    assert "my note" in host.config.read_text().lower()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("32768", "32k", r"line 8.*sizes such as 32k, need quotes"),
        ("32768", '"lots"', "line 8: max_ctx: Input should be a valid integer"),
        ("32768", "true", "line 8: max_ctx: Input should be a whole number"),
        ("32768", "-1", "line 8: max_ctx: Input should be greater"),
        ("q4_k", "q4", "line 4: quant: Input should be 'auto', 'none', 'q8_0' or 'q4_k'"),
        ("max_ctx", "maxctx", "line 8: there is no setting .*did you mean 'max_ctx'"),
        ("[engine]", "[engin]", r"line 8: max_ctx belongs under \[engine\]"),
        ("# my note", "\nMAX_CTX = 5", "line 9: max_ctx is set twice"),
        ("~/fast", "~nobody-at-all/x", "line 5: cache_dir: .* unknown user"),
        ("# my note", "\n[host]\napi_key = 'x'", r"line 10: api_key belongs under \[server\]"),
        ("format = 1", "format = 2", "line 1: this lucebox reads format 1, not 2"),
    ],
)
def test_an_error_names_its_line(host, old, new, message):
    host.write_config(PLAIN.replace(old, new))
    with pytest.raises(LuceboxError, match=rf"config\.toml.*{message}"):
        load_settings()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chunk", '"4096.0"', 4096),
        ("prefill_keep_ratio", '"0.5"', 0.5),
        ("kv_cache_budget", '"4096"', 4096),
        ("kv_cache_budget", "2e9", 2_000_000_000),
        ("raw_frontier", '"False"', False),
        ("raw_frontier", "0", False),
        ("stream_tool_calls", '"yes"', True),
    ],
)
def test_numbers_and_switches_are_read_in_any_spelling(host, name, text, expected):
    host.write_config(f"{name} = {text}")
    assert getattr(load_settings(), name) == expected


def test_another_encoding_is_named(host):
    host.write_config(PLAIN.encode("utf-16"))
    assert "line 1: save the file as UTF-8" in host.refusal("config", "show")


def test_precedence_and_sources(host, monkeypatch):
    host.write_config("max_ctx = 100\nthreads = 1\nchunk = 1\nmodel_cards_dir = 'cards'")
    monkeypatch.setenv("DFLASH_MAX_CTX", "200")
    monkeypatch.setenv("LUCEBOX_THREADS", "2")
    settings = load_settings(threads="3")
    assert [
        (settings.plain(n), settings.source(n)) for n in ("threads", "max_ctx", "chunk", "port")
    ] == [
        (3, "flag"),
        (200, "environment"),
        (1, "config"),
        (8080, "default"),
    ]
    assert settings.model_cards_dir == host.config.parent / "cards"
    monkeypatch.setenv("LUCEBOX_MAX_CTX", "300")
    assert load_settings().max_ctx == 300


def test_a_bad_variable_of_the_process_is_named_wherever_it_is_read(monkeypatch):
    monkeypatch.setenv("LUCEBOX_IN_IMAGE", "perhaps")
    for read in (load_settings, find_compilers):
        with pytest.raises(LuceboxError, match="LUCEBOX_IN_IMAGE: Input should be a valid boolean"):
            read()


def test_show_get_and_set(host):
    host.write_config(PLAIN.replace("32768", '"broken"'))
    host.run("config", "set", "engine.max_ctx", "8k")
    host.run("config", "set", "api-key", "sesame")
    host.run("config", "set", "quant", "")
    assert "Input should be" in host.refusal("config", "set", "port", "web")
    assert "did you mean 'threads'" in host.refusal("config", "get", "treads")
    assert host.run("config", "get", "max_ctx").stdout == "8192\n"
    shown = json.loads(host.run("config", "show", "--json").stdout)
    assert shown["quant"] == {"value": "auto", "source": "default"}
    assert "sesame" not in str(shown) + host.run("config", "show").stdout
    assert host.config.stat().st_mode & 0o777 == 0o600
    assert tomllib.loads(host.config.read_text())["server"] == {"api_key": "sesame"}


def test_configure_then_serve(host, tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    assert "one for each usable" in host.run("configure", tiny_model.name).stdout
    host.run("config", "set", "api_key", "sesame")
    first = host.config.read_text()
    assert "--overwrite" in host.refusal("configure")
    host.run("configure", tiny_model.name, "--overwrite", "--max-ctx", "1k")
    assert host.config.with_name("config.toml.1.bak").read_text() == first
    written = tomllib.loads(host.config.read_text())
    assert (written["format"], written["autotune"]["source"]) == (1, "heuristic")
    with daemon(cwd="/") as server:
        assert "1024 tokens (config)" in server.log() and "required (config)" in server.log()
    with daemon(tiny.write_gguf(host.folder / "other.gguf")) as server:
        assert "4096 tokens for a prompt" in server.log()


def test_configure_replaces_a_broken_file_and_downloads_nothing(host):
    host.write_config("not toml")
    host.run("configure", "--overwrite")
    assert load_settings().model.startswith("HuggingFaceTB/") and not host.models.exists()


def test_a_file_of_format_1_still_opens_whole(host, monkeypatch):
    monkeypatch.delenv("LUCEBOX_MODELS")
    text = (tiny.DATA / "config-1.toml").read_text()
    host.write_config(text)
    settings = load_settings()
    stored = tomllib.loads(text)
    for section in set(SECTIONS.values()) & set(stored):
        assert {name: settings.plain(name) for name in stored[section]} == stored[section]


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [name for name in SECTIONS if f"`{name}`" not in manual] == []
