"""These tests cover chunks, spans, anchors and selection, all without a model."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lucebox.chat.compression.anchors import AnchorSettings, find_anchors
from lucebox.chat.compression.chunks import GAP, join_chunks, split_into_chunks
from lucebox.chat.compression.selection import select_chunks
from lucebox.chat.compression.spans import old_message_groups, whole_prompt_group
from lucebox.chat.conversation import Message

PHRASE = [1, 2, 3, 4]
DOCUMENT = " ".join(f"Sentence number {n} says little." for n in range(300))


def encode_bytes(text):
    return list(text.encode())


def plain_chunks(count, starts=None):
    """Returns chunks of 32 zeros. `starts` gives other first tokens to some, by their index."""
    chunks = [[0] * 32 for _ in range(count)]
    for index, tokens in (starts or {}).items():
        chunks[index][: len(tokens)] = tokens
    return chunks


@given(
    st.lists(st.sampled_from(["word", " ", ". ", "\n", "\n\n", "\u3002", "x" * 200]), max_size=60)
)
def test_chunks_are_the_text_itself(parts):
    text = "".join(parts)
    chunks = split_into_chunks(text, encode_bytes)
    assert join_chunks(chunks, range(len(chunks))) == text
    for chunk in chunks:
        assert chunk.tokens == encode_bytes(chunk.text)
        assert len(chunk.text) < 400


@pytest.mark.parametrize("separator", [" ", ". ", "\n"])
def test_no_identifier_is_split(separator):
    names = [f"some_long.identifier_{n:0{n % 90}}" for n in range(200)]
    chunks = split_into_chunks(separator.join(names), encode_bytes)
    assert len(chunks) > 50
    assert [word.rstrip(".") for chunk in chunks for word in chunk.text.split()] == names


def test_each_gap_is_marked_once():
    chunks = split_into_chunks("".join(f"{letter * 40}\n" for letter in "abcde"), encode_bytes)
    assert join_chunks(chunks, {12, 13}, first_index=10) == f"{GAP}\n{'c' * 40}\n{'d' * 40}\n{GAP}"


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
    content = before + DOCUMENT + after
    group = whole_prompt_group([Message("user", content)], len)
    (span,) = group.spans
    assert span.content_with(span.text) == content
    assert span.prefix.startswith(before.strip())
    assert span.suffix.endswith(after)
    assert len(span.text) > 0.95 * len(DOCUMENT)
    assert "What is said?" in group.query


def test_only_long_content_of_earlier_messages_may_be_shortened():
    roles = ["system", "user", "assistant", "tool", "system"]
    messages = [Message(role, DOCUMENT) for role in roles]
    messages += [Message("assistant", "Short."), Message("user", DOCUMENT[:900])]
    group = whole_prompt_group([*messages, Message("assistant", DOCUMENT)], len)
    assert [span.message_index for span in group.spans] == [1, 2, 3]
    assert group.query == DOCUMENT[:900].strip()


def test_old_messages_are_added_in_batches_and_never_change():
    messages = [Message("system", DOCUMENT), Message("user", "Go.")]
    messages += [Message("tool", DOCUMENT[: 1100 if n % 2 else 900]) for n in range(10)]
    by_turn = [
        old_message_groups(messages[:end], len, hot_messages=2, threshold=1024)
        for end in range(1, 13)
    ]
    assert [len(groups) for groups in by_turn] == [0] * 7 + [2] * 4 + [4]
    assert all(groups == by_turn[-1][: len(groups)] for groups in by_turn)
    assert [group.spans[0].message_index for group in by_turn[-1]] == [3, 5, 7, 9]
    small_batch = [Message("tool", DOCUMENT[:500])] * 2
    assert not old_message_groups(small_batch, len, hot_messages=1, threshold=10)


@pytest.mark.parametrize(("count", "radius"), [(1023, 2), (1024, 4), (2047, 4), (2048, 8)])
def test_the_radius_and_the_hits_grow_with_the_prompt(count, radius):
    defaults = AnchorSettings.for_length(count)._replace(cascade=False)
    found = list(find_anchors(plain_chunks(count, {500: PHRASE}), PHRASE, defaults))
    assert found[0] == 500
    assert sorted(found) == list(range(500 - radius, 501 + radius))

    for hits, wanted in ((4 * radius, 4 * radius), (4 * radius + 1, 0)):
        chunks = plain_chunks(count, {20 * n: PHRASE for n in range(hits)})
        assert len(list(find_anchors(chunks, PHRASE, defaults._replace(radius=0)))) == wanted


def test_a_phrase_across_a_border_anchors_both_chunks():
    chunks = plain_chunks(9, {5: PHRASE[2:]})
    chunks[4][-2:] = PHRASE[:2]
    assert sorted(find_anchors(chunks, PHRASE, AnchorSettings(0, 8, cascade=False))) == [4, 5]


def test_the_rarer_phrase_is_the_stronger():
    chunks = plain_chunks(50, {3: PHRASE, 9: PHRASE, 40: [5, 6, 7, 8]})
    assert list(
        find_anchors(chunks, [*PHRASE, 9, 5, 6, 7, 8], AnchorSettings(0, 8, cascade=False))
    ) == [40, 3, 9]


def test_rare_tokens_bridge_a_chain_of_any_length():
    links = {70 - 10 * n: [100 + n, 50 + n, 101 + n] for n in range(1, 7)}
    chunks = plain_chunks(80, {70: [*PHRASE, 101]} | links)
    assert list(find_anchors(chunks, PHRASE, AnchorSettings(0, 8))) == [70, 60, 50, 40, 30, 20, 10]
    assert list(find_anchors(chunks, PHRASE, AnchorSettings(0, 8, cascade=False))) == [70]
    common = plain_chunks(80, {70: [*PHRASE, 99]} | {n: [99] for n in range(8)})
    assert 0 not in list(find_anchors(common, PHRASE, AnchorSettings(0, 1)))


def test_phrases_of_common_tokens_cascade_for_three_hops():
    phrases = [[10 * n + i for i in range(1, 5)] for n in range(7)]
    chunks = [phrases[n] + [200 + n] + phrases[n + 1] + [300 + n] for n in range(6)]
    chunks += [[token] * 9 for phrase in phrases for token in phrase]  # No token is rare now.
    assert list(find_anchors(chunks, phrases[0], AnchorSettings(0, 8))) == [0, 1, 2, 3]


def test_where_every_token_is_rare_anchors_keep_to_their_budget():
    chunks = np.random.RandomState(0).randint(0, 5000, (400, 32)).tolist()
    query = chunks[7][:8]
    scores = np.arange(400, dtype=np.float32)
    defaults = AnchorSettings.for_length(400)
    assert len(list(islice(find_anchors(chunks, query, defaults), 390))) == 390
    kept = select_chunks(chunks, scores, query, 0.1, defaults)
    assert len(kept) == 60
    assert {7, *range(375, 400)} <= set(kept)


def test_without_anchors_the_edges_and_the_best_fill_the_budget():
    scores = np.zeros(2000, np.float32)
    scores[1000:1168] = 1
    kept = select_chunks(plain_chunks(2000), scores, PHRASE, 0.1, AnchorSettings(2, 8))
    assert sorted(kept) == [*range(8), *range(1000, 1168), *range(1976, 2000)]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=12), min_size=1, max_size=60),
    st.floats(0.01, 0.99),
    st.integers(0, 99),
)
def test_any_selection_has_the_best_chunk_and_stays_within_bounds(chunks, ratio, seed):
    scores = np.random.RandomState(seed).rand(len(chunks)).astype(np.float32)
    kept = select_chunks(chunks, scores, chunks[0], ratio, AnchorSettings(2, 8))
    wanted_tokens = ratio * sum(map(len, chunks))
    kept_tokens = sum(len(chunks[index]) for index in kept)
    assert kept[0] == scores.argmax()
    assert len(set(kept)) == len(kept)
    assert kept_tokens > wanted_tokens - 12  # It falls short by less than the longest chunk.
    assert kept_tokens <= 1.5 * wanted_tokens or len(kept) == 1
