"""Routing, admission, sessions and the settings behind them."""

import pytest

from lucebox.chat.compression.routing import (
    VERBATIM,
    PromptFacts,
    Route,
    Size,
    admit,
    ratio_for,
    routes,
)
from lucebox.chat.compression.sessions import MAX_SESSIONS, Session, Sessions
from lucebox.errors import LuceboxError
from lucebox.loader.sources import scorer_for
from lucebox.settings import Settings, load_settings

LONG, SHORT = PromptFacts(32000), PromptFacts(31999)
AGENT, LATER = LONG._replace(is_agentic=True), LONG._replace(is_continuation=True)
LATER_AGENT = AGENT._replace(is_continuation=True)
TENTH, QUARTER = Route("whole", 0.1), Route("whole", 0.25, cascade=False)
ROUTER, HISTORY = {"router": True}, {"history": True}


def settings(**values):
    return Settings(**{f"prefill_{k}": v for k, v in ({"compression": "auto"} | values).items()})


@pytest.mark.parametrize(
    ("request_", "values", "wanted"),
    [
        (LONG, {}, TENTH),
        (SHORT, {}, VERBATIM),
        (SHORT, {"compression": "always"}, TENTH),
        (LONG, {"keep_ratio": 1}, VERBATIM),
        (LONG, {"cascade": False}, Route("whole", 0.1, False)),
        (AGENT, {}, TENTH),
        (LATER_AGENT, {}, VERBATIM),
        (LONG._replace(session_ratio=0.05), {"curve": "1:0.5"}, Route("whole", 0.05)),
        (AGENT._replace(is_reprieved=True), {}, VERBATIM),
        (SHORT._replace(asked_ratio=0.3), {}, Route("whole", 0.3)),
        (LONG._replace(asked_ratio=1), {}, VERBATIM),
        (LONG, ROUTER, VERBATIM),
        (LONG._replace(session_ratio=0.1), ROUTER, TENTH),
        (AGENT, ROUTER, QUARTER),
        (AGENT._replace(tokens=100), ROUTER, VERBATIM),
        (AGENT._replace(session_ratio=0.025), ROUTER, QUARTER),
        (LATER_AGENT, ROUTER, QUARTER),
        (LATER_AGENT._replace(cached_tokens=lambda: 23999), ROUTER, QUARTER),
        (LATER_AGENT._replace(cached_tokens=lambda: 24000), ROUTER, VERBATIM),
        (LONG, HISTORY, VERBATIM),
        (LATER._replace(tokens=100), HISTORY, Route("aged")),
        (LATER_AGENT, HISTORY | ROUTER, Route("aged", cascade=False)),
        (LATER._replace(is_reprieved=True), HISTORY, VERBATIM),
    ],
)
def test_routes(request_, values, wanted):
    found = routes(request_, settings(**values))
    assert found[0] == wanted
    if not request_.asked_ratio and "keep_ratio" not in values:  # for what would not fit
        assert found[-1][:2] == ("whole", 0.5 if "curve" in values else 0.1)
    assert routes(request_, settings(**values | {"compression": "off"})) == [VERBATIM]


def test_the_curve_is_linear_between_its_points_and_flat_beyond():
    curved = settings(curve="100000:0.1 10000:0.5, 40000:.2", keep_ratio=0.9)
    ratios = [ratio_for(tokens, curved) for tokens in (1, 10000, 25000, 70000, 10**6)]
    assert ratios == pytest.approx([0.5, 0.5, 0.35, 0.15, 0.1])


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ([Size(999), Size(0, 999, 0.1)], 0),
        ([Size(1000), Size(0, 1000, 0.1)], 1),
        ([Size(100, 3000, 0.25), Size(100, 3000, 0.1)], 0),
        ([Size(100, 3400, 0.25), Size(100, 3400, 0.1)], 1),
        ([Size(950, 100, 0.25), Size(950, 100, 0.1)], 1),
        ([Size(100, 8990, 0.1)], 0),
        ([Size(9100), Size(100, 9000, 0.1)], None),
    ],
)
def test_admission_is_by_effective_size(sizes, wanted):
    assert admit(sizes, context=1000, reply=100) == wanted


def test_anchors_overshoot_by_half_and_never_into_the_reply():
    assert Size(100, 9900, 0.1).limit(room=9999) == 1500
    assert Size(5000, 10000, 0.1).limit(room=9999) == 6500
    assert Size(100, 9900, 0.1).limit(room=1200) == 1200
    assert Size(100, 9900, 0.1).limit(room=900) == 1090


@pytest.mark.parametrize(
    ("accepted", "ratio"), [(91, 0.09), (90, 0.095), (85, 0.1), (75, 0.1), (70, 0.105), (0, 0.11)]
)
def test_acceptance_steps_the_ratio(accepted, ratio):
    assert Session().after_turn(100, accepted, False) == Session(ratio, accepted / 100)


def test_acceptance_is_averaged_and_the_ratio_clamped():
    session = Session().after_turn(10, 10, False).after_turn(10, 0, False)
    assert session.acceptance == pytest.approx(0.7)
    for accepted, end in ((0, 0.2), (10, 0.025)):
        for _ in range(40):
            session = session.after_turn(10, accepted, False)
        assert session.ratio == end
    assert session.after_turn(0, 0, False) == session
    assert session.after_turn(10, 0, True) == session._replace(is_reprieved=True)


def test_a_reprieve_is_used_once_and_old_sessions_are_forgotten():
    sessions = Sessions()
    sessions.end_turn("a", 0, 0, True)
    assert [sessions.begin_turn("a").is_reprieved for _ in range(2)] == [True, False]
    for name in "ab":
        sessions.end_turn(name, 1, 0, False)
    for other in range(MAX_SESSIONS - 1):
        sessions.begin_turn("a")
        sessions.begin_turn(str(other))
    assert [sessions.begin_turn(name).ratio for name in "ab"] == [0.11, 0.1]


@pytest.mark.parametrize(
    "curve", ["", "0.5", "10:0", "10:1.5", "10:0.5 10:0.2", "10:0.5 x", "1:nan"]
)
def test_a_bad_curve_is_refused(curve):
    with pytest.raises(LuceboxError, match=r"--prefill-curve: .*TOKENS:RATIO"):
        load_settings(prefill_curve=curve)


def test_old_variables_work_with_one_warning(monkeypatch, capsys):
    monkeypatch.setenv("DFLASH_COMPRESS_ANCHOR_RADIUS", "5")
    assert [load_settings().prefill_anchor_radius for _ in range(2)] == [5, 5]
    assert capsys.readouterr().err.count("use PFLASH_COMPRESS_ANCHOR_RADIUS") == 1
    monkeypatch.setenv("PFLASH_COMPRESS_ANCHOR_RADIUS", "6")
    assert load_settings().prefill_anchor_radius == 6


def test_a_missing_scorer_is_fatal_and_an_idle_setting_warns(tmp_path, capsys):
    with pytest.raises(LuceboxError, match="needs a --prefill-drafter"):
        scorer_for(load_settings(prefill_compression="auto"))
    with pytest.raises(LuceboxError, match=r"gone\.gguf"):
        scorer_for(
            load_settings(prefill_compression="auto", prefill_drafter=f"{tmp_path}/gone.gguf")
        )
    assert not scorer_for(load_settings(prefill_router=True))
    assert "--prefill-router has no effect without" in capsys.readouterr().err
