"""How a GPU's steps are awaited, and how its failures are told apart."""

import numpy as np
import pytest

from lucebox.engine import Chain, DeviceFailedError, Graph, KvTypes, Row, Tensor, Weights
from lucebox.engine.selfcheck import self_check
from lucebox.errors import OutOfMemoryError
from support.ops import graph_of_rare_ops
from support.stepping import device_for, program_for, sequence_of

TABLE = Tensor.from_array("table", np.eye(32))


@pytest.mark.parametrize("links", [0, 5])
def test_submit_does_not_wait_so_a_fault_shows_in_wait(emulator, gpu, tmp_path, links):
    graph = Graph()
    graph.sample(graph.embed(TABLE))
    program = program_for(graph, gpu)
    emulator("FAULT", tmp_path)  # from now on, any wait for the device fails
    pending = program.submit([Row(1, 0, output=True)], [sequence_of([1])], chain=Chain(links, 0, 1))
    with pytest.raises(DeviceFailedError, match="illegal memory access"):
        pending.wait()
    with pytest.raises(DeviceFailedError):
        program.weights[0].device.require_healthy()
    program.weights[0].device.close()


def test_a_lack_of_memory_leaves_the_gpu_usable(emulator, gpu):
    device = device_for(gpu)
    emulator("TAKEN", 10**12)
    with pytest.raises(OutOfMemoryError):
        Weights(device, [TABLE])
    emulator("TAKEN", 0)
    assert Weights(device, [TABLE]).is_loaded


def test_the_self_check_covers_passes_of_vectors(gpu, tmp_path):
    graph = Graph()
    graph.output(graph.matmul(graph.input(32), TABLE)[0])
    x = graph.embed(TABLE)
    graph.overlay_input(x)
    graph.sample(x)
    self_check(device_for(gpu), graph, [TABLE], KvTypes(), tmp_path)
    (verdict,) = tmp_path.glob("check-*.json")
    assert verdict.read_text() == '{"format": 1, "problem": ""}'


def test_the_self_check_covers_the_rare_ops(gpu, tmp_path):
    graph = graph_of_rare_ops()
    self_check(device_for(gpu), graph, graph.tensors.values(), KvTypes(), tmp_path)
    (verdict,) = tmp_path.glob("check-*.json")
    assert verdict.read_text() == '{"format": 1, "problem": ""}'
