"""Neither a knob's candidate nor the number of multiprocessors changes a bit."""

import numpy as np
import pytest
from random_weights import random_model
from shapes import SHAPES, narrow

from lucebox.engine import Knob, Row
from lucebox.settings import Settings
from support import families
from support.stepping import IS_SLOW, chain, device_for, load, logits_of, sequence_of

PROMPT = 35  # rows in the first step, which are more than a draft tree has
TREE = (0, 0, 1, 1, 2, 3, 3, 6, 8, 9)  # each draft's parent row
ACCEPTED = (1, 3, 6, 8, 9)
SETTINGS = {"max_ctx": 64, "chunk": 64}


def all_logits(program):
    """Returns the logits of a prefill, a decoding step, a draft tree, and a step after a commit."""
    tokens = list(range(5, 64))
    sequence = sequence_of(tokens)
    steps = [
        chain(tokens[:PROMPT], outputs=(3, PROMPT - 1)),
        chain(tokens[PROMPT : PROMPT + 1], PROMPT, outputs=(PROMPT,)),
    ]
    tree = [Row(7, PROMPT + 1, output=True)]
    for parent in TREE:
        tree.append(Row(len(tree), tree[parent].position + 1, 0, parent, output=True, draft=True))
    logits = [logits_of(program, rows, [sequence]) for rows in [*steps, tree]]
    program.commit(tree, [sequence], ACCEPTED[-1])
    position = tree[ACCEPTED[-1]].position + 1
    logits.append(logits_of(program, chain([9, 8], position, outputs=(position + 1,)), [sequence]))
    return np.concatenate(logits)


def narrow_model(shape, gpu):
    config = narrow(SHAPES[shape]) | {"vocab_size": 64}
    return random_model(config, device_for(gpu), Settings(quant="q4_k", **SETTINGS))


@pytest.mark.parametrize("shape", ["27b"] if IS_SLOW else SHAPES)
def test_every_candidate_gives_the_same_bits(gpu, shape):
    model = narrow_model(shape, gpu)
    device = model.device
    expected = all_logits(model.program)
    assert np.isfinite(expected).all()
    for turn in range(1, max(len(device.candidates(knob)) for knob in Knob)):
        for knob in Knob:
            device.tune(knob, turn % len(device.candidates(knob)))
        assert (all_logits(model.program) == expected).all(), turn


@pytest.mark.parametrize("family", ["gemma4moe", "gptoss"] if IS_SLOW else families.FAMILIES)
def test_fused_ops_give_the_bits_of_plain_ones(gpu, family, tmp_path):
    model = load(families.write(tmp_path, family), kernels=gpu, quant="q8_0", **SETTINGS)
    fused = all_logits(model.program)
    model.device.tune(Knob.FUSION, model.device.candidates(Knob.FUSION)[-1])
    assert np.isfinite(fused).all() and (all_logits(model.program) == fused).all()


def test_the_number_of_multiprocessors_changes_no_bit(gpu, emulator):
    logits = []
    for count in (1, 82):
        emulator("SMS", count)
        logits.append(all_logits(narrow_model("27b" if IS_SLOW else "35b-a3b", gpu).program))
    assert (logits[0] == logits[1]).all()
