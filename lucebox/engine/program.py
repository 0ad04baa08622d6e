"""A program is a graph made ready to run: validated, and with all its memory reserved."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lucebox.engine.batch import (
    NO_CHAIN,
    NONE,
    Chain,
    NativeBatch,
    Row,
    Rows,
    SampledToken,
    SampledTokens,
    Sequence,
)
from lucebox.engine.device import Device, MetaDevice, Weights
from lucebox.engine.graph import Graph
from lucebox.engine.memory import CacheUnit, ExpertStats, Limits, ProgramMemory
from lucebox.engine.native import Handle, checked, ffi, lib
from lucebox.engine.ops import Op
from lucebox.engine.stage import Stage
from lucebox.engine.tensor import Tensor
from lucebox.errors import EngineError

MAX_LAUNCHES_PER_OP = 32


class KernelLaunch(NamedTuple):
    """One run of a kernel on a GPU."""

    op: Op
    kernel: str
    seconds: float


class PendingStep:
    """A step that has been submitted. Its program takes no other call until `wait` has ended."""

    def __init__(self, program: Handle, batch: NativeBatch, tokens: SampledTokens) -> None:
        self.is_pending = True
        self._program = program
        self._batch = batch  # the engine borrows it until the wait
        self._tokens = tokens

    def wait(self) -> list[SampledToken]:
        """Finishes the step, and returns a sampled token for each output row."""
        tokens = self.wait_in_place()
        return [tokens[output] for output in range(self._batch.output_count)]

    def wait_in_place(self) -> SampledTokens:
        """Finishes the step. Its tokens can be read until the program's next one."""
        if not self.is_pending:
            raise EngineError("the step has been awaited already")
        self.is_pending = False
        checked(lib.lb_wait(self._program.pointer))
        return self._tokens


class _PassLocation(NamedTuple):
    stage: Stage
    pass_index: int  # among the stage's own passes


class Program:
    """Runs the passes of a graph, each on the device that holds its weights.

    A page or a state slot has a part on each device, so the KV cache manager need not know of them.
    Only one thread at a time may use or close a program.
    """

    def __init__(self, graph: Graph, weights: list[Weights], limits: Limits) -> None:
        self.graph = graph
        self.weights = weights
        self.limits = limits
        self._stages: list[Stage] = []
        self._locations: dict[int, _PassLocation] = {}
        try:
            self._create_stages()
        except BaseException:
            self.close()  # or the traceback would keep the memory
            raise
        self._tokens = SampledTokens(limits.outputs)
        self._token_results = ffi.new("lb_results *", _results(tokens=self._tokens.native))[0]
        # Each pass keeps the batch of its last step, since its next one mostly differs little.
        self._batches = {
            index: NativeBatch(location.pass_index) for index, location in self._locations.items()
        }
        self._last_step: PendingStep | None = None

    def close(self) -> None:
        """Frees the program's memory, but not its weights. It may be called again."""
        for stage in self._stages:
            stage.handle.close()

    @property
    def memory(self) -> ProgramMemory:
        """The memory is summed over the program's devices."""
        return ProgramMemory(
            working=sum(stage.memory.working for stage in self._stages),
            page=self.unit_bytes(CacheUnit.PAGE),
            slot=self.unit_bytes(CacheUnit.SLOT),
            expert_cache=sum(stage.memory.expert_cache for stage in self._stages),
        )

    @property
    def expert_stats(self) -> ExpertStats:
        """These are the expert caches' sums, as of the last step that has ended."""
        by_stage = [stage.expert_stats for stage in self._stages]
        return ExpertStats(*map(sum, zip(*by_stage, strict=True)))

    def read_use_counts(self) -> NDArray[np.float32]:
        """Returns each offloaded expert's decayed uses a token, in an order of the program's."""
        return np.concatenate([stage.read_use_counts() for stage in self._stages])

    def write_use_counts(self, counts: ArrayLike) -> None:
        """Takes over such counts, and fills the expert caches with the most used."""
        starts = np.cumsum([stage.expert_stats.experts for stage in self._stages[:-1]], dtype=int)
        parts = np.split(np.ascontiguousarray(counts, np.float32), starts)
        for stage, part in zip(self._stages, parts, strict=True):
            stage.write_use_counts(part)

    def runs_ahead(self, pass_index: int) -> bool:
        """Returns whether the pass's device computes while the host does something else."""
        return self._locate(pass_index).stage.device.backend != "cpu"

    def submit(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        pass_index: int = 0,
        inputs: ArrayLike | None = None,
        chain: Chain = NO_CHAIN,
    ) -> PendingStep:
        """Starts a step of a pass that samples. `Rows` are borrowed, and all else is copied.

        A GPU computes from now on. A CPU computes in `wait`, with the waiting thread's help.
        `inputs` are the vectors that rows name. If no row names one, each row takes its own.
        The tokens of a `chain` follow the step's own, link by link.
        """
        if self._last_step and self._last_step.is_pending:
            raise EngineError("a step is pending: wait for it first")
        stage = self._locate(pass_index).stage
        if chain.links:
            links = self._locate(chain.pass_index)
            if links.stage is not stage:
                raise EngineError("the passes of a chain must lie on one device")
            chain = Chain(chain.links, links.pass_index, chain.stride)
        batch = self._batches[pass_index]
        batch.fill(rows, sequences, inputs, chain)
        checked(lib.lb_submit(stage.handle.pointer, batch.pointer, self._token_results))
        self._last_step = PendingStep(stage.handle, batch, self._tokens)
        return self._last_step

    def step(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        pass_index: int = 0,
        inputs: ArrayLike | None = None,
    ) -> list[SampledToken]:
        """Submits a step and waits for it."""
        return self.submit(rows, sequences, pass_index, inputs).wait()

    def forward(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        pass_index: int = 0,
        inputs: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """Runs a pass that ends in `Graph.output`, and returns a vector for each output row."""
        stage, own_index = self._locate(pass_index)
        batch = _batch_of(rows, sequences, own_index, inputs)
        vectors = np.empty((batch.output_count, stage.output_widths[own_index]), np.float32)
        program = stage.handle.pointer
        checked(lib.lb_submit(program, batch.pointer, _results(vectors=_floats_of(vectors))))
        checked(lib.lb_wait(program))
        return vectors

    def resample(self, rows: Rows | list[Row], sequences: list[Sequence], row: int) -> SampledToken:
        """Samples again from the last step's logits, with the row's new mask and forced token."""
        stage, own_index = self._locate(0)
        batch = _batch_of(rows, sequences, own_index)
        tokens = SampledTokens(1)
        checked(lib.lb_resample(stage.handle.pointer, batch.pointer, row, tokens.native))
        return tokens[0]

    def commit(self, rows: Rows | list[Row], sequences: list[Sequence], last: int) -> None:
        """Writes the last step's draft rows on the path to the row `last` to the KV cache."""
        stage, own_index = self._locate(0)
        batch = self._batches[0]
        if rows is not batch.rows:
            batch = _batch_of(rows, sequences, own_index)
        checked(lib.lb_commit(stage.handle.pointer, batch.pointer, last))

    def unit_bytes(self, unit: CacheUnit) -> int:
        return sum(stage.unit_bytes(unit) for stage in self._stages)

    def copy(self, unit: CacheUnit, to: int, source: int) -> None:
        for stage in self._stages:
            checked(lib.lb_copy(stage.handle.pointer, unit, to, source, ffi.NULL, 0))

    def read(self, unit: CacheUnit, index: int) -> bytearray:
        """Returns a page or a state slot, in a layout that only the same program can `write`."""
        data = bytearray(self.unit_bytes(unit))
        self._copy_with_host(unit, NONE, index, data)
        return data

    def write(self, unit: CacheUnit, index: int, data: bytes | memoryview) -> None:
        self._copy_with_host(unit, index, NONE, data)

    def trace(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        op: Op,
        inputs: ArrayLike | None = None,
    ) -> list[NDArray[np.float32]]:
        """For debugging: runs the op's pass as far as the op, and returns the op's outputs."""
        op_index = self.graph.ops.index(op)
        passes = self.graph.all_passes()
        pass_index = next(i for i, ops in enumerate(passes) if op_index in ops)
        stage, own_index = self._locate(pass_index)
        own_op = stage.passes[own_index][passes[pass_index].index(op_index)]
        batch = _batch_of(rows, sequences, own_index, inputs)
        results = []
        for value in op.outputs:
            count = batch.output_count if value.selected else len(rows)
            out = np.empty((count, value.width), np.float32)
            program = stage.handle.pointer
            buffer = stage.buffers[value]
            checked(lib.lb_trace(program, batch.pointer, own_op, buffer, _floats_of(out), out.size))
            results.append(out)
        return results

    def timed_step(self, rows: Rows | list[Row], sequences: list[Sequence]) -> dict[Op, float]:
        """Runs a step of the first pass, and returns the seconds that each op took."""
        stage, own_index = self._locate(0)
        batch = _batch_of(rows, sequences, own_index)
        ops = [self.graph.ops[index] for index in self.graph.all_passes()[0]]
        seconds = ffi.new("double[]", len(ops))
        results = self._token_results
        checked(lib.lb_timed_step(stage.handle.pointer, batch.pointer, results, seconds))
        return dict(zip(ops, seconds, strict=True))

    def profiled_step(
        self, rows: Rows | list[Row], sequences: list[Sequence]
    ) -> list[KernelLaunch]:
        """Runs a step of the first pass on a GPU, which times each of its kernels."""
        stage, own_index = self._locate(0)
        batch = _batch_of(rows, sequences, own_index)
        count = ffi.new("int32_t *", MAX_LAUNCHES_PER_OP * len(self.graph.ops))
        launches = ffi.new("lb_launch[]", count[0])
        results = self._token_results
        checked(lib.lb_profile_step(stage.handle.pointer, batch.pointer, results, launches, count))
        # The first pass starts both the graph and its stage, so its ops have the same indices.
        ops = self.graph.ops
        return [
            KernelLaunch(ops[launch.op], ffi.string(launch.kernel).decode(), launch.seconds)
            for launch in launches[0 : count[0]]
        ]

    def _create_stages(self) -> None:
        placement = _passes_by_device(self.graph, self.weights)
        for device, pass_indices in placement.items():
            graph = self.graph if len(placement) == 1 else self.graph.subgraph(pass_indices)
            weights = [group for group in self.weights if group.device is device]
            stage = Stage(graph, device, weights, self.limits)
            self._stages.append(stage)
            for own_index, pass_index in enumerate(pass_indices):
                self._locations[pass_index] = _PassLocation(stage, own_index)

    def _locate(self, pass_index: int) -> _PassLocation:
        if pass_index not in self._locations:
            raise EngineError(f"there is no pass {pass_index}")
        return self._locations[pass_index]

    def _copy_with_host(
        self, unit: CacheUnit, to: int, source: int, data: bytes | bytearray | memoryview
    ) -> None:
        """The stages' parts of the unit lie one after another in `data`."""
        with ffi.from_buffer(data) as host:
            if len(host) != self.unit_bytes(unit):
                raise EngineError(f"a unit has {self.unit_bytes(unit)} bytes, not {len(host)}")
            offset = 0
            for stage in self._stages:
                size = stage.unit_bytes(unit)
                checked(lib.lb_copy(stage.handle.pointer, unit, to, source, host + offset, size))
                offset += size


def program_memory(
    device: Device, graph: Graph, tensors: Iterable[Tensor], limits: Limits
) -> ProgramMemory:
    """Returns what a program would reserve on such a device. No tensor is read."""
    with closing(MetaDevice.like(device)) as meta:
        return Program(graph, [Weights(meta, tensors)], limits).memory


def _batch_of(
    rows: Rows | list[Row],
    sequences: list[Sequence],
    pass_index: int,
    inputs: ArrayLike | None = None,
) -> NativeBatch:
    batch = NativeBatch(pass_index)
    batch.fill(rows, sequences, inputs)
    return batch


def _results(tokens: Any = ffi.NULL, vectors: Any = ffi.NULL) -> dict[str, Any]:
    """Returns an lb_results. It names both fields, as cffi does not zero a struct argument."""
    return {"tokens": tokens, "vectors": vectors}


def _floats_of(array: NDArray[np.float32]) -> Any:
    return ffi.cast("float *", array.ctypes.data)


def _passes_by_device(graph: Graph, weights: list[Weights]) -> dict[Device, list[int]]:
    """Puts each pass on the device of its first weight, or else on that of the first weights."""
    if not graph.ops:
        raise EngineError("a program needs at least one op")
    device_of = {tensor.name: group.device for group in weights for tensor in group.tensors}
    placement: dict[Device, list[int]] = {}
    cache_devices: dict[int, Device] = {}
    state_devices: dict[int, Device] = {}
    for pass_index, indices in enumerate(graph.all_passes()):
        ops = graph.ops[indices.start : indices.stop]
        first_weight = next((op.weights[0] for op in ops if op.weights), "")
        device = device_of.get(first_weight, weights[0].device)
        placement.setdefault(device, []).append(pass_index)
        for op in ops:
            for devices, index in ((cache_devices, op.cache), (state_devices, op.state)):
                if index != NONE and devices.setdefault(index, device) is not device:
                    raise EngineError("passes on two devices cannot share a KV cache or a state")
    return placement
