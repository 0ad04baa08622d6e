"""The sampler, on a program whose logits are fixed."""

import numpy as np
import pytest

from lucebox.engine import NONE, Graph, Row, Sampling, Tensor, pages_for
from lucebox.engine.batch import HISTORY_ROOM
from support.stepping import chain, log_softmax, program_for, sequence_of

LOGITS = np.array([0.5, 2.0, -1.0, 1.5, 1.0, 0.0, -3.0, *[-9.0] * 30], np.float32)


def sampling_program(kernels=None, logits=LOGITS):
    """Returns a program whose logits are the same after any token."""
    graph = Graph()
    table = Tensor.from_array("logits", np.tile(logits, (len(logits), 1)))
    graph.sample(graph.embed(table))
    return program_for(graph, kernels)


def sample(program, sampling, prompt=(0,), reply=(), mask=None, **row):
    sequence = sequence_of(prompt, sampling)
    sequence.tokens.extend(reply)
    sequence.mask = mask
    last = len(sequence.tokens) - 1
    return program.step([Row(sequence.tokens[last], last, output=True, **row)], [sequence])[0]


def draws(program, count, **settings):
    tokens = []
    for seed in range(count // 64):
        sequence = sequence_of([0] * 64, Sampling(seed=seed, **settings))
        sampled = program.step(chain([0] * 64, outputs=range(64)), [sequence])
        tokens += [each.token for each in sampled]
    return np.array(tokens)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 1.0}, range(37)),
        ({"temperature": 3.0}, range(37)),
        ({"temperature": 0.5, "top_k": 3}, [1, 3, 4]),
        ({"temperature": 1.0, "top_k": 1000}, range(37)),
        ({"temperature": 1.0, "top_p": 0.7}, [1, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.99}, range(6)),
        ({"temperature": 1.0, "top_p": 0.0}, [1]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.7}, [1, 3]),
        ({"temperature": 1.0, "min_p": 0.2}, [0, 1, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.99, "min_p": 0.5}, [1, 3]),
        ({"temperature": 0.0, "top_p": 0.5}, [1]),
    ],
)
def test_draws_follow_the_truncated_distribution(kernels, settings, kept):
    expected = np.zeros(len(LOGITS))
    expected[kept] = np.exp(LOGITS[kept] / (settings["temperature"] or 1))
    expected /= expected.sum()
    count = 6400
    tokens = draws(sampling_program(kernels), count, **settings)
    found = np.bincount(tokens, minlength=len(LOGITS)) / count
    assert not found[expected == 0].any()
    # A token may be off by 4.5 standard deviations, and by two draws more if it is rare.
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected / count) + 2 / count).all()


def test_a_draw_depends_on_seed_and_position_alone():
    program = sampling_program()
    together = draws(program, 128, temperature=2.0)
    for position in (0, 5, 63):
        assert (
            sample(program, Sampling(2.0, seed=1), [3] * (position + 1)).token
            == together[64 + position]
        )
    assert (together[:64] != together[64:]).any()


@pytest.mark.parametrize(
    ("settings", "prompt", "reply", "expected"),
    [
        ({"repetition_penalty": 1.5}, [1], [], 3),
        ({"repetition_penalty": 1.3}, [1, 1], [1], 1),  # once, however often it occurs
        ({"presence_penalty": 0.6}, [1], [], 1),  # the prompt is not penalised
        ({"presence_penalty": 0.6}, [0], [1], 3),
        ({"presence_penalty": 0.4}, [0], [1, 1], 1),
        ({"frequency_penalty": 0.4}, [1], [1], 1),
        ({"frequency_penalty": 0.4}, [0], [1, 1], 3),
        ({"repetition_penalty": 2.0, "logit_bias": {2: 3.5}}, [2], [], 1),  # -1 becomes -2
        ({"logit_bias": {1: -100.0}}, [0], [], 3),
        ({"logit_bias": {36: 100.0}}, [0], [], 36),
    ],
)
def test_penalties_and_biases(settings, prompt, reply, expected):
    assert sample(sampling_program(), Sampling(**settings), prompt, reply).token == expected


def test_penalties_see_every_token_of_a_sequence_that_grows():
    program = sampling_program()
    sampling = Sampling(frequency_penalty=0.01)
    sequence = sequence_of([0], sampling, pages=range(pages_for(2 * HISTORY_ROOM)))
    counts = np.zeros(len(LOGITS), np.float32)
    while (last := len(sequence.tokens) - 1) < HISTORY_ROOM + 20:
        (sampled,) = program.step([Row(0, last, output=True)], [sequence])
        penalised = LOGITS - 0.01 * counts
        assert penalised[sampled.token] == pytest.approx(penalised.max(), abs=1e-4)
        sequence.tokens.extend([sampled.token] * 3)
        counts[sampled.token] += 3


def test_penalties_see_a_drafts_own_path():
    rows = [
        Row(1, 1, output=True, draft=True),
        Row(3, 2, parent=0, output=True, draft=True),
        Row(3, 1, output=True, draft=True),
    ]
    sampled = sampling_program().step(rows, [sequence_of([0], Sampling(presence_penalty=2.0))])
    assert [each.token for each in sampled] == [3, 4, 1]


def test_a_mask_limits_the_choice():
    program = sampling_program()
    assert sample(program, Sampling(1.0), mask=(1 << 35).to_bytes(8, "little")).token == 35
    assert sample(program, Sampling(), mask=bytes(8)).token == NONE


def test_logprobs_are_the_models_own(kernels):
    found = sample(sampling_program(kernels), Sampling(0.1, logit_bias={4: 50.0}, logprobs=9))
    expected = log_softmax(LOGITS.astype(float))
    assert (found.token, found.logprob) == (4, pytest.approx(expected[4], abs=1e-6))
    assert [token for token, _ in found.top] == [1, 3, 4, 0, 5, 2, 6, 7, 8]
    assert all(logprob == pytest.approx(expected[token], abs=2e-6) for token, logprob in found.top)


@pytest.mark.parametrize(
    ("forced", "rank", "expected"),
    [(6, 0, (6, False)), (4, 3, (4, True)), (4, 2, (1, False)), (1, 3, (1, False))],
)
def test_forcing_a_token_always_or_by_rank(forced, rank, expected):
    found = sample(sampling_program(), Sampling(), forced=forced, forced_rank=rank)
    assert (found.token, found.was_forced) == expected


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_give_no_token(kernels, bad, temperature):
    program = sampling_program(kernels, np.full(37, bad, np.float32))
    assert sample(program, Sampling(temperature, top_p=0.9, logprobs=2)).token == NONE
