"""A pass that runs through several like devices gives the bits of one."""

import gc
import random
from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import (
    CacheUnit,
    Chain,
    Graph,
    Program,
    Row,
    Share,
    Weights,
    cuts,
    part_of,
    program_memory,
)
from lucebox.engine.native import lib
from lucebox.errors import EngineError
from lucebox.models import build_graph, open_checkpoint
from support import drafts, families
from support.splitting import (
    LIMITS,
    MATRIX,
    SAMPLING,
    TOKENS,
    conversation,
    family_graph,
    small_graph,
    split_program,
)
from support.stepping import (
    IS_SLOW,
    chain,
    device_for,
    logits_at,
    program_for,
    random_rows,
    sequence_of,
)

SPLIT_FAMILIES = ["qwen3next"] if IS_SLOW else ["llama3", *families.FAMILIES]


def split_at(graph, *layers, limits=LIMITS):
    devices = [device_for(threads=1) for _ in range(len(layers) + 1)]
    return split_program(graph, devices, layers, limits)


@pytest.mark.parametrize("family", SPLIT_FAMILIES)
def test_every_family_at_every_cut(tmp_path, family):
    graph = family_graph(tmp_path, family)
    expected = conversation(split_at(graph))
    assert len({token.logprob for token in expected}) == len(expected)
    all_cuts = cuts(graph)
    assert all_cuts == ([] if family == "gemma4e" else [*range(1, len(graph.layer_starts))])
    for layers in {tuple(all_cuts), *zip(all_cuts)}:
        assert conversation(split_at(graph, *layers)) == expected


def test_gemmas_inputs_for_each_layer_cross_a_cut_and_its_shared_caches_do_not(tmp_path):
    changes = {"num_kv_shared_layers": 1, "use_double_wide_mlp": False}
    tensors = families.weights("gemma4e")
    for name in families.layer_shapes("gemma4e", 0):
        for layer in (2, 3):
            tensors[f"model.layers.{layer}.{name}"] = tensors[f"model.layers.{layer - 2}.{name}"]
    folder = families.write(tmp_path, "gemma4e", changes=changes, tensors=tensors)
    graph = build_graph(open_checkpoint(folder)).graph
    assert cuts(graph) == [1]
    assert conversation(split_at(graph, 1)) == conversation(split_at(graph))
    with pytest.raises(EngineError, match=r"cannot be cut after 2 layers.*only after 1$"):
        part_of(graph, range(2))


@pytest.mark.parametrize("family", [] if IS_SLOW else ["qwen3next", "gemma4"])
def test_random_steps_in_random_micro_batches(tmp_path, family):
    graph = family_graph(tmp_path, family)
    rng = random.Random(0)
    limits = replace(LIMITS, rows=48, outputs=48)
    whole = split_at(graph, limits=limits)
    for micro_batch in (1, 5):
        split = split_at(graph, 1, limits=replace(limits, micro_batch=micro_batch))
        sequences = [sequence_of(TOKENS, SAMPLING, [2 * i, 2 * i + 1], slot=i) for i in range(3)]
        starts = [0, 0, 0]
        for _ in range(5):
            rows = random_rows(rng, starts, 8, 256)
            rows = [row._replace(output=rng.random() < 0.3) for row in rows]
            assert split.step(rows, sequences) == whole.step(rows, sequences)
            for index, last in {row.sequence: at for at, row in enumerate(rows)}.items():
                for program in (split, whole):
                    program.commit(rows, sequences, last)
                starts[index] = rows[last].position + 1


def drafted(model_graph, program):
    """Returns what each drafting pass gives after a prompt."""
    sequence = sequence_of(TOKENS[:14], replace(SAMPLING, presence_penalty=0))
    results = [program.step(chain(TOKENS[:13], outputs=[12]), [sequence])]
    drafter = model_graph.draft_model
    if drafter.kind == "mtp":
        rows = [Row(TOKENS[13], drafter.row_position(13, 0), output=True)]
        links = Chain(2, drafter.next_pass, drafter.stride)
        return [*results, program.submit(rows, [sequence], drafter.first_pass, chain=links).wait()]
    start = 13 if drafter.kind == "dflash" else 0
    rows = [row._replace(draft=True) for row in chain([5, 6, 6], start, outputs=range(16))]
    if program.graph.ops[-1].kind == lib.LB_OUTPUT:
        return [*results, program.forward(rows, [sequence], drafter.draft_pass).tolist()]
    return [*results, program.step(rows, [sequence], drafter.draft_pass)]


@pytest.mark.parametrize(
    ("kind", "family", "allowed"),
    [
        ("own head", "qwen35", [1, 2, 3]),
        ("dflash", "qwen35", [1]),  # It taps the layers on both sides.
        ("dflash2", "qwen35", [1]),
        ("assistant", "gemma4", [1]),
        ("model", "qwen2", [1]),
    ][: 2 if IS_SLOW else None],
)
def test_drafters_lie_in_the_last_stage(tmp_path, kind, family, allowed):
    target, settings = drafts.write_pair(tmp_path, kind, family)
    draft = open_checkpoint(tmp_path / settings["draft"]) if settings else None
    model_graph = build_graph(open_checkpoint(target, mtp=not draft), draft)
    graph = model_graph.graph
    assert cuts(graph) == allowed
    assert drafted(model_graph, split_at(graph, *allowed)) == drafted(model_graph, split_at(graph))


def test_a_small_drafter_may_lie_on_the_device_of_an_earlier_stage(tmp_path):
    checkpoint = open_checkpoint(families.write(tmp_path, "qwen2"))
    model_graph = build_graph(checkpoint, checkpoint)
    graph = model_graph.graph
    target = split_at(graph.subgraph([0]), 1)
    drafter = Weights(target.devices[0], graph.subgraph([1]).tensors.values())
    program = Program(graph, [*target.weights, drafter], LIMITS, target.split)
    assert drafted(model_graph, program) == drafted(model_graph, split_at(graph))
    assert program.memory_on(target.devices[1]) == target.memory_on(target.devices[1])


def test_a_part_has_only_what_it_needs_and_a_dry_run_gives_its_memory(tmp_path):
    graph = family_graph(tmp_path, "granitemoe")
    parts = [part_of(graph, range(layer, layer + 1)) for layer in (0, 1)]
    in_both = {name.split()[0] for name in parts[0].tensors if name in parts[1].tensors}
    assert in_both == {"model.embed_tokens.weight", "rope", "constant"}
    assert parts[0].tensors.keys() | parts[1].tensors.keys() == graph.tensors.keys()

    program = split_at(graph, 1)
    for device, part in zip(program.devices, parts, strict=True):
        planned = program_memory(device, part, part.tensors.values(), LIMITS)
        assert program.memory_on(device) == planned
    assert program.memory.page == split_at(graph).memory.page
    assert program.memory.hand_over == LIMITS.rows * 64 * 4  # the residual stream, and no angles


def test_input_vectors_reach_their_rows_in_any_micro_batch():
    graph = small_graph(Graph.output, overlay=True)
    rows = chain(TOKENS[:19], outputs=range(2, 19, 3))
    for row, vector in {1: 3, 2: 0, 13: 2, 14: 2, 18: 1}.items():
        rows[row] = rows[row]._replace(input=vector)
    batch = rows, [sequence_of(TOKENS)], 0, MATRIX[:4]
    expected = split_at(graph).forward(*batch)
    assert (split_at(graph, 1, 2).forward(*batch) == expected).all()
    assert (split_at(graph, 1, 2).trace(*batch[:2], graph.ops[-2], MATRIX[:4])[0] == expected).all()


def test_attention_that_looks_ahead_sees_the_whole_step():
    graph = small_graph(Graph.output, non_causal=True)
    batch = chain(TOKENS[:12], outputs=[0, 11]), [sequence_of(TOKENS)]
    assert (split_at(graph, 1).forward(*batch) == split_at(graph).forward(*batch)).all()


def test_micro_batches_go_round_the_ring_of_a_sliding_window():
    graph = small_graph(Graph.output, window=20)
    limits = replace(LIMITS, context=256, micro_batch=15)
    tokens = TOKENS + TOKENS[:32]
    positions = range(3, len(tokens), 11)
    program = split_at(graph, 2, limits=limits)
    sequence = sequence_of(tokens)
    found = [
        program.forward(chain(tokens[start : start + 32], start, outputs=positions), [sequence])
        for start in range(0, len(tokens), 32)
    ]
    expected = logits_at(program_for(graph, limits=limits), tokens, positions, chunk=31)
    assert (np.concatenate(found) == expected).all()


def test_a_timed_step_covers_every_op_and_the_hand_overs():
    graph = small_graph()
    program = split_at(graph, 1, 2)
    sequence = sequence_of(TOKENS, SAMPLING)
    seconds = program.timed_step(chain(TOKENS[:5], outputs=[4]), [sequence])
    added = [op.kind for op in seconds if op not in graph.ops]
    assert len(seconds) == len(graph.ops) + len(added) and min(seconds.values()) > 0
    assert sorted(added) == [lib.LB_SEND] * 4 + [lib.LB_RECEIVE] * 4
    expected = split_at(graph).step(chain(TOKENS[:6], outputs=[5]), [sequence])
    assert program.step(chain(TOKENS[5:6], 5, outputs=[5]), [sequence]) == expected


BATCH = chain(TOKENS[:12], outputs=[11]), [sequence_of(TOKENS, SAMPLING)]


def test_no_stage_takes_a_call_while_a_step_is_pending_or_starts_a_bad_one():
    graph = small_graph()
    program = split_at(graph, 1, 2)
    empty = program.read(CacheUnit.PAGE, 0)
    rows, sequences = BATCH
    with pytest.raises(EngineError, match="forced token 256"):
        program.step([*rows[:-1], rows[-1]._replace(forced=256)], sequences)
    assert program.read(CacheUnit.PAGE, 0) == empty

    pending = program.submit(*BATCH)
    with pytest.raises(EngineError, match="a step is pending"):
        program.copy(CacheUnit.PAGE, 1, 0)
    assert pending.wait() == split_at(graph).step(*BATCH)
    assert program.read(CacheUnit.PAGE, 1) == empty


@pytest.mark.parametrize("closed", [0, 1])
def test_a_split_may_lose_a_device_or_be_dropped_with_a_step_pending(closed):
    graph = small_graph()
    split_at(graph, 1).submit(*BATCH)
    gc.collect(0)
    program = split_at(graph, 1)
    pending = program.submit(*BATCH)
    program.devices[closed].close()
    with pytest.raises(EngineError, match="closed program"):
        pending.wait()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([1, 1], "the split has 2 layers, but the model has 3"),
        ([3, 0], "at least one of the model's 3 layers"),
        ([4, -1], "at least one of the model's 3 layers"),
    ],
)
def test_a_split_must_give_out_every_layer(layers, message):
    graph = small_graph()
    weights = Weights(device_for(), graph.tensors.values())
    with pytest.raises(EngineError, match=message):
        Program(graph, [weights], LIMITS, [Share(weights.device, count) for count in layers])


def test_a_part_cannot_run_alone():
    with pytest.raises(EngineError, match="without its pipeline"):
        program_for(part_of(small_graph(), range(1, 3)), limits=LIMITS).step(*BATCH)
