"""These tests cover routes, budgets, sessions and the parsing of their settings."""

import pytest

from lucebox.chat.compression.budget import TokenBudget, choose_budget
from lucebox.chat.compression.routing import (
    UNCOMPRESSED,
    PromptFacts,
    Route,
    Scope,
    candidate_routes,
    configured_ratio,
)
from lucebox.chat.compression.sessions import MAX_SESSIONS, Session, SessionStore, TurnOutcome
from lucebox.errors import LuceboxError
from lucebox.loader.graphs import scorer_graph_for
from lucebox.settings import Settings, load_settings

LONG = PromptFacts(32000)
SHORT = PromptFacts(31999)
AGENT = LONG._replace(is_agentic=True)
LATER = LONG._replace(is_continuation=True)
LATER_AGENT = AGENT._replace(is_continuation=True)

TENTH = Route(Scope.WHOLE_PROMPT, 0.1)
QUARTER = Route(Scope.WHOLE_PROMPT, 0.25, cascade=False)

ROUTER = {"prefill_router": True}
HISTORY = {"prefill_history": True}


def auto_settings(**values):
    return Settings(**{"prefill_compression": "auto"} | values)


@pytest.mark.parametrize(
    ("facts", "values", "wanted"),
    [
        (LONG, {}, TENTH),
        (SHORT, {}, UNCOMPRESSED),
        (SHORT, {"prefill_compression": "always"}, TENTH),
        (LONG, {"prefill_keep_ratio": 1}, UNCOMPRESSED),
        (LONG, {"prefill_cascade": False}, TENTH._replace(cascade=False)),
        (AGENT, {}, TENTH),
        (LATER_AGENT, {}, UNCOMPRESSED),
        (
            LONG._replace(session_ratio=0.05),
            {"prefill_curve": "1:0.5"},
            Route(Scope.WHOLE_PROMPT, 0.05),
        ),
        (AGENT._replace(follows_failed_turn=True), {}, UNCOMPRESSED),
        (SHORT._replace(requested_ratio=0.3), {}, Route(Scope.WHOLE_PROMPT, 0.3)),
        (LONG._replace(requested_ratio=1), {}, UNCOMPRESSED),
        (LONG, ROUTER, UNCOMPRESSED),
        (LONG._replace(session_ratio=0.1), ROUTER, TENTH),
        (AGENT, ROUTER, QUARTER),
        (AGENT._replace(tokens=100), ROUTER, UNCOMPRESSED),
        (AGENT._replace(session_ratio=0.025), ROUTER, QUARTER),
        (LATER_AGENT, ROUTER, QUARTER),
        (LATER_AGENT._replace(count_cached_tokens=lambda: 23999), ROUTER, QUARTER),
        (LATER_AGENT._replace(count_cached_tokens=lambda: 24000), ROUTER, UNCOMPRESSED),
        (LONG, HISTORY, UNCOMPRESSED),
        (LATER._replace(tokens=100), HISTORY, Route(Scope.OLD_MESSAGES)),
        (LATER_AGENT, HISTORY | ROUTER, Route(Scope.OLD_MESSAGES, cascade=False)),
        (LATER._replace(follows_failed_turn=True), HISTORY, UNCOMPRESSED),
    ],
)
def test_the_preferred_route_and_the_last_fallback(facts, values, wanted):
    settings = auto_settings(**values)
    routes = candidate_routes(facts, settings)
    assert routes[0] == wanted
    if not facts.requested_ratio:
        assert routes[-1].keep_ratio == configured_ratio(facts.tokens, settings)
    switched_off = auto_settings(**values | {"prefill_compression": "off"})
    assert candidate_routes(facts, switched_off) == [UNCOMPRESSED]


def test_the_curve_is_linear_between_its_points_and_flat_beyond():
    settings = auto_settings(prefill_curve="100000:0.1 10000:0.5, 40000:.2", prefill_keep_ratio=0.9)
    ratios = [configured_ratio(tokens, settings) for tokens in (1, 10000, 25000, 70000, 10**6)]
    assert ratios == pytest.approx([0.5, 0.5, 0.35, 0.15, 0.1])


@pytest.mark.parametrize(
    ("budgets", "wanted"),
    [
        ([TokenBudget(999), TokenBudget(0, 999, 0.1)], 0),
        ([TokenBudget(1000), TokenBudget(0, 1000, 0.1)], 1),
        ([TokenBudget(100, 3000, 0.25), TokenBudget(100, 3000, 0.1)], 0),
        ([TokenBudget(100, 3400, 0.25), TokenBudget(100, 3400, 0.1)], 1),
        ([TokenBudget(950, 100, 0.25), TokenBudget(950, 100, 0.1)], 1),
        ([TokenBudget(100, 8990, 0.1)], 0),
        ([TokenBudget(9100), TokenBudget(100, 9000, 0.1)], None),
    ],
)
def test_a_prompt_is_admitted_by_its_compressed_size(budgets, wanted):
    assert choose_budget(budgets, context=1000, reply_tokens=100) == wanted


def test_anchors_overshoot_by_half_and_never_into_the_reply():
    assert TokenBudget(100, 9900, 0.1).limit(room=9999) == 1500
    assert TokenBudget(5000, 10000, 0.1).limit(room=9999) == 6500
    assert TokenBudget(100, 9900, 0.1).limit(room=1200) == 1200
    assert TokenBudget(100, 9900, 0.1).limit(room=900) == 1090


@pytest.mark.parametrize(
    ("accepted", "ratio"), [(91, 0.09), (90, 0.095), (85, 0.1), (75, 0.1), (70, 0.105), (0, 0.11)]
)
def test_acceptance_steps_the_ratio(accepted, ratio):
    assert Session().after_turn(TurnOutcome(100, accepted)) == Session(ratio, accepted / 100)


def test_acceptance_is_averaged_and_the_ratio_clamped():
    session = Session().after_turn(TurnOutcome(10, 10)).after_turn(TurnOutcome(10, 0))
    assert session.acceptance_rate == pytest.approx(0.7)
    for accepted, bound in ((0, 0.2), (10, 0.025)):
        for _ in range(40):
            session = session.after_turn(TurnOutcome(10, accepted))
        assert session.keep_ratio == bound


def test_a_turn_that_failed_or_had_no_drafts_leaves_the_ratio_alone():
    assert Session().after_turn(TurnOutcome()) == Session()
    assert Session().after_turn(TurnOutcome(10, 0, has_failed=True)) == Session(
        skips_next_turn=True
    )


def test_a_failed_turn_skips_only_the_next_one():
    sessions = SessionStore()
    sessions.end_turn("a", TurnOutcome(has_failed=True))
    assert sessions.begin_turn("a").skips_next_turn
    assert not sessions.begin_turn("a").skips_next_turn


def test_the_least_recently_used_session_is_evicted():
    sessions = SessionStore()
    for session_id in ("used", "idle"):
        sessions.end_turn(session_id, TurnOutcome(drafted_tokens=1))
    for other in range(MAX_SESSIONS - 1):
        sessions.begin_turn("used")
        sessions.begin_turn(str(other))
    assert sessions.begin_turn("used").keep_ratio == 0.11
    assert sessions.begin_turn("idle") == Session()


@pytest.mark.parametrize(
    "curve", ["", "0.5", "10:0", "10:1.5", "10:0.5 10:0.2", "10:0.5 x", "1:nan"]
)
def test_a_bad_curve_is_refused(curve):
    with pytest.raises(LuceboxError, match=r"--prefill-curve: .*TOKENS:RATIO"):
        load_settings(prefill_curve=curve)


def test_deprecated_variables_work_with_one_warning(monkeypatch, capsys):
    monkeypatch.setenv("DFLASH_COMPRESS_ANCHOR_RADIUS", "5")
    assert [load_settings().prefill_anchor_radius for _ in range(2)] == [5, 5]
    assert capsys.readouterr().err.count("use PFLASH_COMPRESS_ANCHOR_RADIUS") == 1
    monkeypatch.setenv("PFLASH_COMPRESS_ANCHOR_RADIUS", "6")
    assert load_settings().prefill_anchor_radius == 6


def test_a_missing_scorer_is_fatal_only_with_compression_on(tmp_path):
    with pytest.raises(LuceboxError, match="needs a --prefill-drafter"):
        scorer_graph_for(load_settings(prefill_compression="auto"))
    missing = str(tmp_path / "gone.gguf")
    with pytest.raises(LuceboxError, match=r"gone\.gguf"):
        scorer_graph_for(load_settings(prefill_compression="auto", prefill_drafter=missing))
    assert scorer_graph_for(load_settings(prefill_drafter=missing)) is None
