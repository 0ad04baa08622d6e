"""Flags, model cards, family defaults and fallbacks resolve to one budget envelope."""

import json

import jsonschema
import pytest

from lucebox.chat.cards import BUNDLED, CardSampling, ModelCard, find_card, normalize_name
from lucebox.chat.conversation import Thinking
from lucebox.chat.envelope import resolve
from lucebox.errors import LuceboxError
from lucebox.files import bundled
from lucebox.models import ARCHITECTURES, ChatDefaults
from lucebox.settings import load_settings

LARGE_CONTEXT = 262144
MINIMAL_CARD = {
    "name": "Mine",
    "source": "https://example.com",
    "verified_at": "2026-01-31",
    "max_tokens": 9000,
}


def envelope_for(name="", architecture="llama", context=LARGE_CONTEXT, **flags):
    settings = load_settings(**flags)
    sidecar = find_card(name, settings.model_cards_dir)
    return resolve(settings, sidecar, architecture, context, ARCHITECTURES[architecture].chat)


def limits(envelope):
    """Returns the output limit, the thinking limit, and the five effort tiers."""
    return envelope.default_max_tokens, envelope.think_max_tokens, *envelope.tiers.values()


@pytest.mark.parametrize(
    ("name", "architecture", "source", "expected"),
    [
        ("Qwen3.6 27B", "qwen35", "qwen3.6-27b", (32768, 28672, 4032, 16128, 32256, 56832, 81408)),
        ("Other", "qwen35", "family:qwen35", (32768, 28672, 3584, 14336, *[28672] * 3)),
        ("Other", "laguna", "family:laguna", (32768, 28672, 3584, 14336, *[28672] * 3)),
        ("Other", "gemma4", "family:gemma4", (16384, 12288, 1536, 6144, *[12288] * 3)),
        ("Gemma_4_31B_it", "gemma4", "gemma-4-31b-it", (16384, 12288, 1536, 6144, *[12288] * 3)),
        (
            "gemma-4-26B-A4B-it-GGUF",
            "gemma4",
            "gemma-4-26b-a4b-it",
            (16384, 12288, 1536, 6144, *[12288] * 3),
        ),
        ("Laguna XS.2", "laguna", "laguna-xs.2", (4096, 2048, 256, 1024, *[2048] * 3)),
        ("Other", "llama", "hard-fallback", (16000, 11904, 1488, 5952, *[11904] * 3)),
    ],
)
def test_limits_come_from_the_card_the_family_or_the_fallback(name, architecture, source, expected):
    envelope = envelope_for(name, architecture)
    assert envelope.source in (source, f"share/model_cards/{source}.json")
    assert (limits(envelope), envelope.reply_budget) == (expected, 4096)


def test_the_familys_limit_is_the_one_that_is_passed_in():
    envelope = resolve(load_settings(), None, "new", LARGE_CONTEXT, ChatDefaults(max_tokens=777))
    assert (envelope.default_max_tokens, envelope.source) == (777, "family:new")


def test_flags_beat_the_card_value_by_value():
    envelope = envelope_for("Qwen3.6-27B", default_max_tokens=10000, reasoning_effort_low=100)
    assert limits(envelope) == (10000, 5904, 100, 16128, 32256, 56832, 81408)
    assert envelope.sources == {
        "default_max_tokens": "flag",
        "hard_limit_reply_budget": "card",
        "think_max_tokens": "derived",
    }


def test_tiers_rise_and_are_capped():
    envelope = envelope_for("Qwen3.6-27B", think_max_tokens=20000)
    assert limits(envelope)[1:] == (20000, 4032, 16128, 20000, 20000, 20000)
    envelope = envelope_for("Qwen3.6-27B", context=40000, reasoning_effort_medium=5)
    assert list(envelope.tiers.values()) == [4032, 4032, 32256, 35904, 35904]
    assert envelope.adjusted_tiers == ["medium", "x-high", "max"]
    assert limits(envelope_for(think_max_tokens=21))[2:4] == (3, 11)  # Halves round up.


@pytest.mark.parametrize(
    ("thinking", "max_tokens", "expected"),
    [
        (Thinking(effort="high"), None, (32768, 4096, 28672)),
        (Thinking(effort="max"), 90000, (90000, 4096, 81408)),
        (Thinking(effort="low"), 1000, (1000, 500, 500)),
        (Thinking(budget=1024, reply_budget=300), 2000, (2000, 300, 1024)),
        (Thinking(budget=10**6, reply_budget=10**6), 90000, (90000, 4096, 28672)),
        (Thinking(), 10**6, (100000, 4096, 28672)),
    ],
)
def test_a_request_gets_a_budget_within_the_envelope(thinking, max_tokens, expected):
    envelope = envelope_for("Qwen3.6-27B")
    budget = envelope.budget(thinking, envelope.total(max_tokens, room=100000))
    assert (budget.total, budget.reserve, budget.thinking) == expected


def test_bundled_cards_match_the_schema_and_the_schema_the_code(capfd):
    schema = json.loads((bundled(BUNDLED) / "_schema.json").read_text())
    assert schema == {"$schema": schema["$schema"]} | ModelCard.model_json_schema()
    paths = list(bundled(BUNDLED).glob("[!_]*.json"))
    for path in paths:
        sidecar = find_card(path.stem, None)
        assert sidecar.origin == f"{BUNDLED}/{path.name}"
        jsonschema.validate(sidecar.document, schema)
    assert len(paths) > 20 and not capfd.readouterr().err
    for bad in (
        MINIMAL_CARD | {"extra": 1},
        MINIMAL_CARD | {"hard_limit_reply_budget": 255},
        {"name": "x"},
    ):
        assert not jsonschema.Draft202012Validator(schema).is_valid(bad)


def test_the_users_card_beats_a_bundled_one_unless_that_fits_better(tmp_path, monkeypatch):
    for stem in ("smollm2", "qwen"):
        (tmp_path / f"{stem}.json").write_text(json.dumps(MINIMAL_CARD), "utf-8-sig")
    monkeypatch.setenv("DFLASH_MODEL_CARDS_DIR", str(tmp_path))
    assert envelope_for("SmolLM2-135M-Instruct").source == f"{tmp_path}/smollm2.json"
    assert envelope_for("Qwen3.6-27B").source == "share/model_cards/qwen3.6-27b.json"
    assert normalize_name("Qwen3.6\t27B_(Q4)") == "qwen3.6-27b-q4"
    with pytest.raises(LuceboxError, match="does not exist"):
        envelope_for(model_cards_dir=tmp_path / "absent")


def test_a_bad_card_warns_and_its_valid_fields_apply(tmp_path, capfd):
    faults = {"hard_limit_reply_budget": 5, "typo": 1, "sampling": {"top_p": 7, "top_k": 3}}
    faults |= {"reasoning_effort_tiers": {"low": 10, "huge": 1}, "source": None}
    (tmp_path / "mine.json").write_text(json.dumps(MINIMAL_CARD | faults))
    envelope = envelope_for("Mine", model_cards_dir=tmp_path)
    assert (envelope.default_max_tokens, envelope.reply_budget, envelope.tiers["low"]) == (
        9000,
        4096,
        10,
    )
    assert envelope.card.sampling.model_dump(exclude_none=True) == {"top_k": 3}
    warnings = capfd.readouterr().err
    for field in ("hard_limit_reply_budget", "typo", "sampling.top_p", "tiers.huge"):
        assert f"{field} is ignored" in warnings
    assert "lacks source" in warnings


@pytest.mark.parametrize("number", ["4096", 4096.0, "4096.0", " 4096 ", "4k", "4.096e3"])
def test_a_cards_numbers_are_read_in_any_spelling(tmp_path, capfd, number):
    def card_with(count, share):
        properties = ModelCard.model_json_schema()["properties"]
        document = {name: count for name in properties if "'integer'" in str(properties[name])}
        document["reasoning_effort_tiers"] = {"low": count}
        document["sampling"] = dict.fromkeys(CardSampling.model_fields, share) | {"top_k": count}
        (tmp_path / "mine.json").write_text(json.dumps(MINIMAL_CARD | document))
        return find_card("Mine", tmp_path).card

    card = card_with(number, "0.5")
    assert card.model_dump_json() == card_with(4096, 0.5).model_dump_json()
    assert (card.max_tokens, card.sampling.top_k, card.sampling.top_p) == (4096, 4096, 0.5)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("value", [True, 4096.5, "4,096", "lots", "", "nan", "inf", "9" * 30])
def test_a_cards_value_that_is_no_such_number_is_reported(tmp_path, capfd, value):
    fields = {"max_tokens": value, "sampling": {"top_p": value}}
    (tmp_path / "mine.json").write_text(json.dumps(MINIMAL_CARD | fields))
    card = find_card("Mine", tmp_path).card
    assert (card.max_tokens, card.sampling.top_p) == (None, None)
    assert "max_tokens is ignored" in capfd.readouterr().err


@pytest.mark.parametrize("text", ["{", '{"a":' * 220 + "1" + "}" * 220], ids=["cut", "deep"])
def test_a_broken_card_is_skipped(tmp_path, capfd, text):
    (tmp_path / "smollm2.json").write_text(text)
    assert (
        envelope_for("SmolLM2", model_cards_dir=tmp_path).source == "share/model_cards/smollm2.json"
    )
    assert "is skipped" in capfd.readouterr().err
