"""Draft trees hold what a plain search finds, and the drafts that pay are chosen."""

import random
from array import array
from itertools import product

import numpy as np
import pytest

from lucebox.engine import NONE, Row
from lucebox.engine.batch import Rows, SampledTokens
from lucebox.engine.drafts import FORCED, ROOT, Drafting, DraftPass, DraftTree
from lucebox.errors import EngineError
from support import drafts, tiny
from support.scheduling import fix_rates
from support.stepping import log_softmax

LONGEST_MATCH = 24
MATCHES = 8
ROW_TOLL = 0.02
END = 255  # of a reply, among bytes
EXPECTED = np.load(tiny.DATA / "drafter_logits.npz")
K = drafts.SELECTOR["selector_top_k"]


def drafting_for(budget=22, row_cost=0.0, max_rows=64, history=700):
    return Drafting(1 + row_cost * np.arange(-1.0, max_rows), budget, 300, history)


def planted(drafting, tokens=(1,), room=63):
    tree = DraftTree(drafting)
    tree.plant(array("i", tokens), room)
    return tree


def paths_of(tree):
    paths = [()]
    for node in tree.nodes[1:]:
        paths.append((*paths[node.parent], node.token))
    return paths[1:]


def searched(text, sequence, depth):
    """Returns the length of the longest suffix in the text, and the paths that followed it."""
    for length in range(min(LONGEST_MATCH, len(sequence)), 0, -1):
        suffix = sequence[-length:]
        ends = [end for end in range(length, len(text)) if text[end - length : end] == suffix]
        if ends:
            paths = {text[end : end + 1 + i] for end in ends[-MATCHES:] for i in range(depth)}
            return length, {tuple(path) for path in paths if END not in path}
    return 0, set()


@pytest.mark.parametrize("vocabulary", [2, 6, 100])
def test_lookup_agrees_with_a_plain_search_as_both_texts_grow(vocabulary):
    rng = random.Random(vocabulary)
    drafting = drafting_for(budget=5)
    fix_rates(drafting, 1.0)
    tree = DraftTree(drafting)
    sequence = b""
    replies = b""
    lengths = set()
    for turn in range(48):
        reply = rng.choices(range(vocabulary), k=rng.randrange(120))
        drafting.add_reply(reply)
        replies += bytes([*reply, END])
        source = rng.choice([sequence, replies.replace(bytes([END]), b"")])
        start = rng.randint(0, len(source))
        sequence += bytes(rng.choices(range(vocabulary), k=rng.randint(1, 2 * turn + 1)))
        sequence += source[start : start + rng.choice([0, 3, 9, 30])]

        room = rng.choice([3, 9])
        searches = [searched(text, sequence, min(room, 5)) for text in (sequence, replies[-700:])]
        length, wanted = max(searches, key=lambda found: found[0])
        tree.plant(array("i", list(sequence)), room)
        assert sorted(paths_of(tree)) == sorted(wanted)
        lengths.add(length)
    # Both texts have outgrown their first index.
    assert len(sequence) > 1024 and len(replies) > 2048 and LONGEST_MATCH in lengths


def test_lookup_finds_a_long_match_far_back_among_very_common_short_ones():
    text = random.Random(0).choices([0, 1], k=40_000)
    tree = planted(drafting_for(budget=9), text + text[100:130])
    assert paths_of(tree)[-1] == tuple(text[130:139])


def test_a_lookup_is_as_likely_as_its_votes_and_its_length_say():
    tree = planted(drafting_for(budget=1), [7, 1, 2, 3, 7, 1, 2, 3, 7, 1, 2, 4, 9, 7, 1, 2])
    odds = {node.token: node.probability for node in tree.nodes[1:]}
    assert odds == pytest.approx({3: 2 / 3 * 0.5, 4: 1 / 3 * 0.5})


def test_a_rate_is_learned_only_from_drafts_whose_ancestors_were_right():
    tree = planted(drafting_for(), [1])
    tree.add(tree.add(ROOT, 5, 0.5, FORCED), 6, 0.5, FORCED)
    tree.add(tree.add(ROOT, 7, 0.5, FORCED), 8, 0.5, FORCED)
    tree.plant(array("i", [1, 5, 6, 9]), 9)
    # The prior counts as four trials, and then two drafts were right and one was wrong.
    node = tree.add(ROOT, 3, 0.1, FORCED)
    assert tree.nodes[node].probability == pytest.approx(4 / 7)
    tree.plant(array("i", [1, 5, 6, 9]), 9)  # A step that is tried again has the same root.
    assert [node.token for node in tree.nodes] == [9]


def sampled_block(logprobs):
    """Position `i` offers the tokens 10 * i, 10 * i + 1 and so on."""
    sampled = SampledTokens(len(logprobs))
    for position, row in enumerate(logprobs):
        tokens = list(range(10 * position, 10 * position + len(row)))
        sampled.native[position] = (tokens[0], False, row[0], len(row), tokens, row.tolist())
    return sampled


def assert_likeliest(tree, logprobs_by_path, chain, branches):
    on_chain = {chain[:length] for length in range(1, len(chain) + 1)}
    off_chain = sorted(logprobs_by_path.keys() - on_chain, key=logprobs_by_path.get, reverse=True)
    assert set(paths_of(tree)) == on_chain | set(off_chain[:branches])
    assert tree.tip_token == chain[-1]


def all_picks(depth, width):
    return [picks for n in range(1, depth + 1) for picks in product(range(width), repeat=n)]


@pytest.mark.parametrize("budget", [4, 22, 63])
def test_the_branches_of_dflash_are_the_likeliest_of_all_paths(budget):
    logprobs = -np.sort(-log_softmax(np.random.default_rng(0).standard_normal((4, 5))))
    tree = planted(drafting_for(budget))
    tree.add_block(sampled_block(logprobs), range(4), branches=True)
    scored = {}
    for picks in all_picks(4, 5):
        path = tuple(10 * depth + pick for depth, pick in enumerate(picks))
        scored[path] = logprobs[range(len(picks)), picks].sum()
    assert_likeliest(tree, scored, (0, 10, 20, 30), budget - 4)


def reference_vectors():
    """Returns what DFlash2's pass gives, by the dflash package."""
    scores = EXPECTED["scores"].reshape(-1, K * K)
    return np.hstack([EXPECTED["candidates"], scores], dtype=np.float32)


def test_the_chain_of_dflash2_is_the_references_and_not_that_of_the_best_logits():
    tree = planted(drafting_for())
    tree.add_linked_block(reference_vectors(), K, branches=False)
    chain = [node.token for node in tree.nodes[1:]]
    assert chain == EXPECTED["path"].tolist() != EXPECTED["candidates"][:, 0].tolist()


def test_its_branches_are_the_likeliest_of_all_paths():
    logprobs = log_softmax(EXPECTED["scores"])
    scored = {}
    for picks in all_picks(4, K):
        depths = range(len(picks))
        path = tuple(EXPECTED["candidates"][depths, picks].tolist())
        scored[path] = logprobs[depths, (0, *picks[:-1]), picks].sum()
    tree = planted(drafting_for(4 + 15))
    tree.add_linked_block(reference_vectors()[:4], K, branches=True)
    assert_likeliest(tree, scored, tuple(EXPECTED["path"][:4].tolist()), 15)


@pytest.mark.parametrize("position", [0, 2])
def test_a_block_ends_where_its_scores_are_not_finite(position):
    vectors = reference_vectors()
    vectors[position, -1] = np.nan
    linked = planted(drafting_for())
    linked.add_linked_block(vectors, K, branches=True)
    sampled = sampled_block(np.log([[0.6, 0.4]] * 4))
    sampled.native[position].token = NONE
    independent = planted(drafting_for())
    independent.add_block(sampled, range(4), branches=True)
    assert [max(node.depth for node in tree.nodes) for tree in (linked, independent)] == [
        position
    ] * 2


def test_a_chain_takes_its_own_outputs_and_no_token_outside_the_vocabulary():
    sampled = SampledTokens(6)
    for output, token in enumerate([9, 5, 9, 300, 9, NONE]):
        sampled.native[output] = (token, False, np.log(0.5))
    tree = planted(drafting_for())
    tree.add_chain(sampled, range(1, 6, 2))
    assert paths_of(tree)[-1] == (5, 0, 0)
    assert [node.probability for node in tree.nodes] == pytest.approx([1, 0.5, 0, 0])


def test_a_block_adds_no_token_outside_the_vocabulary():
    tree = planted(drafting_for())
    sampled = sampled_block(np.log([[0.6, 0.4]]))
    sampled.native[0].top_tokens[1] = 300
    sampled.native[0].top_tokens[0] = 7
    tree.add_block(sampled, range(1), branches=True)
    assert {node.token: node.probability for node in tree.nodes[1:]} == pytest.approx(
        {7: 0.6, 0: 0}
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_chosen_drafts_give_the_most_tokens_for_their_cost(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 1, 3])
    row_cost = rng.choice([0, 0.05, 0.3])
    drafting = drafting_for(budget=9, row_cost=row_cost, max_rows=16)
    trees = [planted(drafting) for _ in range(count)]
    likely = []
    for tree in trees:
        for token in range(20):
            tree.add(rng.randint(0, token), token, rng.uniform(0.2, 0.99))
        odds = sorted((node.probability for node in tree.nodes[1:]), reverse=True)[:9]
        likely += [p for p in odds if count == 1 or p >= 0.35]
    likely = sorted(likely, reverse=True)[: 16 - count]

    def rate(n):
        return (count + sum(likely[:n])) / (1 + row_cost * (count + n - 1) + ROW_TOLL * n)

    drafting.choose(trees, count)
    rows = Rows(16)
    chosen = []
    for index, tree in enumerate(trees):
        rows.add_output(-1, 50, index)
        for row in (rows[i] for i in tree.write_rows(rows)):
            node = tree.nodes[row.token + 1]
            assert row == Row(node.token, 50 + node.depth, index, row.parent, True, True)
            assert rows[row.parent][:3] == (node.parent - 1, row.position - 1, index)
            chosen.append(node.probability)
    assert sorted(chosen, reverse=True) == likely[: max(range(len(likely) + 1), key=rate)]


@pytest.mark.parametrize("acceptance", [0.1, 0.6, 0.9])
@pytest.mark.parametrize("pass_cost", [0.02, 0.2, 1.0])
def test_a_chain_is_as_long_as_gives_the_most_tokens_for_its_cost(acceptance, pass_cost):
    drafting = drafting_for(row_cost=0.03)
    fix_rates(drafting, acceptance)
    draft_pass = DraftPass(drafting, tokens=1, room=22)
    draft_pass.cost = pass_cost

    def rate(n):
        return sum(acceptance**i for i in range(n + 1)) / (1 + n * (0.03 + ROW_TOLL + pass_cost))

    assert draft_pass.weigh([planted(drafting)], 1, 0, most=12) == max(range(13), key=rate)


def test_a_pass_is_needless_beside_a_long_match_or_with_no_room():
    drafting = drafting_for()
    draft_pass = DraftPass(drafting, tokens=1, room=22)
    verdicts = []
    for tokens, room in ([1], 22), ([*range(50), *range(25)], 22), ([1], 21):
        draft_pass.weigh([planted(drafting, tokens, room)], 1, 0, 1)
        verdicts.append(draft_pass.is_needless)
    assert verdicts == [False, True, True]


def test_bad_trees_are_refused():
    drafting = drafting_for()
    tree = planted(drafting)
    for call, message in (
        (lambda: DraftTree(drafting).add(ROOT, 1, 1), "no root"),
        (lambda: planted(drafting, []), "needs a token"),
        (lambda: tree.add(1, 1, 1), "no node 1"),
        (lambda: tree.add(ROOT, 1, 1, kind=500), "unknown kind"),
        (lambda: [tree.add(ROOT, token, 1) for token in range(1024)], "no room for 1 more"),
        (lambda: drafting.choose([tree], 65), "cannot have 65 plain"),
    ):
        with pytest.raises(EngineError, match=message):
            call()
    drafting.choose([tree], 1)
    with pytest.raises(EngineError, match="room for 4 rows"):
        tree.write_rows(Rows(4))
