"""What each of a daemon's models gets from flags, variables, the sections and its table."""

import pytest

from lucebox.settings import Settings, load_settings, scopes, warn_of_ignored
from lucebox.settings.needs import facts_of_settings, warn_of_ignored_by_pooling
from lucebox.settings.per_model import settings_for, with_table
from support.host import ROOT

CONFIG = """
model = "a"
model_name = "mine"
max_ctx = 100
quant = "q4_k"
device = "cuda:0"
chunk = 64
threads = 3
reasoning_default = "low"
think_max_tokens = 9
[models.a]
max_ctx = 200
threads = 4
[models.b]
threads = 5
[models.long]
model = "a"
max_ctx = 300
"""


def picked(settings, *names):
    return tuple(getattr(settings, name) for name in names)


def test_each_setting_has_one_scope():
    inherited = *scopes.INHERITED, *scopes.INHERITED_UNLESS_FITTED
    scoped = *scopes.DAEMON_WIDE, *scopes.NOT_INHERITED, *inherited
    assert sorted(scoped) == sorted(Settings.model_fields)


def test_the_manual_names_what_is_not_simply_inherited():
    manual = (ROOT / "docs/settings.md").read_text()
    section = manual.partition("## A model's own settings")[2].partition("\n## ")[0]
    names = *scopes.DAEMON_WIDE, *scopes.NOT_INHERITED, *scopes.INHERITED_UNLESS_FITTED
    assert [name for name in names if f"`{name}`" not in section and "effort_" not in name] == []


def test_the_default_s_table_lies_between_the_variables_and_the_sections(host, monkeypatch):
    host.write_config(CONFIG)
    assert picked(with_table(load_settings(), "a"), "max_ctx", "threads", "chunk") == (200, 4, 64)
    monkeypatch.setenv("LUCEBOX_THREADS", "6")
    assert picked(with_table(load_settings(max_ctx=50), "a"), "max_ctx", "threads") == (50, 6)


def test_another_model_inherits_only_what_suits_any(host):
    host.write_config(CONFIG)
    default = with_table(load_settings(tool_format="xml", kv_cache_dir="/kv"), "a")
    assert settings_for(default, "c", None).model_dump(exclude={"models"}) == Settings(
        model="c", device="cuda:0", chunk=64, threads=3, reasoning_default="low", kv_cache_dir="/kv"
    ).model_dump(exclude={"models"})
    assert settings_for(load_settings(threads=6), "b", "b").threads == 5


@pytest.mark.parametrize(
    "records",
    [
        "[host]\nfitted = ['device cuda:0', 'chunk 64']",
        "[host]\nfitted = ['device cuda:0']\n[benchmark]\nwinner = 'threads = 3, chunk = 64'",
    ],
)
def test_what_was_fitted_stays_with_the_configured_model(host, records):
    host.write_config(CONFIG + records)
    other = settings_for(load_settings(), "c", None)
    assert picked(other, "device", "chunk", "threads") == ("auto", 512, 3)
    assert other.source("chunk") == "default"
    configured = settings_for(load_settings(model="c"), "a", None)
    assert picked(configured, "device", "chunk") == ("cuda:0", 64)
    assert configured.is_fitted("device")


def test_the_configured_model_keeps_its_keys_when_another_is_the_default(host):
    host.write_config(CONFIG)
    default = load_settings(model="c", max_ctx=7)
    configured = settings_for(default, "a", None)
    assert picked(configured, "max_ctx", "quant", "think_max_tokens") == (100, "q4_k", 9)
    assert picked(default, "quant", "model_name") == ("auto", "mine") and not configured.model_name
    assert settings_for(default, "a", "a").max_ctx == 200


def test_a_table_defines_a_model_of_its_own(host):
    host.write_config(CONFIG)
    served = with_table(load_settings(model="long"), "long")
    requested = settings_for(load_settings(), "a", "long")
    for settings in (served, requested):
        assert picked(settings, "model", "model_name") == ("a", "long")
        assert picked(settings, "max_ctx", "quant") == (300, "auto")


def test_a_split_goes_with_its_devices(host):
    host.write_config(
        "target_device = 'cuda:0,cuda:1'\nsplit = [1, 2]\n"
        "[models.a]\ndevice = 'cpu'\n[models.b]\nsplit = [2, 1]"
    )
    settings = load_settings()
    for on_cpu in (with_table(settings, "a"), settings_for(settings, "a", "a")):
        assert picked(on_cpu, "devices", "split") == (("cpu",), None)
    assert with_table(settings, "b").split == (2, 1)
    host.write_config("[models.a]\ndevice = 'cuda:0,cpu'\nsplit = [1, 2]")
    assert with_table(load_settings(device="cpu"), "a").split is None


def test_an_inherited_flag_draws_no_second_warning(host, capsys):
    other = settings_for(load_settings(kv_cache_budget="1GB", reasoning_default="low"), "b", None)
    warn_of_ignored(other, facts_of_settings(other))
    warn_of_ignored_by_pooling(other, {})
    assert other.reasoning_default == "low" and capsys.readouterr().err == ""
