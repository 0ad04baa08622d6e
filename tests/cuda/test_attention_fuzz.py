"""Random attention layers in random mixed steps, against the CPU's reference and for equal bits."""

from contextlib import closing
from random import Random
from typing import NamedTuple

import numpy as np
import pytest

from lucebox.engine import (
    NONE,
    Activation,
    Graph,
    Knob,
    KvCacheSpec,
    KvType,
    KvTypes,
    Limits,
    Program,
    Tensor,
    Weights,
    pages_for,
)
from support.ops import given, normal
from support.stepping import IS_EMULATED, chain, device_for, path_to, random_rows, sequence_of

SEEDS = range(5 if IS_EMULATED else 40)
TOKENS = 37
NAN_TOKEN = TOKENS
STEP_ROWS = 700
STALE_CELLS = 40
MASK_BLOCK = 128
SHARED_KILOBYTES = [64, 99, 163, 227]  # of a Turing, an RTX 3090, an A100 and an H100
QUANTISED = [KvType.Q8_0, KvType.Q4_0, KvType.TQ3_0]
# A case's products of a query and a key, times their dimensions, stay near this.
WORK = 20_000_000 if IS_EMULATED else 100_000_000


class Case(NamedTuple):
    spec: KvCacheSpec
    group: int
    types: KvTypes
    pasts: list  # the tokens in each sequence's cache
    rows: list  # of the step
    has_mask: bool
    has_sinks: bool

    @property
    def context(self):
        return max(map(len, self.pasts)) + STEP_ROWS + STALE_CELLS


def random_spec(rng):
    head_dim = rng.choice([8, 20, 32, 32, 42, 64, 64, 96, 128, 192, 256, 256, 320, 512, 576])
    latent_dim = 0
    if head_dim == 576 or (head_dim > 32 and rng.random() < 0.15):
        latent_dim = min(512, head_dim - 32 if head_dim % 32 == 0 else 32)
    window = rng.choice([0, 0, 0, 5, 70, 300])
    return KvCacheSpec(rng.choice([1, 1, 2, 3]), head_dim, window, latent_dim=latent_dim)


def random_case(rng):
    spec = random_spec(rng)
    group = rng.choice([1, 2, 3, 6, 8, 16, 40])
    kinds = [KvType.F16] * 2 + QUANTISED if spec.head_dim % 32 == 0 else [KvType.F16]
    keys = rng.choice(kinds)
    types = KvTypes(keys, rng.choice([keys, rng.choice(kinds)]))
    pairs = WORK // (spec.n_kv_heads * max(group, 8) * max(spec.head_dim, 64))
    longest = min(pairs // 8, rng.choice([100, 700, 5000, 20_000]))
    starts = [rng.randint(0, longest) for _ in range(rng.randint(1, 3))]
    most = max(2, min(200, pairs // (sum(starts) + 300)))
    pasts = [rng.choices(range(TOKENS), k=start) for start in starts]
    has_mask = not spec.window and rng.random() < 0.3
    rows = random_rows(rng, starts, most, TOKENS)
    return Case(spec, group, types, pasts, rows, has_mask, rng.random() < 0.3)


class Layer:
    """A case's layer on one device. Its cache holds the pasts, and NaNs after them."""

    def __init__(self, case, device):
        self.graph = graph = Graph()
        spec = case.spec
        heads = spec.n_kv_heads * case.group

        def table(name, width, scale=1):
            values = scale * normal(TOKENS + 1, width, seed=ord(name[0]))
            values[NAN_TOKEN] = np.nan
            return given(graph, values, name)

        cache = graph.kv_cache(spec)
        keys = table("keys", spec.n_kv_heads * spec.head_dim)
        graph.store_kv(cache, keys, None if spec.latent_dim else table("values", keys.width))
        store = graph.ops[-1]
        mask = None
        if case.has_mask:
            blocks = -(-case.context // MASK_BLOCK)
            mask = given(graph, 1.0 * (normal(TOKENS + 1, heads * blocks) > 0.7), "mask")
        sinks = Tensor.from_array("sinks", 3 * normal(heads)) if case.has_sinks else None
        gates = table("gates", heads)
        queries = table("queries", heads * spec.head_dim, scale=3)
        out = graph.attention(cache, queries, spec.head_dim**-0.5, mask=mask, sinks=sinks)
        graph.mul_act(out, gates, Activation.SIGMOID)

        pages = pages_for(case.context)
        count = len(case.pasts)
        limits = Limits(STEP_ROWS, 1, case.context, count * pages, count, case.types)
        self.program = Program(graph, [Weights(device, graph.tensors.values())], limits)
        self.sequences = [
            sequence_of([], pages=range(slot, count * pages, count)[::-1], slot=slot)
            for slot in range(count)
        ]
        for sequence, past in zip(self.sequences, case.pasts, strict=True):
            tokens = [*past, *[NAN_TOKEN] * STALE_CELLS]
            for start in range(0, len(tokens), STEP_ROWS):
                rows = chain(tokens[start : start + STEP_ROWS], start)
                self.program.trace(rows, [sequence], store)

    def attend(self, rows):
        return self.program.trace(rows, self.sequences, self.graph.ops[-1])[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_step(gpu, monkeypatch, seed):
    rng = Random(seed)
    case = random_case(rng)
    rows = case.rows
    monkeypatch.setenv("EMULATED_GPU_SMS", str(rng.choice([1, 3, 20])))
    monkeypatch.setenv("EMULATED_GPU_SHARED", str(rng.choice(SHARED_KILOBYTES) << 10))
    with closing(device_for(gpu)) as device:
        layer = Layer(case, device)
        candidates = device.candidates(Knob.ATTENTION)
        device.tune(Knob.ATTENTION, rng.choice(candidates))
        together = layer.attend(rows)
        expected = Layer(case, device_for("reference")).attend(rows)
        np.testing.assert_allclose(together, expected, atol=0.01, equal_nan=False)

        # The last row's ancestors are committed, and it is decoded alone after them.
        *ancestors, last = path_to(rows, len(rows) - 1)
        if ancestors:
            layer.program.commit(rows, layer.sequences, ancestors[-1])
        alone = [last, *rng.sample([i for i, row in enumerate(rows) if not row.draft], 1)]
        for index in alone:
            device.tune(Knob.ATTENTION, rng.choice(candidates))
            device.tune(Knob.FUSION, rng.choice(device.candidates(Knob.FUSION)))
            decoded = layer.attend([rows[index]._replace(parent=NONE, draft=False)])
            assert (decoded == together[index]).all()
