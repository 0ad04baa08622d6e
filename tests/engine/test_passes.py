"""Passes take and return vectors, and a step is submitted and awaited apart."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import (
    CacheUnit,
    Graph,
    KvCacheSpec,
    Limits,
    Program,
    Row,
    Sampling,
    Tensor,
    Weights,
)
from lucebox.errors import EngineError
from support.stepping import chain, device_for, program_for, sequence_of

VOCABULARY = 50
WIDTH = 32
LIMITS = Limits(rows=16, outputs=16, context=128, pages=4)
TOKENS = [3, 41, 7, 7, 19]
EVERY_ROW = range(len(TOKENS))
# Every back end stores these values exactly.
TABLE = np.random.default_rng(0).integers(-64, 64, (VOCABULARY, WIDTH)).astype(np.float32) / 32
HEAD = np.random.default_rng(1).standard_normal((VOCABULARY, WIDTH))


def add_pass(graph, source="tokens", end=Graph.output, prefix=""):
    """Adds one attention layer and a head."""
    if source == "vectors":
        x = graph.input(WIDTH)
    else:
        x = graph.embed(Tensor.from_array(f"{prefix}table", TABLE))
    if source == "either":
        graph.overlay_input(x)
    cache = graph.kv_cache(KvCacheSpec(1, WIDTH))
    graph.store_kv(cache, x, x)
    graph.add(x, graph.attention(cache, x, 0.1))
    (logits,) = graph.matmul(x, Tensor.from_array(f"{prefix}head", HEAD))
    return end(graph, logits)


def make_program(source="tokens", end=Graph.output):
    graph = Graph()
    add_pass(graph, source, end)
    return program_for(graph, limits=LIMITS)


def forward(program, rows, inputs=None):
    return program.forward(rows, [sequence_of(TOKENS)], 0, inputs)


def test_an_output_is_what_a_trace_shows():
    program = make_program()
    rows = chain(TOKENS, outputs=[1, 4])
    (traced,) = program.trace(rows, [sequence_of(TOKENS)], program.graph.ops[-2])
    assert traced.shape == (2, VOCABULARY) and traced.any()
    np.testing.assert_array_equal(forward(program, rows), traced)


def test_a_step_with_no_output_rows_still_fills_the_kv_cache():
    expected = forward(make_program(), chain(TOKENS, outputs=[4]))
    program = make_program()
    assert forward(program, chain(TOKENS[:4])).shape == (0, VOCABULARY)
    np.testing.assert_array_equal(forward(program, chain(TOKENS[4:], 4, outputs=[4])), expected)


def test_a_value_that_is_already_selected_is_output_as_it_is():
    graph = Graph()
    graph.output(graph.select(graph.embed(Tensor.from_array("table", TABLE))))
    found = forward(program_for(graph, limits=LIMITS), chain(TOKENS, outputs=[1]))
    np.testing.assert_array_equal(found, TABLE[TOKENS[1:2]])


def test_embeddings_given_as_vectors_give_the_bits_of_their_tokens():
    expected = forward(make_program(), chain(TOKENS, outputs=EVERY_ROW))
    rows = chain([0] * len(TOKENS), outputs=EVERY_ROW)
    np.testing.assert_array_equal(forward(make_program("vectors"), rows, TABLE[TOKENS]), expected)


def test_some_rows_may_name_a_vector_in_place_of_their_token():
    rows = chain(TOKENS, outputs=EVERY_ROW)
    expected = forward(make_program(), rows)
    program = make_program("either")
    np.testing.assert_array_equal(forward(program, rows), expected)
    rows[1] = rows[1]._replace(token=0, input=1)
    rows[4] = rows[4]._replace(token=0, input=0)
    np.testing.assert_array_equal(forward(program, rows, TABLE[[19, 41]]), expected)


@pytest.mark.parametrize(
    ("source", "row", "inputs", "message"),
    [
        ("vectors", Row(0, 0), None, "needs an input vector"),
        ("vectors", Row(0, 0), TABLE[:1, :31], "has 32 values, not 31"),
        ("vectors", Row(0, 0), TABLE[:2], "1 rows cannot take 2"),
        ("vectors", Row(0, 0), TABLE[0], "must form a matrix"),
        ("either", Row(0, 0, input=0), None, "no input vector 0"),
        ("either", Row(0, 0, input=2), TABLE[:2], "no input vector 2"),
        ("either", Row(0, 0, input=-2), TABLE[:2], "no input vector -2"),
        ("either", Row(0, 0, input=0), TABLE[:17], "up to 16 input vectors"),
        ("tokens", Row(0, 0), TABLE[:1], "takes no input vectors"),
    ],
)
def test_bad_input_vectors_are_refused(source, row, inputs, message):
    with pytest.raises(EngineError, match=message):
        forward(make_program(source), [row], inputs)


def test_a_pass_gives_only_the_results_that_it_declares():
    with pytest.raises(EngineError, match="does not sample"):
        make_program().step(chain(TOKENS), [sequence_of(TOKENS)])
    with pytest.raises(EngineError, match="returns no vectors"):
        forward(make_program(end=Graph.sample), chain(TOKENS))


def test_an_output_must_end_its_pass():
    graph = Graph()
    add_pass(graph)
    graph.ops.append(replace(graph.ops[-1]))
    graph.passes = [range(len(graph.ops))]
    with pytest.raises(EngineError, match="must end its pass"):
        program_for(graph)


def test_a_submitted_step_ignores_later_changes_to_its_arguments():
    program = make_program("vectors", Graph.sample)
    sampling = Sampling(presence_penalty=100.0, logprobs=2)

    def submit(then_change):
        sequence = sequence_of(TOKENS, sampling)
        sequence.prompt_length = 0
        rows = chain(TOKENS, outputs=EVERY_ROW)
        inputs = TABLE[TOKENS]
        pending = program.submit(rows, [sequence], 0, inputs)
        if then_change:
            sequence.tokens[:] = sequence.tokens[:0]
            sequence.pages[0] = 10**6
            sequence.pages.extend(range(1000))
            inputs.fill(np.nan)
            rows.clear()
        return pending

    expected = submit(then_change=False).wait()
    assert len(expected) == len(TOKENS)
    assert submit(then_change=True).wait() == expected


def test_a_program_takes_no_other_call_while_a_step_is_pending():
    program = make_program(end=Graph.sample)
    batch = chain(TOKENS, outputs=[4]), [sequence_of(TOKENS, Sampling(logprobs=0))]
    expected = program.step(*batch)
    pending = program.submit(*batch)
    for call in (
        lambda: program.submit(chain([1, 2], outputs=[0]), [sequence_of([1, 2])]),
        lambda: program.resample(*batch, 4),
        lambda: program.commit(*batch, 4),
        lambda: program.trace(*batch, program.graph.ops[0]),
        lambda: program.timed_step(*batch),
        lambda: program.copy(CacheUnit.PAGE, 1, 0),
        lambda: program.read(CacheUnit.PAGE, 0),
    ):
        with pytest.raises(EngineError, match="a step is pending"):
            call()
    assert pending.wait() == expected
    with pytest.raises(EngineError, match="awaited already"):
        pending.wait()
    assert program.step(*batch) == expected


def test_a_program_may_be_closed_or_dropped_with_a_step_pending():
    batch = chain(TOKENS, outputs=[4]), [sequence_of(TOKENS)]
    program = make_program(end=Graph.sample)
    Program(program.graph, program.weights, LIMITS).submit(*batch)
    gc.collect(0)
    pending = program.submit(*batch)
    program.close()
    with pytest.raises(EngineError, match="closed program"):
        pending.wait()


def weights_on_two_devices(graph):
    first = [tensor for name, tensor in graph.tensors.items() if not name.startswith("draft")]
    second = [tensor for name, tensor in graph.tensors.items() if name.startswith("draft")]
    return [Weights(device_for(), first), Weights(device_for(), second)]


def test_passes_on_two_devices_act_as_one_program():
    graph = Graph()
    add_pass(graph)
    assert add_pass(graph, prefix="draft ") == 1
    whole = program_for(graph, limits=LIMITS)
    split = Program(graph, weights_on_two_devices(graph), LIMITS)
    for pass_index in (0, 1):
        whole.forward(chain(TOKENS[pass_index:]), [sequence_of(TOKENS)], pass_index)
    page = whole.read(CacheUnit.PAGE, 0)
    split.write(CacheUnit.PAGE, 1, page)
    split.copy(CacheUnit.PAGE, 0, 1)
    assert split.read(CacheUnit.PAGE, 0) == page
    batch = chain([5], 4, outputs=[4]), [sequence_of(TOKENS)]
    expected = whole.forward(*batch, 1)
    np.testing.assert_array_equal(split.forward(*batch, 1), expected)
    np.testing.assert_array_equal(split.trace(*batch, graph.ops[-2])[0], expected)


def test_passes_on_two_devices_cannot_share_a_kv_cache():
    graph = Graph()
    add_pass(graph)
    graph.output(graph.attention(0, graph.embed(Tensor.from_array("draft table", TABLE)), 0.1))
    with pytest.raises(EngineError, match="cannot share a KV cache"):
        Program(graph, weights_on_two_devices(graph), LIMITS)
