"""Random splits with offloaded experts take random steps, and give the bits of one resident GPU."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from lucebox.engine import Chain, Limits, Row, Weights, cuts
from support.splitting import SAMPLING, TOKENS, family_graph, split_program
from support.stepping import chain, device_for, random_rows, sequence_of

LIMITS = Limits(rows=160, outputs=160, context=256, pages=8, slots=2)
LARGE = 130  # rows of a step that fetches ahead
VOCABULARY = 256
ONLY_TOKEN_1 = bytes([0b10]) + bytes(63)
UNPENALISED = replace(SAMPLING, presence_penalty=0)  # A chain takes no penalties.


def random_split(rng, graph, devices, expert_bytes):
    chosen = sorted(rng.sample(cuts(graph), len(devices) - 1))
    cache = int(rng.choice([0, rng.random(), rng.random(), 1]) * expert_bytes / len(devices))
    limits = replace(LIMITS, micro_batch=rng.choice([1, 3, 40]), expert_cache=cache)
    offloading = rng.sample(devices, rng.randint(1, len(devices)))
    return split_program(graph, devices, chosen, limits, offloading)


def random_conversation(program, seed, steps, most_rows, first_rows):
    """Yields all that is sampled in steps with drafts, in resamples, and in chains."""
    rng = random.Random(seed)
    sequences = [sequence_of(TOKENS, UNPENALISED, range(4 * i, 4 * i + 4), i) for i in range(2)]
    prompt = rng.choices(range(VOCABULARY), k=first_rows)
    yield program.step(chain(prompt, outputs=[0, first_rows - 1]), sequences)
    starts = [first_rows, 0]
    for _ in range(steps):
        rows = random_rows(rng, starts, most_rows, VOCABULARY)
        resampled = rng.randrange(len(rows))
        rows = [r._replace(output=i == resampled or rng.random() < 0.3) for i, r in enumerate(rows)]
        yield program.step(rows, sequences)

        sequence = sequences[rows[resampled].sequence]
        sequence.mask = ONLY_TOKEN_1
        yield program.resample(rows, sequences, resampled)
        sequence.mask = None
        for index in range(len(sequences)):
            own = [at for at, row in enumerate(rows) if row.sequence == index]
            root = max(at for at in own if not rows[at].draft)
            last = rng.randint(root, own[-1])
            program.commit(rows, sequences, last)
            starts[index] = rows[last].position + 1

        links = rng.randint(0, 1)
        rows = [Row(7, start, index, output=True) for index, start in enumerate(starts)]
        yield program.submit(rows, sequences, chain=Chain(links, 0, 1)).wait()
        starts = [start + 1 + links for start in starts]
        if rng.random() < 0.3:
            program.write_use_counts(program.read_use_counts()[::-1])


def check(gpu, graph, seed, stage_counts, **sizes):
    rng = random.Random(seed)
    with ExitStack() as stack:
        devices = [stack.enter_context(closing(device_for(gpu))) for _ in range(max(stage_counts))]
        resident = split_program(graph, devices[:1], [], LIMITS)
        expected = list(random_conversation(resident, seed, **sizes))
        stacks = [graph.tensors[name] for name in graph.expert_stacks]
        expert_bytes = Weights(devices[0], stacks).nbytes
        for count in stage_counts:
            program = random_split(rng, graph, devices[:count], expert_bytes)
            assert list(random_conversation(program, seed, **sizes)) == expected


def test_a_short_conversation(gpu, tmp_path):
    check(gpu, family_graph(tmp_path, "qwen35moe"), 0, [2], steps=1, most_rows=4, first_rows=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen35moe", "gptoss", "gemma4moe", "laguna"])
def test_long_conversations_that_start_with_a_large_prefill(gpu, tmp_path, family):
    graph = family_graph(tmp_path, family)
    stage_counts = [1, 2, 2, len(cuts(graph)) + 1]
    check(gpu, graph, family, stage_counts, steps=4, most_rows=7, first_rows=LARGE)
