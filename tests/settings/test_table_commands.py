"""The commands see a model's table as `serve` does, and never lose it."""

import json
import tomllib

import pytest
from typer.testing import CliRunner

from lucebox.cli.setup import commands
from lucebox.errors import LuceboxError
from support import several
from support.serving import daemon


@pytest.fixture
def run(host):
    several.write_models(host.models, ["alpha", "beta"])

    def invoke(*args):
        return CliRunner().invoke(commands, args, catch_exceptions=False)

    return invoke


def written(host):
    return tomllib.loads(host.config.read_text())


def test_config_sets_gets_and_shows_a_model_s_own(host, run):
    host.write_config("model = 'acme/alpha'\nmax_ctx = 100\nthreads = 1")
    run("config", "set", "max_ctx", "8k", "--model", "beta")
    run("config", "set", "keep_alive", "-1", "--model", "acme/beta")
    assert written(host)["models"] == {"beta": {"max_ctx": 8192, "keep_alive": "forever"}}
    for model, max_ctx in {"acme/beta": "8192", "alpha": "100", "other": ""}.items():
        assert run("config", "get", "max_ctx", "--model", model).stdout.strip() == max_ctx
    shown = json.loads(run("config", "show", "--json").stdout)
    assert (shown["max_ctx"]["value"], shown["models.beta.max_ctx"]["value"]) == (100, 8192)
    with pytest.raises(LuceboxError, match="port applies to the whole server"):
        run("config", "set", "port", "1", "--model", "beta")


def test_config_set_warns_of_what_will_not_count(host, run):
    host.write_config("model = 'acme/alpha'\n[models.alpha]\nmax_ctx = 100")
    assert "[models.alpha] has its own max_ctx" in run("config", "set", "max_ctx", "9").stderr
    assert run("config", "get", "max_ctx").stdout == "100\n"
    assert "no downloaded model" in run("config", "set", "chunk", "9", "--model", "betta").stderr


def test_check_and_configure_take_a_table_s_name(host, run):
    table = "# short\n[models.quick]\nmodel = 'acme/beta'  # mine\nmax_ctx = 128\nchunk = 16\n"
    host.write_config(f"chunk = 32\n{table}")
    checked = run("check", "quick")
    assert checked.exit_code == 0 and "128" in checked.stdout
    assert "from [models.quick]" in run("configure", "quick", "--overwrite").stdout
    assert host.config.read_text().endswith(table)
    sections = written(host)
    assert (sections["model"]["model"], sections["engine"]["chunk"]) == ("quick", 32)
    assert "max_ctx" not in sections["engine"] and "server" not in sections


def test_configure_remembers_what_profile_chose(host, run):
    host.write_config("chunk = 32\n[benchmark]\nwinner = 'chunk = 32'")
    run("configure", "acme/alpha", "--overwrite")
    assert "chunk 32" in written(host)["host"]["fitted"]


def test_a_daemon_gives_each_model_its_own(host, run):
    host.write_config(
        "model = 'acme/alpha'\nmax_ctx = 500\n[models.Beta]\nmax_ctx = 300\n"
        "[models.quick]\nmodel = 'acme/beta'\nmax_ctx = 200"
    )
    with daemon("quick") as server:
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "quick"
        for model, max_ctx in {"quick": 200, "beta": 300, "alpha": 500}.items():
            props = server.http.get("/props", params={"model": model}).json()
            assert props["default_generation_settings"]["n_ctx"] == max_ctx
