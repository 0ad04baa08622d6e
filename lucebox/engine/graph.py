"""Describes forward passes as a list of ops. lucebox.h says what each op computes.

A method that returns nothing changes its first value in place.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lucebox.engine.native import lib
from lucebox.engine.ops import Activation, KvCacheSpec, Op, StateSpec, Value
from lucebox.engine.tensor import Tensor, WeightType


class Graph:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.caches: list[KvCacheSpec] = []
        self.states: list[StateSpec] = []
        self.tensors: dict[str, Tensor] = {}  # in order of first use
        self.passes: list[range] = []  # of ops

    @property
    def uses_slots(self) -> bool:
        return bool(self.states) or any(cache.window for cache in self.caches)

    def embed(self, table: Tensor) -> Value:
        return self._new(lib.LB_EMBED, table.columns, [], [table])

    def rms_norm(self, x: Value, gains: Tensor, epsilon: float) -> Value:
        """Narrower gains make it a norm of each head."""
        return self._new(lib.LB_RMS_NORM, x.width, [x], [gains], scalar=epsilon)

    def matmul(self, x: Value, *matrices: Tensor) -> tuple[Value, ...]:
        """Up to four products of one input, which is then quantised only once."""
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
        options = {"activation": f, "flags": lib.LB_NORMALIZE * normalize}
        return self._new(lib.LB_ROUTE, 2 * used, [logits], [biases, scales], **options)

    def experts(
        self, x: Value, route: Value, matrices: list[Tensor], f: Activation, residual: Value | None
    ) -> Value:
        """`matrices` are the gate, up and down stacks."""
        out, flags = residual or Value(x.width), lib.LB_ACCUMULATE * bool(residual)
        self._add(lib.LB_EXPERTS, [x, route], [out], matrices, activation=f, flags=flags)
        return out

    def add(self, total: Value, x: Value) -> None:
        self._add(lib.LB_ADD, [x], [total])

    def bias(self, x: Value, biases: Tensor) -> None:
        self._add(lib.LB_BIAS, [], [x], [biases])

    def scale(self, x: Value, factor: Tensor) -> None:
        self._add(lib.LB_SCALE, [], [x], [factor])

    def mul_act(self, x: Value, gates: Value, f: Activation) -> None:
        self._add(lib.LB_MUL_ACT, [gates], [x], activation=f)

    def softcap(self, x: Value, cap: float) -> None:
        self._add(lib.LB_SOFTCAP, [], [x], scalar=cap)

    def rope_angles(self, frequencies: Tensor, scale: float = 1.0) -> Value:
        return self._new(
            lib.LB_ROPE_ANGLES, 2 * frequencies.columns, [], [frequencies], scalar=scale
        )

    def rope(self, x: Value, angles: Value, head_dim: int, interleaved: bool = False) -> None:
        flags = lib.LB_INTERLEAVED * interleaved
        self._add(lib.LB_ROPE, [angles], [x], flags=flags, head_dim=head_dim)

    def kv_cache(self, cache: KvCacheSpec) -> int:
        self.caches.append(cache)
        return len(self.caches) - 1

    def store_kv(self, cache: int, keys: Value, values: Value) -> None:
        self._add(lib.LB_STORE_KV, [keys, values], [], cache=cache)

    def attention(
        self,
        cache: int,
        queries: Value,
        scale: float,
        non_causal: bool = False,
        mask: Value | None = None,
    ) -> Value:
        options = {"cache": cache, "scalar": scale, "flags": lib.LB_NON_CAUSAL * non_causal}
        inputs = [queries, mask] if mask else [queries]
        return self._new(lib.LB_ATTENTION, queries.width, inputs, **options)

    def rank_blocks(self, cache: int, queries: Value, margin: float, context: int) -> Value:
        """A mask for `attend`. `context` must be the program's."""
        width = queries.width // self.caches[cache].head_dim * -(-context // lib.LB_BLOCK_TOKENS)
        return self._new(lib.LB_RANK_BLOCKS, width, [queries], cache=cache, scalar=margin)

    def salience(
        self, cache: int, queries: Value, scale: float, context: int, residual: Value | None = None
    ) -> Value:
        """`queries` are selected, and `context` must be the program's."""
        out, flags = residual or Value(context, selected=True), lib.LB_ACCUMULATE * bool(residual)
        self._add(lib.LB_SALIENCE, [queries], [out], cache=cache, scalar=scale, flags=flags)
        return out

    def select(self, x: Value) -> Value:
        self._add(lib.LB_SELECT, [x], [out := Value(x.width, selected=True)])
        return out

    def state(self, rows: int, columns: int) -> int:
        self.states.append(StateSpec(rows, columns))
        return len(self.states) - 1

    def conv(self, state: int, x: Value, taps: Tensor, f: Activation) -> Value:
        return self._new(lib.LB_CONV, x.width, [x], [taps], state=state, activation=f)

    def read_state(self, state: int) -> Value:
        return self._new(lib.LB_READ_STATE, self.states[state].columns, [], state=state)

    def gated_delta_net(
        self, state: int, inputs: Iterable[Value], weights: list[Tensor], tiled_key_heads: bool
    ) -> Value:
        """`inputs` are qkv, a and b; `weights` are the slope and the bias of the decay."""
        heads, (rows, columns) = weights[0].columns, self.states[state]
        options = {
            "state": state,
            "head_dim": rows // heads,
            "flags": lib.LB_TILED_KEY_HEADS * tiled_key_heads,
        }
        return self._new(lib.LB_GATED_DELTA_NET, heads * columns, inputs, weights, **options)

    def sample(self, logits: Value) -> int:
        """Ends a pass, and returns its number."""
        self._add(lib.LB_SAMPLE, [logits], [])
        start = self.passes[-1].stop if self.passes else 0
        self._select_after(max([start, *(i for i, op in enumerate(self.ops) if op.remembers)]))
        self.passes.append(range(start, len(self.ops)))
        return len(self.passes) - 1

    def assign_buffers(self) -> dict[Value, int]:
        """Numbers the values. One takes over the buffer of a dead one of its shape."""
        last_use = {value: op for op in self.ops for value in op.operands}
        buffers: dict[Value, int] = {}
        free: dict[tuple[int, bool], list[int]] = {}
        count = 0
        for op in self.ops:
            operands = dict.fromkeys(op.operands)
            for value in (v for v in operands if v not in buffers):
                if spare := free.get((value.width, value.selected)):
                    buffers[value] = spare.pop()
                else:
                    buffers[value], count = count, count + 1
            for value in (v for v in operands if last_use[v] is op):
                free.setdefault((value.width, value.selected), []).append(buffers[value])
        return buffers

    def _select_after(self, index: int) -> None:
        """Once the last memory is written, only the rows with logits matter."""
        head, tail = self.ops[: index + 1], self.ops[index + 1 :]
        known = {value for op in head for value in op.outputs}
        twins = {v: Value(v.width, selected=True) for op in tail for v in op.operands}
        head += [Op("select", lib.LB_SELECT, (v,), (twins[v],)) for v in twins if v in known]
        self.ops = head + [
            replace(
                op,
                inputs=tuple(twins[v] for v in op.inputs),
                outputs=tuple(twins[v] for v in op.outputs),
            )
            for op in tail
        ]

    def _new(
        self,
        kind: int,
        width: int,
        inputs: Iterable[Value],
        weights: Sequence[Tensor] = (),
        **options: Any,
    ) -> Value:
        self._add(kind, inputs, [out := Value(width)], weights, **options)
        return out

    def _add(
        self,
        kind: int,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        weights: Sequence[Tensor] = (),
        **options: Any,
    ) -> None:
        used = {t.name: t.converted(WeightType.F32) if t.is_vector else t for t in weights}
        self.tensors |= used
        names = tuple(tensor.name for tensor in weights)
        # An op with no weights is known by the last one that had some.
        name = names[0] if names else f"after {next(reversed(self.tensors), 'the start')}"
        self.ops.append(Op(name, kind, tuple(inputs), tuple(outputs), names, **options))
