"""Several models on emulated GPUs. Each keeps the place that it would have alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lucebox.errors import OutOfMemoryError
from lucebox.loader import devices
from support import several
from support.retrieving import vectors_of
from support.serving import wait_until
from support.several import bits_of, loaded
from support.stepping import device_for, free_bytes

pytestmark = pytest.mark.usefixtures("unchecked")

# With this context a model fills over half of the GPU, and a coarser cache would fit.
GPU_BYTES = 700_000_000
FILLING = 600_000


@pytest.fixture
def serving(emulator, host):
    emulator("BYTES", GPU_BYTES)
    models = several.write_models(host.models, ["alpha", "embedder"])
    several.WRITERS["alpha"](models / "acme/twin")

    def start(max_ctx=4096, **options):
        host.write_config(several.tables(["twin"], max_ctx=max_ctx, quant="none"))
        return several.serving(models, device="auto", max_ctx=max_ctx, **options)

    return start


def plan_of(server, name):
    plan = server.fleet.find(name).model.model.plan
    return plan.device, plan.limits.kv_types, plan.limits.context


def test_two_models_step_on_one_gpu_while_one_comes_and_goes(serving):
    with serving() as server, ThreadPoolExecutor(1) as client:
        wanted = bits_of(server, "alpha")
        meanwhile = client.map(bits_of, [server] * 6, ["alpha"] * 6)
        for _ in range(2):
            assert bits_of(server, "twin") == wanted
            assert plan_of(server, "twin") == plan_of(server, "alpha")
            wait_until(lambda: not server.fleet.find("twin").users)
            several.unload(server, "twin")
        assert list(meanwhile) == [wanted] * 6
        assert plan_of(server, "alpha")[0] == "cuda:0"


def test_a_model_is_listed_with_about_the_gpu_memory_that_it_takes(serving):
    with closing(device_for("cuda:0")) as gpu, serving(FILLING) as server:
        listed = server.get("/v1/models")["data"][0]["loaded"]["gpu_bytes"]
        assert listed == pytest.approx(gpu.free_bytes - free_bytes(gpu), rel=0.05)


def test_a_neighbour_goes_rather_than_the_gpu_or_the_types(serving):
    with serving(FILLING) as server:
        wanted = plan_of(server, "alpha"), bits_of(server, "alpha")
        for name in ("twin", "alpha"):
            bits = bits_of(server, name)
            assert (plan_of(server, name), bits) == wanted and loaded(server) == {name}
        assert wanted[0][0] == "cuda:0"


@pytest.mark.usefixtures("no_driver")
def test_a_second_gpu_takes_the_second_model(host, serving):
    host.has_gpus(*["NVIDIA GeForce RTX 3090, 8.6, 2048, 2048, 580.95.05"] * 2)
    # Other tests' fixtures may still hold some of a GPU's memory.
    with closing(device_for("cuda:0")) as first, closing(device_for("cuda:1")) as second:
        emptiest_first = [gpu.name for gpu in sorted([first, second], key=lambda g: -g.free_bytes)]
    with serving(FILLING) as server:
        bits_of(server, "twin")
        assert [plan_of(server, name)[0] for name in ("alpha", "twin")] == emptiest_first


def test_an_embedder_takes_the_cpu_beside_a_full_gpu(serving, capsys):
    with serving(FILLING) as server:
        vectors_of(server, ["a tide"], model="embedder")
        assert loaded(server) == {"alpha", "embedder"} and plan_of(server, "embedder")[0] == "cpu"
        assert "no room on cuda:0, so embedder runs on the CPU" in capsys.readouterr().err
    with serving(FILLING, max_models=1) as server:
        vectors_of(server, ["a tide"], model="embedder")
        assert plan_of(server, "embedder")[0] == "cuda:0"


@pytest.mark.parametrize("left", [0, 20_000_000], ids=["for the weights", "for the context"])
def test_memory_that_runs_out_despite_the_plan_makes_a_neighbour_go(serving, emulator, left):
    with serving(100_000) as server:
        wanted = plan_of(server, "alpha")
        with closing(device_for("cuda:0")) as gpu:
            emulator("TAKEN", gpu.free_bytes - left)
        bits_of(server, "twin")
        assert plan_of(server, "twin") == wanted and loaded(server) == {"twin"}


def test_so_does_a_gpu_that_is_too_full_to_open(serving, monkeypatch):
    open_device = devices.open_device

    def open_if_alone(name, settings):
        if name != "cpu" and server.fleet.loaded:
            raise OutOfMemoryError("out of GPU memory")
        return open_device(name, settings)

    with serving() as server:
        monkeypatch.setattr(devices, "open_device", open_if_alone)
        bits_of(server, "twin")
        assert plan_of(server, "twin")[0] == "cuda:0" and loaded(server) == {"twin"}
