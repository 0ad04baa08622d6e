"""Random graphs of the ops that a GPU's matmuls take over: fused, plain, and on the CPU."""

import random
from contextlib import closing

import numpy as np
import pytest

from lucebox.engine import Activation, Graph, Knob, Tensor, WeightType
from support.matrices import random_matrix
from support.ops import given, normal
from support.stepping import IS_EMULATED, chain, program_for, sequence_of

# Few widths make values share buffers.
WIDTHS = (1, 8, 33, 96, 256, 512, 800, 2304)
ROW_COUNTS = (1, 2, 3, 8, 9, 17, 23, 32, 33, 70)
MULTIPROCESSORS = (1, 3, 82, 170)
ACTIVATIONS = (Activation.SILU, Activation.GELU, Activation.SIGMOID)
MAX_WEIGHTS = 300_000  # in a matrix
STEPS = 7
SEEDS = range(1, 4) if IS_EMULATED else range(60)  # Only a real GPU's blocks can race.
# The CPU's reference does not round inputs to 8 bits, and random gates magnify the difference.
CPU_ERROR = 0.25  # of the norm


class RandomGraph:
    def __init__(self, seed, rows):
        self.random = random.Random(seed)
        self.graph = Graph()
        self.widths = [*self.random.sample(WIDTHS, 2), 256]
        self.types = self.random.sample(list(WeightType), 3)
        self.values = [given(self.graph, normal(rows, self.widths[0], seed=seed))]
        steps = (self.norm, self.matmul, self.matmul, self.glu, self.add_matmul, self.experts)
        for _ in range(STEPS):
            self.random.choice(steps)(self.random.choice(self.values[-3:]))
        # The values that are left out of the result die early.
        result = self.values.pop()
        for value in self.random.sample(self.values, len(self.values) // 2):
            result = self.graph.concat(result, value)
        self.graph.slice(result, 0, result.width)

    def name(self):
        return f"tensor {self.random.getrandbits(64)}"

    def vector(self, width):
        return Tensor.from_array(self.name(), normal(width, seed=self.random.getrandbits(30)))

    def matrix(self, rows, columns):
        kinds = [kind for kind in self.types if columns % kind.block_size == 0]
        kind = self.random.choice(kinds or [WeightType.F16, WeightType.F32])
        return random_matrix(self.name(), kind, rows, columns, self.random.getrandbits(30))[0]

    def width_for(self, x):
        return self.random.choice([w for w in self.widths if w * x.width <= MAX_WEIGHTS] or [32])

    def partner_of(self, x, width):
        others = [value for value in self.values if value.width == width and value is not x]
        return self.random.choice(others) if others else None

    def maybe(self):
        return self.random.random() < 0.5

    def norm(self, x):
        self.values.append(self.graph.rms_norm(x, self.vector(x.width), 1e-6))
        return self.values[-1]

    def maybe_norm(self, x):
        return self.norm(x) if self.maybe() else x

    def matmul(self, x):
        x = self.maybe_norm(x)
        count = self.random.choice((1, 1, 1, 2, 3))
        outs = self.graph.matmul(
            x, *(self.matrix(self.width_for(x), x.width) for _ in range(count))
        )
        for y in outs:
            if self.maybe():
                self.graph.bias(y, self.vector(y.width))
            if (gate := self.partner_of(y, 1)) and self.maybe():
                self.graph.mul_act(y, gate, Activation.SIGMOID)
            total = self.partner_of(y, y.width)
            if total and self.maybe():
                self.graph.add(total, y)
            if not total or self.maybe():
                self.values.append(y)

    def glu(self, x):
        x = self.maybe_norm(x)
        width = self.width_for(x)
        gate, up = (self.matrix(width, x.width) for _ in range(2))
        self.values.append(self.graph.glu(x, gate, up, self.random.choice(ACTIVATIONS)))

    def add_matmul(self, x):
        x = self.maybe_norm(x)
        if total := self.partner_of(x, self.width_for(x)):
            self.graph.add_matmul(total, x, self.matrix(total.width, x.width))

    def experts(self, x):
        if x.width % 32 or x.width > 800:
            return
        x = self.norm(x)
        count = self.random.choice((2, 5, 8))
        inner = self.random.choice((32, 96, 256))
        (logits,) = self.graph.matmul(x, self.matrix(count, x.width))
        # Biases that are far apart choose the experts, so that rounding cannot.
        order = 10.0 * np.array(self.random.sample(range(count), count))
        choice = Tensor.from_array(self.name(), order), self.vector(count)
        used = self.random.randint(1, count)
        route = self.graph.route(logits, used, Activation.SIGMOID, *choice, self.maybe())
        stacks = [self.matrix(count * inner, x.width) for _ in range(2)]
        stacks.append(self.matrix(count * x.width, inner))
        biases = [self.vector(stack.rows) for stack in stacks] if self.maybe() else []
        residual = self.partner_of(x, x.width) if self.maybe() else None
        limit = self.random.choice((0, 7))
        y = self.graph.experts(x, route, stacks, Activation.SILU, residual, biases, limit)
        if not residual:
            self.values.append(y)


def result_of(program, rows):
    tokens = list(range(rows))
    return program.trace(chain(tokens), [sequence_of(tokens)], program.graph.ops[-1])[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_fusions_and_knobs_change_no_bit_of_a_random_graph(gpu, monkeypatch, seed):
    choose = random.Random(seed)
    monkeypatch.setenv("EMULATED_GPU_SMS", str(choose.choice(MULTIPROCESSORS)))
    most_rows = choose.choice(ROW_COUNTS[2:])
    graph = RandomGraph(seed, most_rows).graph
    program = program_for(graph, gpu)
    with closing(program.weights[0].device) as device:
        device.tune(Knob.FUSION, device.candidates(Knob.FUSION)[-1])
        plain = result_of(program, most_rows)
        for rows in (1, 2, choose.randint(3, most_rows), most_rows):
            for knob in Knob:
                device.tune(knob, choose.choice(device.candidates(knob)))
            device.tune(Knob.FUSION, 0 if rows <= 2 else choose.randrange(2))
            assert (result_of(program, rows) == plain[:rows]).all(), rows
    on_cpu = result_of(program_for(graph, "reference"), most_rows)
    assert np.linalg.norm(plain - on_cpu) <= CPU_ERROR * np.linalg.norm(on_cpu)
