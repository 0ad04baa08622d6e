"""Chunks, passages, anchors and selection, all without a model."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lucebox.chat.compression.anchors import Reach, anchors
from lucebox.chat.compression.chunks import GAP, chunks_of, joined
from lucebox.chat.compression.passages import aged_cuts, whole_cut
from lucebox.chat.compression.selection import select
from lucebox.chat.conversation import Message

PHRASE = [1, 2, 3, 4]
DOCUMENT = " ".join(f"Sentence number {n} says little." for n in range(300))


def by_bytes(text):
    return list(text.encode())


def body(count, **planted):
    """Chunks of common tokens; c7=[...] begins chunk 7 with others."""
    return [(planted.get(f"c{index}", []) + [0] * 32)[:32] for index in range(count)]


@given(
    st.lists(st.sampled_from(["word", " ", ". ", "\n", "\n\n", "\u3002", "x" * 200]), max_size=60)
)
def test_chunks_are_the_text_itself(parts):
    chunks = chunks_of(text := "".join(parts), by_bytes)
    assert joined(chunks, range(len(chunks))) == text
    assert all(chunk.tokens == by_bytes(chunk.text) and len(chunk.text) < 400 for chunk in chunks)


@pytest.mark.parametrize("separator", [" ", ". ", "\n"])
def test_no_identifier_is_split(separator):
    names = [f"some_long.identifier_{n:0{n % 90}}" for n in range(200)]
    chunks = chunks_of(separator.join(names), by_bytes)
    assert len(chunks) > 50
    assert [word.rstrip(".") for chunk in chunks for word in chunk.text.split()] == names


def test_each_gap_is_marked_once():
    chunks = chunks_of("".join(f"{letter * 40}\n" for letter in "abcde"), by_bytes)
    assert joined(chunks, {12, 13}, 10) == f"{GAP}\n{'c' * 40}\n{'d' * 40}\n{GAP}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "\n\nWhat is said?"),
        ("", "\nWhat is said?"),
        ("", " What is said?"),
        ("Read this.\n\n", "\n\nWhat is said?\n\nA) little\nB) much\n\nAnswer with a letter.\n"),
        ("What is said?\n\n", ""),
        ("What is said? ", ""),
    ],
)
def test_a_question_is_set_apart_from_its_document(before, after):
    (passage,), question = whole_cut([Message("user", before + DOCUMENT + after)], len)
    assert "".join(passage[1:]) == before + DOCUMENT + after
    assert passage.opening.startswith(before.strip()) and passage.closing.endswith(after)
    assert len(passage.text) > 0.95 * len(DOCUMENT) and "What is said?" in question


def test_only_long_content_of_earlier_messages_may_be_cut():
    roles = ["system", "user", "assistant", "tool", "system"]
    messages = [Message(role, DOCUMENT) for role in roles]
    messages += [Message("assistant", "Short."), Message("user", DOCUMENT[:900])]
    cut = whole_cut([*messages, Message("assistant", DOCUMENT)], len)
    assert [passage.message for passage in cut.passages] == [1, 2, 3]
    assert cut.question == DOCUMENT[:900].strip()


def test_messages_age_in_batches_and_for_good():
    messages = [Message("system", DOCUMENT), Message("user", "Go.")]
    messages += [Message("tool", DOCUMENT[: 1100 if n % 2 else 900]) for n in range(10)]
    by_turn = [aged_cuts(messages[:end], len, 2, 1024) for end in range(1, 13)]
    assert [len(cuts) for cuts in by_turn] == [0] * 7 + [2] * 4 + [4]
    assert all(cuts == by_turn[-1][: len(cuts)] for cuts in by_turn)
    assert [cut.passages[0].message for cut in by_turn[-1]] == [3, 5, 7, 9]
    assert not aged_cuts([Message("tool", DOCUMENT[:500])] * 2, len, 1, 10)


@pytest.mark.parametrize(("count", "radius"), [(1023, 2), (1024, 4), (2047, 4), (2048, 8)])
def test_the_radius_and_the_hits_grow_with_the_prompt(count, radius):
    reach = Reach.usual(count)._replace(cascade=False)
    found = list(anchors(body(count, c500=PHRASE), PHRASE, reach))
    assert found[0] == 500 and sorted(found) == list(range(500 - radius, 501 + radius))

    for hits, wanted in ((4 * radius, 4 * radius), (4 * radius + 1, 0)):
        chunks = body(count, **{f"c{20 * n}": PHRASE for n in range(hits)})
        assert len(list(anchors(chunks, PHRASE, reach._replace(radius=0)))) == wanted


def test_a_phrase_across_a_border_anchors_both_chunks():
    chunks = body(9, c5=PHRASE[2:])
    chunks[4][-2:] = PHRASE[:2]
    assert sorted(anchors(chunks, PHRASE, Reach(0, 8, False))) == [4, 5]


def test_the_rarer_phrase_is_the_stronger():
    chunks = body(50, c3=PHRASE, c9=PHRASE, c40=[5, 6, 7, 8])
    assert list(anchors(chunks, [*PHRASE, 9, 5, 6, 7, 8], Reach(0, 8, False))) == [40, 3, 9]


def test_rare_tokens_bridge_a_chain_of_any_length():
    links = {f"c{70 - 10 * n}": [100 + n, 50 + n, 101 + n] for n in range(1, 7)}
    chunks = body(80, c70=[*PHRASE, 101], **links)
    assert list(anchors(chunks, PHRASE, Reach(0, 8))) == [70, 60, 50, 40, 30, 20, 10]
    assert list(anchors(chunks, PHRASE, Reach(0, 8, cascade=False))) == [70]
    common = body(80, c70=[*PHRASE, 99], **{f"c{n}": [99] for n in range(8)})
    assert 0 not in list(anchors(common, PHRASE, Reach(0, 1)))


def test_phrases_of_common_tokens_cascade_for_three_rounds():
    phrases = [[10 * n + i for i in range(1, 5)] for n in range(7)]
    chunks = [phrases[n] + [200 + n] + phrases[n + 1] + [300 + n] for n in range(6)]
    chunks += [[token] * 9 for phrase in phrases for token in phrase]  # so that none is rare
    assert list(anchors(chunks, phrases[0], Reach(0, 8))) == [0, 1, 2, 3]


def test_where_every_token_is_rare_anchors_keep_to_their_budget():
    chunks = np.random.RandomState(0).randint(0, 5000, (400, 32)).tolist()
    query, scores, reach = chunks[7][:8], np.arange(400, dtype=np.float32), Reach.usual(400)
    assert len(list(islice(anchors(chunks, query, reach), 390))) == 390
    kept = select(chunks, scores, query, 0.1, reach)
    assert len(kept) == 60 and {7, *range(375, 400)} <= set(kept)


def test_without_anchors_the_edges_and_the_best_fill_the_share():
    scores = np.zeros(2000, np.float32)
    scores[1000:1168] = 1
    kept = select(body(2000), scores, PHRASE, 0.1, Reach(2, 8))
    assert sorted(kept) == [*range(8), *range(1000, 1168), *range(1976, 2000)]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=12), min_size=1, max_size=60),
    st.floats(0.01, 0.99),
    st.integers(0, 99),
)
def test_any_selection_has_the_best_chunk_and_stays_within_bounds(chunks, ratio, seed):
    scores = np.random.RandomState(seed).rand(len(chunks)).astype(np.float32)
    kept = select(chunks, scores, chunks[0], ratio, Reach(2, 8))
    share, size = ratio * sum(map(len, chunks)), sum(len(chunks[index]) for index in kept)
    assert kept[0] == scores.argmax() and len(set(kept)) == len(kept)
    assert share - 12 < size and (size <= 1.5 * share or len(kept) == 1)
