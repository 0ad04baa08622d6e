"""A program is a graph made ready to run: validated, and with all its memory reserved."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lucebox.engine.assignment import Share, assign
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
from lucebox.engine.native import checked, ffi, lib
from lucebox.engine.ops import Op
from lucebox.engine.pipeline import Pipeline
from lucebox.engine.stage import KernelLaunch, Stage, results_in
from lucebox.engine.tensor import Tensor
from lucebox.errors import EngineError, blaming


class PendingStep:
    """A step that has been submitted. Its program takes no other call until `wait` has ended."""

    def __init__(self, runner: Stage | Pipeline, batch: NativeBatch, tokens: SampledTokens) -> None:
        self.is_pending = True
        self._runner = runner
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
        self._runner.wait()
        return self._tokens


class _PassLocation(NamedTuple):
    stage: Stage  # in which it ends
    pass_index: int  # among the stage's own passes
    runner: Stage | Pipeline


class Program:
    """Runs the passes of a graph, each on the device that holds its weights.

    With a `split`, the first pass runs through several devices. A page or a state slot has a part
    on each device, so the KV cache manager need not know of them.
    Only one thread at a time may use or close a program.
    """

    def __init__(
        self, graph: Graph, weights: list[Weights], limits: Limits, split: Iterable[Share] = ()
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.limits = limits
        self.split = list(split)
        self.first_pass_stages: list[Stage] = []  # in order
        self._stages: list[Stage] = []
        self._locations: dict[int, _PassLocation] = {}
        try:
            self._create_stages()
        except BaseException:
            self.close()  # or the traceback would keep the memory
            raise
        self._tokens = SampledTokens(limits.outputs)
        self._token_results = ffi.new("lb_results *", results_in(tokens=self._tokens.native))[0]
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
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(stage.device for stage in self._stages))

    @property
    def memory(self) -> ProgramMemory:
        """The memory is summed over the program's devices."""
        return _total_memory(self._stages)

    def memory_on(self, device: Device) -> ProgramMemory:
        return _total_memory([stage for stage in self._stages if stage.device is device])

    @property
    def expert_stats(self) -> ExpertStats:
        """These are the expert caches' sums, as of the last step that has ended."""
        by_stage = [stage.expert_stats for stage in self._stages]
        return ExpertStats(*map(sum, zip(*by_stage, strict=True)))

    def read_use_counts(self) -> NDArray[np.float32]:
        """Returns each offloaded expert's decayed uses a token, in an order of the program's."""
        return np.concatenate([stage.read_use_counts() for stage in self._stages])

    def write_use_counts(self, counts: ArrayLike) -> None:
        """Takes over such counts, resets `expert_stats`, and caches the most used experts."""
        starts = np.cumsum([stage.expert_stats.experts for stage in self._stages[:-1]], dtype=int)
        parts = np.split(np.ascontiguousarray(counts, np.float32), starts)
        for stage, part in zip(self._stages, parts, strict=True):
            stage.write_use_counts(part)

    def runs_ahead(self, pass_index: int) -> bool:
        """Returns whether the pass's devices compute while the host does something else."""
        stages = [self._locate(pass_index).stage] if pass_index else self.first_pass_stages
        return all(stage.device.backend != "cpu" for stage in stages)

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
        stage, _, runner = self._locate(pass_index)
        if chain.links:
            links = self._locate(chain.pass_index)
            if links.stage is not stage:
                raise EngineError("the passes of a chain must lie on one device")
            if links.runner is not stage:
                runner = links.runner
            chain = Chain(chain.links, links.pass_index, chain.stride)
        batch = self._batches[pass_index]
        batch.fill(rows, sequences, inputs, chain)
        runner.submit(batch, self._token_results)
        self._last_step = PendingStep(runner, batch, self._tokens)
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
        stage, own_index, runner = self._locate(pass_index)
        batch = NativeBatch.of(rows, sequences, own_index, inputs)
        vectors = np.empty((batch.output_count, stage.output_widths[own_index]), np.float32)
        runner.submit(batch, results_in(vectors=ffi.cast("float *", vectors.ctypes.data)))
        runner.wait()
        return vectors

    def forward_in_slices(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        pass_index: int = 0,
        inputs: ArrayLike | None = None,
    ) -> Generator[None, None, NDArray[np.float32]]:
        """Does what `forward` does, and yields wherever other programs may use the device.

        A CPU can take minutes over a large image, so it yields after each op. A GPU is quick, and
        would lose its fusions.
        """
        stage, own_index, runner = self._locate(pass_index)
        if runner is not stage or self.runs_ahead(pass_index):
            return self.forward(rows, sequences, pass_index, inputs)
        batch = NativeBatch.of(rows, sequences, own_index, inputs)
        vectors = np.empty((batch.output_count, stage.output_widths[own_index]), np.float32)
        results = results_in(vectors=ffi.cast("float *", vectors.ctypes.data))
        for op in range(len(stage.passes[own_index])):
            yield
            checked(lib.lb_run_op(stage.handle.pointer, batch.pointer, results, op))
        return vectors

    def resample(self, rows: Rows | list[Row], sequences: list[Sequence], row: int) -> SampledToken:
        """Samples again from the last step's logits, with the row's new mask and forced token."""
        stage = self.first_pass_stages[-1]
        batch = NativeBatch.of(rows, sequences)
        tokens = SampledTokens(1)
        checked(lib.lb_resample(stage.handle.pointer, batch.pointer, row, tokens.native))
        return tokens[0]

    def commit(self, rows: Rows | list[Row], sequences: list[Sequence], last: int) -> None:
        """Writes the last step's draft rows on the path to the row `last` to the KV cache."""
        batch = self._batches[0]
        if rows is not batch.rows:
            batch = NativeBatch.of(rows, sequences)
        # The last stage checks most of a batch, so if one refuses it, none has written.
        for stage in reversed(self.first_pass_stages):
            checked(lib.lb_commit(stage.handle.pointer, batch.pointer, last))

    def unit_bytes(self, unit: CacheUnit) -> int:
        return sum(stage.unit_bytes(unit) for stage in self._stages)

    def copy(self, unit: CacheUnit, to: int, source: int) -> None:
        for stage in self._stages:
            checked(lib.lb_copy(stage.handle.pointer, unit, to, source, ffi.NULL, 0))

    def unit_layout(self, unit: CacheUnit) -> list[str]:
        """Names the pieces of a page or a state slot, in the order that `read` gives them."""
        return [piece for stage in self._stages for piece in stage.unit_layout(unit)]

    def read(self, unit: CacheUnit, index: int) -> bytearray:
        """Returns a page or a state slot, which a program with the same layout can `write`."""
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
        stage = next(stage for stage in self._stages if op in stage.ops)
        own_index = next(index for index, ops in enumerate(stage.passes) if op in ops)
        batch = NativeBatch.of(rows, sequences, own_index, inputs)
        if own_index == 0 and stage in self.first_pass_stages:
            for earlier in self.first_pass_stages[: self.first_pass_stages.index(stage)]:
                earlier.run(batch)
        return stage.trace(batch, op)

    def timed_step(self, rows: Rows | list[Row], sequences: list[Sequence]) -> dict[Op, float]:
        """Runs a step of the first pass, and returns the seconds that each op took.

        In a split, the stages run in turn, and the ops that hand values over are timed too.
        """
        batch = NativeBatch.of(rows, sequences)
        seconds: defaultdict[Op, float] = defaultdict(float)
        for stage in self.first_pass_stages:
            for op, own_seconds in stage.time_ops(batch):
                seconds[op] += own_seconds
        return dict(seconds)

    def profiled_step(
        self, rows: Rows | list[Row], sequences: list[Sequence]
    ) -> list[KernelLaunch]:
        """Runs a step of the first pass, and times each kernel of its GPUs."""
        stages = self.first_pass_stages
        if all(stage.device.backend == "cpu" for stage in stages):
            raise EngineError("only a GPU has launches to time")
        batch = NativeBatch.of(rows, sequences)
        launches = []
        for stage in stages:
            if stage.device.backend == "cpu":
                stage.run(batch)
            else:
                launches += stage.time_kernels(batch)
        return launches

    def _create_stages(self) -> None:
        for assignment in assign(self.graph, self.weights, self.limits, self.split):
            with blaming(assignment.device.name):
                stage = Stage(self.graph, assignment, self.weights)
            self._stages.append(stage)
            if 0 in assignment.passes:
                self.first_pass_stages.append(stage)
            for own_index, pass_index in enumerate(assignment.passes):
                self._locations[pass_index] = _PassLocation(stage, own_index, stage)
        if len(self.first_pass_stages) > 1:
            pipeline = Pipeline(self.first_pass_stages, self.limits.micro_batch)
            self._locations[0] = self._locations[0]._replace(runner=pipeline)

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


def _total_memory(stages: list[Stage]) -> ProgramMemory:
    fields = ProgramMemory._fields
    return ProgramMemory(*(sum(getattr(s.memory, field) for s in stages) for field in fields))
