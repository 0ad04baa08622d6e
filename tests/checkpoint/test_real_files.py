"""The configs and GGUF layouts of published models load, as files whose weights are holes."""

import re
from collections import Counter

import pytest

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.host.catalogue import KNOWN_MODELS, MIXTURE
from lucebox.loader.graphs import graph_for
from lucebox.loader.planner import make_plan
from lucebox.models import build_graph
from lucebox.settings import load_settings
from support import sparse

pytestmark = sparse.needs_real_files

# The values are billions of parameters, as the models' names round them, and the stored types.
MODELS = {
    "Qwen/Qwen3-0.6B": (0.6, "BF16"),
    "Qwen/Qwen3-30B-A3B": (30, "BF16"),
    "Qwen/Qwen3-30B-A3B-FP8": (30, "BF16 FP8"),
    "Qwen/Qwen3-32B": (32, "BF16"),
    "Qwen/Qwen3-32B-FP8": (32, "BF16 FP8"),
    "Qwen/Qwen3-32B-FP8-Static-PerTensor": (32, "BF16 FP8"),
    "Qwen/Qwen3-Coder-480B-A35B-Instruct": (480, "BF16"),
    "Qwen/Qwen3.5-27B": (27, "BF16"),
    "Qwen/Qwen3.5-35B-A3B": (35, "BF16"),
    "google/gemma-4-26B-A4B": (26, "BF16"),
    "meta-llama/Meta-Llama-3.1-8B": (8, "BF16"),
    "nvidia/Gemma-4-26B-A4B-NVFP4": (26, "BF16 NVFP4"),
    "nvidia/Gemma-4-31B-IT-NVFP4": (31, "BF16 NVFP4"),
    "nvidia/Llama-3.1-70B-Instruct-FP8": (70, "BF16 FP8"),
    "nvidia/Qwen3-235B-A22B-NVFP4": (235, "BF16 NVFP4"),
    "nvidia/Qwen3.6-27B-NVFP4": (27, "BF16 FP8 NVFP4"),
    "nvidia/Qwen3.6-35B-A3B-NVFP4": (35, "BF16 FP8 NVFP4"),
    "poolside/Laguna-XS.2": (33, "BF16"),
}
LAYOUTS = {
    "gemma-4-26b-a4b": (26, "Gemma-4-26B-A4B-It", None),
    "laguna-xs-2.1": (33, "laguna-xs-2.1", None),
    "qwen3.6-27b-mtp": (27, "Qwen3.6-27B", "mtp"),
    "qwen3.6-35b-a3b-mtp": (35, "Qwen3.6-35B-A3B", "mtp"),
}
# Each dump of a real file's metadata comes with the layout that supplies its tensors.
DUMPS = {
    "poolside--Laguna-XS-2.1-Q4_K_M": "laguna-xs-2.1",
    "unsloth--Qwen3.6-27B-MTP-4bit.partial": "qwen3.6-27b-mtp",
    "unsloth--gemma-4-26B-A4B-it-UD-Q5_K_M": "gemma-4-26b-a4b",
}
GPU_BYTES = 80 * 10**9


def billions(model_graph):
    return sum(t.rows * t.columns for t in model_graph.graph.tensors.values()) / 1e9


def planned(path):
    settings = load_settings(model=str(path))
    model_graph = graph_for(settings)
    return model_graph, make_plan(model_graph, settings, GPU_BYTES, on_gpu=True)


def test_no_file_is_left_out():
    def names(pattern):
        paths = sparse.REAL_FILES.glob(pattern)
        return {path.stem for path in paths if not re.search("dflash|hf_quant", path.name, re.I)}

    assert names("configs/*") == {sparse.config_path(model).stem for model in MODELS}
    assert names("gguf-layouts/*") == set(LAYOUTS) and names("gguf-metadata/*") == set(DUMPS)


@pytest.mark.parametrize("model", MODELS)
def test_a_config_gives_the_size_in_the_models_name(model):
    model_graph = build_graph(MetaCheckpoint.read(sparse.config_path(model)))
    assert billions(model_graph) == pytest.approx(MODELS[model][0], rel=0.035)


@pytest.mark.parametrize("n_layers", [2, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_safetensors_open_in_their_published_types(tmp_path, model, n_layers):
    folder = sparse.write_safetensors(tmp_path / "model", model, n_layers)
    settings = load_settings(model=str(folder), quant="none")
    model_graph = graph_for(settings)
    plan = make_plan(model_graph, settings, 20 * GPU_BYTES, on_gpu=True)
    types = {tensor.type.name for tensor in plan.tensors if not tensor.is_vector}
    assert {re.sub(".*FP8.*", "FP8", name) for name in types} == set(MODELS[model][1].split())
    assert plan.weight_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, 0.04)


def write_layout(path, layout, metadata=None):
    tensors = layout["tensors"]
    if factors := tensors.get("rope_freqs.weight"):
        tensors = {"rope_freqs.weight": factors} | tensors
    return sparse.write_gguf(path, layout["metadata"] | (metadata or {}), tensors)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_gguf_layout_loads_whole(tmp_path, name):
    path = write_layout(tmp_path / f"{name}.gguf", sparse.described(f"gguf-layouts/{name}"))
    model_graph, plan = planned(path)
    size, model_name, drafter = LAYOUTS[name]
    assert billions(model_graph) == pytest.approx(size, rel=0.035)
    assert model_graph.checkpoint.name == model_name
    assert (model_graph.draft_model and model_graph.draft_model.kind) == drafter
    assert plan.weight_bytes == pytest.approx(path.stat().st_size, rel=0.001)
    assert plan.limits.context == 262144


@pytest.mark.parametrize("name", DUMPS)
def test_a_dump_of_real_metadata_loads(tmp_path, name):
    dump = sparse.described(f"gguf-metadata/{name}")
    layout = sparse.described(f"gguf-layouts/{DUMPS[name]}")
    layout["tensors"] |= dump.get("tensors_of_first_two_layers", {})
    model_graph, _ = planned(write_layout(tmp_path / "m.gguf", layout, dump["metadata"]))
    checkpoint = model_graph.checkpoint
    types = Counter(tensor.type.name for tensor in checkpoint.tensors.values())
    assert types.total() == dump["tensor_count"]
    assert set(dump["type_counts"]) <= set(checkpoint.supported_types)


@pytest.mark.parametrize("known", [k for k in KNOWN_MODELS if k.file_bytes], ids=lambda k: k.model)
def test_the_catalogue_has_the_published_sizes_and_shapes(known):
    repository, tag = known.model.split(":")
    name = "Qwen3.6-35B-A3B" if known is MIXTURE else "Qwen3.6-27B"
    config = MetaCheckpoint.read(sparse.config_path(f"nvidia/{name}-NVFP4")).config
    assert all(config[key] == v for key, v in known.config.items() if key != "model_type")
    if known is not MIXTURE:  # No listing of its repository is at hand.
        files = sparse.described("repository-files")[repository]
        assert files[f"{name}-{tag}.gguf"] == known.file_bytes
