"""The trees that grow from a drafted block."""

from itertools import product

import numpy as np
import pytest

from lucebox.runtime.speculation.ddtree import DDTree, LinkedBlock
from lucebox.runtime.speculation.draft_tree import DraftNode
from support import drafts, tiny
from support.stepping import log_softmax

EXPECTED = np.load(tiny.DATA / "drafter_logits.npz")
K = drafts.SELECTOR["selector_top_k"]


def reference_vectors():
    """Returns what DFlash2's pass gives, by the dflash package."""
    scores = EXPECTED["scores"].reshape(-1, K * K)
    return np.hstack([EXPECTED["candidates"], scores], dtype=np.float32)


def grown(vectors, n_branches):
    """Returns the chain's tokens, and those of each path in the tree."""
    root = DraftNode(drafts.CONTEXT[-1])
    tree = DDTree(LinkedBlock(vectors, K), lambda parent, token, *_: parent.add_child(token, 1))
    tip = tree.add_chain(root, max_depth=99)
    tree.add_branches(n_branches)
    paths = {root: ()}
    for node in root.descendants():
        paths[node] = (*paths[node.parent], node.token)
    return paths[tip], set(paths.values()) - {()}


def test_the_chain_of_dflash2_is_the_references_and_not_that_of_the_best_logits():
    chain, _ = grown(reference_vectors(), 0)
    assert list(chain) == EXPECTED["path"].tolist() != EXPECTED["candidates"][:, 0].tolist()


def test_its_branches_are_the_likeliest_of_all_paths():
    depth = 4
    logprobs = log_softmax(EXPECTED["scores"])
    scored = {}
    for length in range(1, depth + 1):
        for picks in product(range(K), repeat=length):
            path = tuple(EXPECTED["candidates"][range(length), picks].tolist())
            scored[path] = logprobs[range(length), (0, *picks[:-1]), picks].sum()
    chain, paths = grown(reference_vectors()[:depth], 15)
    on_chain = {chain[:length] for length in range(1, depth + 1)}
    off_chain = sorted(scored.keys() - on_chain, key=scored.get, reverse=True)
    assert paths == on_chain | set(off_chain[:15])


@pytest.mark.parametrize("position", [0, 2])
def test_a_block_ends_where_its_scores_are_not_finite(position):
    vectors = reference_vectors()
    vectors[position, -1] = np.nan
    chain, paths = grown(vectors, 99)
    assert len(chain) == max(map(len, paths), default=0) == position
