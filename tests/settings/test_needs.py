"""No flag or variable is ignored in silence. tests/loader has the needs that take a model."""

import pytest

from lucebox.settings import Need, load_settings, warn_of_ignored
from lucebox.settings.needs import NEEDS, facts_of_settings
from lucebox.settings.schema import SECTIONS
from support.host import ROOT

ALWAYS_APPLY = {
    *("model", "quant", "models", "cache_dir", "target_device", "max_ctx", "threads", "chunk"),
    *("cache_type_k", "prefix_cache_budget", "kv_cache_dir", "speculation"),
    *("host", "port", "model_name", "api_key", "allow_origin", "drain_delay", "drain_timeout"),
    *("default_max_tokens", "chat_template_file", "runtime", "mmproj", "on_demand", "keep_alive"),
}
AUTO = {"prefill_compression": "auto"}


@pytest.fixture
def warnings(host, capsys):
    def for_flags(facts=None, **flags):
        settings = load_settings(**flags)
        warn_of_ignored(settings, facts or facts_of_settings(settings))
        return capsys.readouterr().err.replace("lucebox: warning: ", "").splitlines()

    return for_flags


def test_each_setting_has_needs_or_always_applies():
    assert sorted([*NEEDS, *ALWAYS_APPLY]) == sorted(SECTIONS)
    assert {need for needs in NEEDS.values() for need in needs} == set(Need)


def test_the_manual_lists_each_setting_that_has_needs():
    manual = (ROOT / "docs/settings.md").read_text()
    table = manual.partition("## Settings that have no effect")[2].partition("\n## ")[0]
    table = table.replace("the effort tiers", " ".join(f"`{n}`" for n in NEEDS if "effort" in n))
    for name in NEEDS:
        assert f"`{name}`" in table or f"All of `[{SECTIONS[name]}]`" in table


@pytest.mark.parametrize(
    ("flags", "ignored_with", "applied_with", "reason"),
    [
        ({"draft": "small"}, {"speculation": "off"}, {}, "with --speculation off"),
        ({"fa_window": 64}, {"speculation": "off"}, {}, "with --speculation off"),
        ({"ddtree_budget": 4}, {"speculation": "off"}, {}, "with --speculation off"),
        ({"kv_cache_budget": "1GB"}, {}, {"kv_cache_dir": "kv"}, "without --kv-cache-dir"),
        ({"device": "cuda:0"}, {"target_device": "cpu"}, {}, "beside --target-device"),
        ({"prefill_router": True}, {}, AUTO, "without --prefill-compression"),
        (
            {"prefill_threshold": 9},
            {"prefill_compression": "always"},
            AUTO,
            "unless --prefill-compression is auto",
        ),
        (
            {"prefill_threshold": 9},
            AUTO | {"prefill_history": True},
            AUTO,
            "beside --prefill-history",
        ),
        (
            {"prefill_keep_ratio": 0.5},
            AUTO | {"prefill_curve": "9:0.5"},
            AUTO,
            "beside --prefill-curve",
        ),
        (
            {"prefill_hot_messages": 4},
            AUTO,
            AUTO | {"prefill_history": True},
            "without --prefill-history",
        ),
        (
            {"stream_tool_calls": True},
            {"collapse_tool_bursts": True},
            {},
            "beside --collapse-tool-bursts",
        ),
        ({"max_models": 2}, {"on_demand": False}, {}, "with --no-on-demand"),
        ({"image": "mine"}, {}, {"runtime": "docker"}, "without --runtime docker"),
    ],
)
def test_a_flag_that_needs_another_setting(warnings, flags, ignored_with, applied_with, reason):
    (name,) = flags
    assert warnings(**flags, **ignored_with) == [
        f"--{name.replace('_', '-')} has no effect {reason}"
    ]
    assert warnings(**flags, **applied_with) == []


def test_a_warning_names_what_the_user_typed(warnings, monkeypatch):
    monkeypatch.setenv("DFLASH_BUDGET", "4")
    assert warnings(ddtree=False, speculation="off") == [
        "--no-ddtree has no effect with --speculation off",
        "DFLASH_BUDGET has no effect with --speculation off",
    ]


def test_the_file_may_hold_settings_for_later(host, warnings):
    host.write_config('draft = "small"\nkv_cache_budget = "1GB"\nprefill_router = true')
    assert warnings(speculation="off") == []


def test_a_value_that_asks_for_nothing_is_obeyed(warnings):
    assert warnings(speculation="off", draft="None", fa_window=0, draft_residency="auto") == []


def test_a_second_caller_warns_only_of_its_own_facts(warnings):
    flags = {"think_max_tokens": 100, "kv_cache_budget": "1GB"}
    assert warnings(**flags) == ["--kv-cache-budget has no effect without --kv-cache-dir"]
    assert warnings({Need.THINKING: False, Need.THINKING_LIMIT: False}, **flags) == [
        "--think-max-tokens has no effect on a model that does not think"
    ]
    assert warnings({Need.THINKING: True, Need.THINKING_LIMIT: True}, **flags) == []
