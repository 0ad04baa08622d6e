"""The index finds what a search of every place finds."""

import random
from array import array

import pytest

from lucebox.engine import MAX_DRAFTS, NONE
from lucebox.engine.lookup import LONGEST_MATCH, Text
from lucebox.errors import EngineError

DEPTH = 5
MATCHES = 8


def searched(text, sequence):
    """Returns the length of the longest suffix in the text, and what followed it."""
    for length in range(min(LONGEST_MATCH, len(sequence)), 0, -1):
        suffix = sequence[-length:]
        ends = [end for end in range(length, len(text)) if text[end - length : end] == suffix]
        if ends:
            padded = text + bytes([255] * DEPTH)
            following = b"".join(padded[end : end + DEPTH] for end in ends[-MATCHES:])
            return length, array("b", following).tolist()
    return 0, []


@pytest.mark.parametrize("vocabulary", [2, 6, 100])
def test_the_index_agrees_with_a_plain_search_as_both_texts_grow(vocabulary):
    rng = random.Random(vocabulary)
    window = 700
    own = Text()
    history = Text(window)
    sequence = b""
    replies = b""
    lengths = set()
    for turn in range(48):
        reply = bytes(rng.choices(range(vocabulary), k=rng.randrange(120)))
        history.append(array("i", list(reply)))
        replies += reply
        source = rng.choice([sequence, replies])
        start = rng.randint(0, len(source))
        sequence += bytes(rng.choices(range(vocabulary), k=rng.randint(1, 2 * turn + 1)))
        sequence += source[start : start + rng.choice([0, 3, 9, 30])]

        in_own = searched(sequence, sequence)
        in_history = searched(replies[-window:], sequence)
        wanted = (True, *in_own) if in_own[0] >= in_history[0] else (False, *in_history)
        found = own.look_up(array("i", list(sequence)), history, DEPTH)
        assert found == wanted
        lengths.add(found.length)
    assert len(sequence) > 1024 and len(replies) > 2048 and LONGEST_MATCH in lengths


def test_one_token_repeated_is_matched_at_its_latest_places():
    found = Text().look_up(array("i", [7] * 100_000), Text(), 2)
    assert found == (True, LONGEST_MATCH, [7] * (2 * MATCHES - 1) + [NONE])


@pytest.mark.parametrize(
    ("tokens", "depth", "message"),
    [([1], 1, "do not continue"), ([1, 2], MAX_DRAFTS + 1, "deep"), ([1, 2], -1, "deep")],
)
def test_a_bad_lookup_is_refused(tokens, depth, message):
    text = Text()
    text.append(array("i", [1, 2]))
    with pytest.raises(EngineError, match=message):
        text.look_up(array("i", tokens), Text(), depth)
