"""Each setting changes the prompt that the model reads. test_scorer.py has the scorer's own."""

import pytest

from lucebox.bench.prose import sentences
from lucebox.chat.compression.chunks import GAP
from support.compression import (
    CHAT,
    TOOLS,
    compressing_server,
    kept_tokens,
    long_question,
    transcript,
)

KEYWORD = "Zqxjkv"


def prompt_with_anchors(tiny_model, scorer_path, **settings):
    """Returns what is kept of a text in which five sentences share a word with the question."""
    lines = sentences(200, seed=0)
    for number in range(5):
        lines.insert(20 + 35 * number, f"The clerk watched the gate in the {KEYWORD}.")
    with compressing_server(tiny_model, scorer_path, prefill_cascade=False, **settings) as server:
        server.chat(f"{' '.join(lines)}\n\n{KEYWORD}?")
        return server.model.prompt.rpartition("\n\n")[0]


@pytest.mark.parametrize(("max_hits", "are_all_kept"), [(5, True), (4, False)])
def test_a_phrase_with_more_than_the_anchor_hits_is_no_anchor(
    tiny_model, scorer_path, max_hits, are_all_kept
):
    prompt = prompt_with_anchors(
        tiny_model, scorer_path, prefill_anchor_hits=max_hits, prefill_anchor_radius=0
    )
    assert (prompt.count(KEYWORD) == 5) == are_all_kept


@pytest.mark.parametrize(("guard_tokens", "skips_next_turn"), [(16, False), (17, True)])
def test_a_reply_below_the_guard_tokens_leaves_the_next_turn_whole(
    tiny_model, scorer_path, guard_tokens, skips_next_turn
):
    with compressing_server(tiny_model, scorer_path, prefill_guard_tokens=guard_tokens) as server:
        server.model.says("Fifteen letters")
        first, second = (
            server.chat(long_question(2100), tools=TOOLS, session_id="s") for _ in range(2)
        )
    assert first["usage"]["completion_tokens"] == 16  # The stop token counts.
    assert kept_tokens(first)
    assert (kept_tokens(second) is None) == skips_next_turn


@pytest.mark.parametrize(
    ("threshold", "hot_messages", "compressed_results"),
    [
        (1024, 2, []),
        (256, 2, [0, 1, 2]),
        (256, 5, [0]),
    ],
)
def test_history_compresses_what_is_above_the_threshold_and_before_the_hot_messages(
    tiny_model, scorer_path, threshold, hot_messages, compressed_results
):
    settings = {
        "prefill_history": True,
        "prefill_history_threshold": threshold,
        "prefill_hot_messages": hot_messages,
    }
    with compressing_server(tiny_model, scorer_path, **settings) as server:
        server.post(CHAT, messages=transcript(4, characters=600))
        results = server.model.prompt.split("<|im_start|>tool\n")[1:]
    assert [index for index, result in enumerate(results) if GAP in result] == compressed_results
