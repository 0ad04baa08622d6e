"""Describes forward passes as a list of ops. lucebox.h says what each op computes.

A method that returns nothing updates its first value in place.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lucebox.engine.native import lib
from lucebox.engine.op_list import OpList
from lucebox.engine.ops import Activation, Op, Value
from lucebox.engine.tensor import Tensor, WeightType


class Graph(OpList):
    def start_layer(self) -> None:
        """Marks a place where the first pass may be split between two devices."""
        if not self.passes:
            self.layer_starts.append(len(self.ops))

    def embed(self, table: Tensor) -> Value:
        return self._new(lib.LB_EMBED, table.columns, [], [table])

    def input(self, width: int, start: int = 0) -> Value:
        """Returns a part of the vector that a step is given for each row."""
        return self._new(lib.LB_INPUT, width, [], offset=start)

    def overlay_input(self, x: Value) -> None:
        """Replaces `x` in the rows that name an input vector, such as an image's embedding."""
        self._add(lib.LB_INPUT, [], [x], flags=lib.LB_OVERLAY)

    def add_input(self, x: Value, start: int = 0) -> None:
        """Adds a part of their input vector to `x`, in the rows that name one."""
        self._add(lib.LB_INPUT, [], [x], flags=lib.LB_ACCUMULATE, offset=start)

    def rms_norm(self, x: Value, weight: Tensor, epsilon: float) -> Value:
        """A weight that is narrower than `x` makes this a norm of each head."""
        return self._new(lib.LB_RMS_NORM, x.width, [x], [weight], scalar=epsilon)

    def layer_norm(self, x: Value, weight: Tensor, biases: Tensor, epsilon: float) -> Value:
        return self._new(lib.LB_LAYER_NORM, x.width, [x], [weight, biases], scalar=epsilon)

    def matmul(self, x: Value, *matrices: Tensor) -> tuple[Value, ...]:
        """Multiplies up to four matrices by one input, which is then quantised only once."""
        outs = tuple(Value(matrix.rows) for matrix in matrices)
        self._add(lib.LB_MATMUL, [x], outs, matrices)
        return outs

    def add_matmul(self, total: Value, x: Value, matrix: Tensor) -> None:
        self._add(lib.LB_MATMUL, [x], [total], [matrix], flags=lib.LB_ACCUMULATE)

    def glu(self, x: Value, gate: Tensor, up: Tensor, f: Activation = Activation.SILU) -> Value:
        return self._new(lib.LB_GLU, gate.rows, [x], [gate, up], activation=f)

    def route(
        self,
        logits: Value,
        used: int,
        f: Activation,
        biases: Tensor,
        scales: Tensor,
        normalize: bool,
    ) -> Value:
        """Returns the indices of the `used` best experts, followed by their weights."""
        flags = lib.LB_NORMALIZE if normalize else 0
        weights = [biases, scales]
        return self._new(lib.LB_ROUTE, 2 * used, [logits], weights, activation=f, flags=flags)

    def experts(
        self,
        x: Value,
        route: Value,
        matrices: list[Tensor],
        f: Activation,
        residual: Value | None,
        biases: Sequence[Tensor] = (),
        limit: float = 0.0,
    ) -> Value:
        """`matrices` are the gate, up and down stacks. A `residual` is added to, and returned.

        `biases` has a tensor for each stack, with a value for each of its rows. With a `limit`, an
        expert computes f(min(gate, limit)) * (clamp(up, -limit, limit) + 1).
        """
        out = residual or Value(x.width)
        flags = lib.LB_ACCUMULATE if residual else 0
        if limit:
            flags |= lib.LB_CLAMPED
        weights = [*matrices, _joined_vector(biases)] if biases else matrices
        self._add(
            lib.LB_EXPERTS, [x, route], [out], weights, activation=f, flags=flags, scalar=limit
        )
        return out

    def head_matmul(self, x: Value, stack: Tensor, n_heads: int) -> Value:
        """Multiplies each head of `x` by its own matrix. They lie one below the other."""
        rows = stack.rows // n_heads
        return self._new(lib.LB_HEAD_MATMUL, stack.rows, [x], [stack], head_dim=rows)

    def top_k(self, x: Value, k: int) -> Value:
        """Returns the indices of the `k` largest values, best first, followed by those values."""
        return self._new(lib.LB_TOP_K, 2 * k, [x])

    def pair_scores(
        self, candidates: Value, gates: Value, predecessors: Tensor, successors: Tensor
    ) -> Value:
        """Returns the k tokens of a `top_k`, then their scores after each of k predecessors.

        It computes output rows only, so no op that needs all rows may follow it.
        """
        k = candidates.width // 2
        tables = [predecessors, successors]
        return self._new(lib.LB_PAIR_SCORES, k + k * k, [candidates, gates], tables)

    def slice(self, x: Value, start: int, width: int, n_heads: int = 1) -> Value:
        """Returns `width` values of each head of `x`, from `start` on."""
        head_dim = x.width // n_heads
        return self._new(lib.LB_SLICE, n_heads * width, [x], head_dim=head_dim, offset=start)

    def concat(self, first: Value, second: Value, n_heads: int = 1) -> Value:
        """Returns each head of `first` followed by that of `second`."""
        width = first.width + second.width
        return self._new(lib.LB_CONCAT, width, [first, second], head_dim=width // n_heads)

    def add(self, total: Value, x: Value) -> None:
        self._add(lib.LB_ADD, [x], [total])

    def bias(self, x: Value, biases: Tensor, f: Activation = Activation.IDENTITY) -> None:
        self._add(lib.LB_BIAS, [], [x], [biases], activation=f)

    def scale(self, x: Value, factor: Tensor) -> None:
        self._add(lib.LB_SCALE, [], [x], [factor])

    def mul_act(self, x: Value, gates: Value, f: Activation) -> None:
        self._add(lib.LB_MUL_ACT, [gates], [x], activation=f)

    def softcap(self, x: Value, cap: float) -> None:
        self._add(lib.LB_SOFTCAP, [], [x], scalar=cap)

    def clamp(self, x: Value, bounds: Tensor) -> Value:
        return self._new(lib.LB_CLAMP, x.width, [x], [bounds])

    def scale_by_position(self, x: Value, beta: float, period: int) -> None:
        """Multiplies `x` by 1 + beta * log(1 + position // period)."""
        self._add(lib.LB_POSITION_SCALE, [], [x], scalar=beta, period=period)

    def rope_angles(
        self, frequencies: Tensor, scale: float = 1.0, offset: int = 0, axes: Tensor | None = None
    ) -> Value:
        """Returns the angles of each row's position plus `offset`.

        `axes` has an `Axis` for each frequency, which then takes the rotary position on that axis.
        """
        width = 2 * frequencies.columns
        weights = [frequencies, axes] if axes else [frequencies]
        return self._new(lib.LB_ROPE_ANGLES, width, [], weights, scalar=scale, offset=offset)

    def rope(self, x: Value, angles: Value, head_dim: int, interleaved: bool = False) -> None:
        flags = lib.LB_INTERLEAVED if interleaved else 0
        self._add(lib.LB_ROPE, [angles], [x], flags=flags, head_dim=head_dim)

    def store_kv(self, cache: int, keys: Value, values: Value | None = None) -> None:
        """A latent cache takes no values."""
        self._add(lib.LB_STORE_KV, [keys, values] if values else [keys], [], cache=cache)

    def attention(
        self,
        cache: int,
        queries: Value,
        scale: float,
        non_causal: bool = False,
        mask: Value | None = None,
        sinks: Tensor | None = None,
        whole_images: bool = False,
    ) -> Value:
        """Any earlier op may have filled the cache, even one of an earlier pass.

        With `whole_images`, a row of a bidirectional image also sees that image's later rows.
        """
        shape = self.caches[cache]
        width = queries.width // shape.head_dim * shape.value_dim
        weights = [sinks] if sinks else []
        flags = lib.LB_NON_CAUSAL if non_causal else 0
        if whole_images:
            flags |= lib.LB_WHOLE_IMAGES
        inputs = [queries, mask] if mask else [queries]
        return self._new(
            lib.LB_ATTENTION, width, inputs, weights, cache=cache, scalar=scale, flags=flags
        )

    def rank_blocks(self, cache: int, queries: Value, margin: float, context: int) -> Value:
        """Returns a block-sparse mask for `attention`. `context` must be the program's."""
        n_heads = queries.width // self.caches[cache].head_dim
        blocks = math.ceil(context / lib.LB_BLOCK_TOKENS)
        return self._new(
            lib.LB_RANK_BLOCKS, n_heads * blocks, [queries], cache=cache, scalar=margin
        )

    def salience(
        self, cache: int, queries: Value, scale: float, context: int, residual: Value | None = None
    ) -> Value:
        """Returns the largest attention weight that any head gives each position.

        `queries` must be selected, and `context` must be the program's. A `residual` is an earlier
        result, which keeps the larger of the two.
        """
        out = residual or Value(context, selected=True)
        flags = lib.LB_ACCUMULATE if residual else 0
        self._add(lib.LB_SALIENCE, [queries], [out], cache=cache, scalar=scale, flags=flags)
        return out

    def select(self, x: Value) -> Value:
        """Returns the output rows of `x`."""
        out = Value(x.width, selected=True)
        self._add(lib.LB_SELECT, [x], [out])
        return out

    def conv(self, state: int, x: Value, taps: Tensor, f: Activation) -> Value:
        return self._new(lib.LB_CONV, x.width, [x], [taps], state=state, activation=f)

    def dynamic_conv(self, x: Value, taps: Value, base: Tensor) -> Value:
        """Convolves each row with its ancestors in the step, by `base` plus its own `taps`."""
        return self._new(lib.LB_DYNAMIC_CONV, x.width, [x, taps], [base])

    def read_state(self, state: int) -> Value:
        return self._new(lib.LB_READ_STATE, self.states[state].columns, [], state=state)

    def gated_delta_net(
        self, state: int, inputs: Iterable[Value], weights: list[Tensor], tiled_key_heads: bool
    ) -> Value:
        """`inputs` are qkv, a and b; `weights` are the slope and the bias of the decay."""
        n_heads = weights[0].columns
        shape = self.states[state]
        return self._new(
            lib.LB_GATED_DELTA_NET,
            n_heads * shape.columns,
            inputs,
            weights,
            state=state,
            head_dim=shape.rows // n_heads,
            flags=lib.LB_TILED_KEY_HEADS if tiled_key_heads else 0,
        )

    def sample(self, logits: Value) -> int:
        """Ends a pass that samples a token for each output row, and returns the pass's index."""
        return self._end_with(lib.LB_SAMPLE, logits)

    def output(self, value: Value) -> int:
        """Ends a pass that returns `value` for each output row, and returns the pass's index."""
        return self._end_with(lib.LB_OUTPUT, value)

    def _end_with(self, kind: int, result: Value) -> int:
        self._add(kind, [result], [])
        return self._end_pass()

    def _new(
        self,
        kind: int,
        width: int,
        inputs: Iterable[Value],
        weights: Sequence[Tensor] = (),
        **options: Any,
    ) -> Value:
        """Adds an op that has one new output, and returns that."""
        out = Value(width)
        self._add(kind, inputs, [out], weights, **options)
        return out

    def _add(
        self,
        kind: int,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        weights: Sequence[Tensor] = (),
        **options: Any,
    ) -> None:
        for tensor in weights:
            stored = tensor.converted(WeightType.F32) if tensor.is_vector else tensor
            self.tensors[tensor.name] = stored
        names = tuple(tensor.name for tensor in weights)
        # An op with no weights is named after the graph's newest tensor.
        name = names[0] if names else f"after {next(reversed(self.tensors), 'the start')}"
        self.ops.append(Op(name, kind, tuple(inputs), tuple(outputs), names, **options))


def _joined_vector(parts: Sequence[Tensor]) -> Tensor:
    """Returns one vector of all the parts' values, which are read only when it is."""

    def read(_: range) -> bytes:
        return np.concatenate([part.to_array().ravel() for part in parts]).tobytes()

    size = sum(part.rows * part.columns for part in parts)
    return Tensor(" and ".join(part.name for part in parts), WeightType.F32, (size,), read)
