"""Drafters with the keys, names and shapes of published files, beside their published targets."""

import pytest

from lucebox.engine import NONE, Limits, program_memory
from lucebox.models import build_graph, open_checkpoint
from lucebox.models.drafters import PREFIX
from support import drafts, sparse
from support.stepping import device_for

pytestmark = sparse.needs_real_files
LIMITS = Limits(rows=576, outputs=64, context=8192, pages=128)


def from_layout(path, layout):
    return open_checkpoint(sparse.write_gguf(path, layout["metadata"], layout["tensors"]))


def layout_of(name):
    return sparse.described(f"gguf-layouts/{name}")


def paired(folder, target, draft):
    """Returns the draft model once the engine has accepted the graph, and its unread tensors."""
    model_graph = build_graph(from_layout(folder / "target.gguf", layout_of(target)), draft)
    graph = model_graph.graph
    assert program_memory(device_for(), graph, graph.tensors.values(), LIMITS).working
    # The name of a tensor's part is that of the tensor, and then further words.
    read = {name.split()[0] for name in graph.tensors}
    return model_graph.draft_model, {name for name in draft.tensors if PREFIX + name not in read}


def test_llama_cpps_dflash(tmp_path):
    draft = from_layout(tmp_path / "dflash.gguf", layout_of("dflash-llama-cpp"))
    dflash, unread = paired(tmp_path, "qwen3.6-27b-mtp", draft)
    published = sparse.described("configs/SpecForge--qwen3.6-27b-dflash_config")
    assert not unread and dflash.config.block_size == published["block_size"]
    assert list(dflash.config.target_layers) == published["dflash_config"]["target_layer_ids"]
    assert dflash.config.mask_token_id == published["dflash_config"]["mask_token_id"]


@pytest.mark.parametrize(
    ("name", "target", "windows"),
    [
        ("SpecForge--qwen3.5-35b-a3b-dflash", "qwen3.6-35b-a3b-mtp", [0] * 8),
        ("SpecForge--qwen3.6-27b-dflash", "qwen3.6-27b-mtp", [2048] * 4 + [0]),
        ("incoai--Qwen3.6-35B-A3B-DFlash2", "qwen3.6-35b-a3b-mtp", [2048] * 6),
    ],
)
def test_the_configs_of_dflash(tmp_path, name, target, windows):
    config = sparse.described(f"configs/{name}_config")
    arrays = {name: ("BF16", shape) for name, shape in drafts.dflash_shapes(config).items()}
    (tmp_path / "config.json").write_bytes(sparse.config_path(name).read_bytes())
    sparse.write_holes(tmp_path / "model.safetensors", arrays)
    dflash, unread = paired(tmp_path, target, open_checkpoint(tmp_path))
    assert not unread
    assert [cache.window for cache in dflash.graph.caches[: len(windows)]] == windows


@pytest.mark.parametrize("target", ["qwen3.6-27b-mtp", "qwen3.6-35b-a3b-mtp"])
def test_an_mtp_file_leaves_only_its_copies_of_the_models_tensors_unread(tmp_path, target):
    layout = layout_of(target)
    *_, last = layout["tensors"]
    head = ".".join(last.split(".")[:2])
    layout["tensors"] = {
        name: entry
        for name, entry in layout["tensors"].items()
        if name.startswith(f"{head}.") or not name.startswith("blk.")
    }
    _, unread = paired(tmp_path, target, from_layout(tmp_path / "mtp.gguf", layout))
    assert unread == {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}


def test_the_assistant_of_gemma_26b(tmp_path):
    """Its keys and its full layer's frequency divisors are the model's, but for these sizes."""
    model = layout_of("gemma-4-26b-a4b")
    keys = {k.removeprefix("gemma4."): v for k, v in model["metadata"].items() if "expert" not in k}
    keys |= {
        "block_count": 4,
        "nextn_predict_layers": 4,
        "embedding_length": 1024,
        "embedding_length_out": 2816,
        "feed_forward_length": 8192,
        "attention.head_count_kv": [8, 8, 8, 2],
        "attention.sliding_window_pattern": [True, True, True, False],
        "attention.shared_kv_layers": 4,
    }
    metadata = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = "gemma4-assistant"
    tensors = {
        "rope_freqs.weight": ["F32", 256],
        "token_embd.weight": ["Q4_0", 1024, 262144],
        "output_norm.weight": ["F32", 1024],
        "nextn.pre_projection.weight": ["Q4_0", 2 * 2816, 1024],
        "nextn.post_projection.weight": ["Q4_0", 1024, 2816],
    }
    for index, head_dim in enumerate([256, 256, 256, 512]):
        layer = {
            "attn_q": ["Q4_0", 1024, 16 * head_dim],
            "attn_q_norm": ["F32", head_dim],
            "attn_output": ["Q4_0", 16 * head_dim, 1024],
            "ffn_gate": ["Q4_0", 1024, 8192],
            "ffn_up": ["Q4_0", 1024, 8192],
            "ffn_down": ["Q4_0", 8192, 1024],
            "layer_output_scale": ["F32", 1],
        }
        for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            layer[norm] = ["F32", 1024]
        tensors |= {f"blk.{index}.{name}.weight": entry for name, entry in layer.items()}
    draft = from_layout(tmp_path / "mtp.gguf", {"metadata": metadata, "tensors": tensors})
    assistant, unread = paired(tmp_path, "gemma-4-26b-a4b", draft)
    graph = assistant.target.graph
    ops = [graph.ops[index] for index in graph.passes[assistant.first_pass]]
    assert [op.cache for op in ops if op.cache != NONE] == [28, 28, 28, 29]
    assert unread == {"rope_freqs.weight"}  # It goes into the table of frequencies.
