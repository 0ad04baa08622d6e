"""A dry run reports the memory that is really reserved, and closing gives it back."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from lucebox.engine import (
    CacheUnit,
    Cpu,
    DeviceFailedError,
    Gpu,
    Graph,
    KvType,
    KvTypes,
    Limits,
    MetaDevice,
    Program,
    Row,
    Tensor,
    Weights,
    WeightType,
    program_memory,
    weights_memory,
)
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.models import build_graph, open_checkpoint
from support import families
from support.stepping import IS_EMULATED, device_for, free_bytes, program_for, sequence_of

LIMITS = Limits(rows=70, outputs=9, context=1024, pages=23, slots=3)
MEGABYTE = 1 << 20


def unreadable(tensors):
    return [replace(tensor, read=lambda _: pytest.fail("a tensor was read")) for tensor in tensors]


def sampling_graph():
    graph = Graph()
    graph.sample(graph.embed(Tensor.from_array("table", np.eye(32))))
    return graph


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma4moe"])
def test_a_dry_run_equals_what_creation_reserves(tmp_path, family, kernels):
    graph = build_graph(open_checkpoint(families.write(tmp_path, family))).graph
    is_quantizable = all(cache.head_dim % 32 == 0 for cache in graph.caches)
    kv_types = KvTypes(KvType.Q8_0, KvType.TQ3_0) if is_quantizable else KvTypes()
    limits = replace(LIMITS, kv_types=kv_types)
    device = device_for(kernels)
    tensors = list(graph.tensors.values())
    planned = program_memory(device, graph, unreadable(tensors), replace(limits, pages=1, slots=1))
    planned_weights = weights_memory(device, unreadable(tensors))

    free_before = None
    if IS_EMULATED:
        gc.collect()  # or an earlier test's program could be freed in between
        free_before = free_bytes(device)
    weights = Weights(device, tensors)
    program = Program(graph, [weights], limits)
    assert (program.memory, weights.nbytes) == (planned, planned_weights)
    assert planned.page == len(program.read(CacheUnit.PAGE, 0)) > 0
    assert (planned.slot > 0) == graph.uses_slots
    if free_before is not None:
        taken = free_before - free_bytes(device)
        assert taken == planned_weights + planned.total(limits)
        weights.close()
        assert free_bytes(device) == free_before


@pytest.mark.skipif("libasan" in os.getenv("LD_PRELOAD", ""), reason="ASan keeps freed mappings")
def test_the_address_space_grows_by_the_dry_run_and_shrinks_on_close(tiny_model):
    graph = build_graph(open_checkpoint(tiny_model)).graph
    limits = Limits(rows=60_000, outputs=64, context=1 << 20, pages=20_000)
    weights = Weights(Cpu(1), graph.tensors.values())
    planned = program_memory(weights.device, graph, weights.tensors, limits)
    assert min(planned.working, limits.pages * planned.page) > 100 * MEGABYTE

    def mapped():
        return psutil.Process().memory_info().vms

    gc.collect()  # or an earlier test's program could be freed in between
    before = mapped()
    program = Program(graph, [weights], limits)
    assert mapped() - before == pytest.approx(planned.total(limits), abs=4 * MEGABYTE)
    program.close()
    assert mapped() == pytest.approx(before, abs=4 * MEGABYTE)


@pytest.mark.skipif("libasan" in os.getenv("LD_PRELOAD", ""), reason="ASan has no huge pages")
@pytest.mark.parametrize("pages", [20_000, 20_011, 20_037])
def test_a_cache_fills_one_huge_page_before_it_takes_another(tiny_model, pages):
    graph = build_graph(open_checkpoint(tiny_model)).graph
    weights = Weights(Cpu(1), graph.tensors.values())
    program = Program(graph, [weights], replace(LIMITS, pages=pages))
    one_each = len(graph.caches) * 2 * MEGABYTE
    before = psutil.Process().memory_info().rss
    for page in range(1, one_each // program.memory.page):
        program.copy(CacheUnit.PAGE, page, 0)
    assert psutil.Process().memory_info().rss - before < one_each + MEGABYTE


def test_a_gpu_is_planned_for_without_one():
    gpu = MetaDevice("cuda")
    matrix = Tensor("matrix", WeightType.Q8_0, (17, 288), bytes)
    assert weights_memory(gpu, [matrix]) == 32 * WeightType.Q8_0.row_bytes(512)  # whole tiles
    assert weights_memory(gpu, []) == 0
    graph = sampling_graph()
    embeddings = LIMITS.rows * 32 * 4
    assert program_memory(gpu, graph, graph.tensors.values(), LIMITS).working > embeddings


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_meta_device_neither_loads_nor_runs(backend):
    graph = sampling_graph()
    weights = Weights(MetaDevice(backend), graph.tensors.values())
    program = Program(graph, [weights], LIMITS)
    weights.unload()
    for call in (
        weights.load,
        lambda: program.step([Row(0, 0)], [sequence_of([0])]),
        lambda: program.copy(CacheUnit.PAGE, 1, 0),
    ):
        with pytest.raises(EngineError, match="can only be measured"):
            call()


def test_closing_a_device_ends_its_threads_and_closes_what_is_on_it():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before = threads()
    device = Cpu(4)
    workers = threads() - before
    assert len(workers) == 3
    graph = sampling_graph()
    weights = Weights(device, graph.tensors.values())
    program = Program(graph, [weights], LIMITS)
    device.close()
    # The kernel may list a joined thread for a moment longer, as it finishes exiting.
    assert any(not workers & threads() for _ in range(100_000))
    for call in (
        lambda: program.step([Row(0, 0)], [sequence_of([0])]),
        lambda: program.read(CacheUnit.PAGE, 0),
        lambda: Program(graph, [weights], LIMITS),
        lambda: Weights(device, weights.tensors),
        weights.load,
        weights.unload,
        device.require_healthy,
    ):
        with pytest.raises(EngineError, match="cannot use a closed"):
            call()
    for resource in (program, weights, device):
        resource.close()


def test_closing_a_program_leaves_its_weights_to_others():
    first = program_for(sampling_graph())
    second = Program(first.graph, first.weights, LIMITS)
    first.close()
    assert second.step([Row(5, 0, output=True)], [sequence_of([5])])[0].token == 5


def test_errors_are_told_apart(tmp_path):
    petabytes = [Tensor(f"{i}", WeightType.F32, (1 << 22, 1 << 18), bytes) for i in range(1000)]
    if "libasan" not in os.getenv("LD_PRELOAD", ""):  # ASan ends a process that asks for so much
        with pytest.raises(OutOfMemoryError):
            Weights(Cpu(1), petabytes)
    with pytest.raises(DeviceFailedError, match="cannot load the CUDA back end"):
        Gpu(1, 0, tmp_path / "missing.so")
    with pytest.raises(EngineError, match="threads must be") as refusal:
        Cpu(0)
    assert refusal.type is EngineError
