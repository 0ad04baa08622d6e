"""Small drafters of every kind, and the inputs that their stored outputs were computed for."""

import re

import gguf
import numpy as np

from support import convert, families, gguf_keys, gguf_tensors, tiny

CONTEXT = tiny.PROMPT[:90]  # Drafting starts from its last token.
FITTED_PROMPT = tiny.PROMPT[:20]
FITTED_TOKENS = 120
VOCABULARY = families.COMMON["vocab_size"]

DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
    "block_size": 8,
    "sliding_window": 30,
    "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {"mask_token_id": 290, "target_layer_ids": [1, 0]},
}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
# No two sizes are alike, so that no two axes can be mixed up.
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 5}
DFLASHES = {
    "dflash": DFLASH,
    "dflash-causal": DFLASH | {"is_causal": True},
    "dflash-scaled": DFLASH | {"dflash_config": DFLASH["dflash_config"] | SCALES},
    "dflash-own-head": DFLASH,
    "dflash-gemma": DFLASH | {"final_logit_softcapping": 3.0},
    "dflash2": DFLASH
    | {
        "architectures": ["DFlash2DraftModel"],
        "is_causal": False,
        "dflash_config": DFLASH["dflash_config"] | SELECTOR,
    },
}

ASSISTANT_TEXT = {
    "model_type": "gemma4_text",
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "sliding_window": families.GEMMA["sliding_window"],
    "rope_parameters": families.config("gemma4")["rope_parameters"],
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": False,
    "final_logit_softcapping": None,
}
ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 64,
    "tie_word_embeddings": True,
    "text_config": ASSISTANT_TEXT,
}
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 4}
ASSISTANTS = {
    "assistant": ASSISTANT,
    "assistant-centroids": ASSISTANT
    | CENTROIDS
    | {"text_config": ASSISTANT_TEXT | {"attention_k_eq_v": False, "num_key_value_heads": 1}},
    "assistant-unified": ASSISTANT
    | {
        "architectures": ["Gemma4UnifiedAssistantForCausalLM"],
        "model_type": "gemma4_unified_assistant",
        "text_config": ASSISTANT_TEXT | {"model_type": "gemma4_unified_text"},
    },
}
CONFIGS = DFLASHES | ASSISTANTS
# Every other kind goes with qwen35. The last layers of gemma4e have no KV cache of their own.
GEMMAS = {
    "dflash-gemma": "gemma4",
    "assistant": "gemma4",
    "assistant-centroids": "gemma4e",
    "assistant-unified": "gemma4unified",
}


def write_target(folder, kind):
    """Writes the model that a kind's stored outputs and fitted weights go with."""
    family = GEMMAS.get(kind, "qwen35")
    if kind not in ASSISTANTS:
        return families.write(folder, family)
    # With its embedding for an LM head, a random Gemma only repeats its last token.
    tensors = families.weights(family, {"lm_head.weight": [VOCABULARY, 64]})
    return families.write(folder, family, changes={"tie_word_embeddings": False}, tensors=tensors)


def dflash_shapes(config):
    """Returns the tensors of a published drafter. The dflash package loads those of DFLASHES."""
    config = {"vocab_size": VOCABULARY} | config | config["dflash_config"]
    width = config["hidden_size"]
    plain = tiny.shapes(config | {"tie_word_embeddings": True})
    shapes = {name.removeprefix("model."): shape for name, shape in plain.items()}
    del shapes["embed_tokens.weight"]
    shapes["fc.weight"] = [width, len(config["target_layer_ids"]) * width]
    shapes["hidden_norm.weight"] = [width]
    layer = {f"self_attn.{name}_norm.weight": [config["head_dim"]] for name in "qk"}
    if rank := config.get("selector_rank"):
        taps = config["conv_kernel_size"]
        groups = width // config["conv_group_size"]
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = [2, taps, width]
            layer[f"{conv}.kernel_projection.weight"] = [2 * taps * groups, width]
        shapes["candidate_selector.hidden_projection.weight"] = [rank, width]
        for codebook in ("predecessor_codebook", "successor_codebook"):
            shapes[f"candidate_selector.{codebook}"] = [config["vocab_size"], rank]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _assistant_shapes():
    shapes = {
        "pre_projection.weight": [32, 128],
        "post_projection.weight": [64, 32],
        "model.embed_tokens.weight": [VOCABULARY, 32],
        "model.norm.weight": [32],
    }
    for index, head_dim in enumerate([32, 64]):
        layer = {
            "layer_scalar": [1],
            "self_attn.q_proj.weight": [2 * head_dim, 32],
            "self_attn.q_norm.weight": [head_dim],
            "self_attn.o_proj.weight": [32, 2 * head_dim],
            "mlp.gate_proj.weight": [96, 32],
            "mlp.up_proj.weight": [96, 32],
            "mlp.down_proj.weight": [32, 96],
        }
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            layer[f"{norm}_layernorm.weight"] = [32]
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def weights(kind="dflash"):
    if kind == "mtp":
        tensors = families.weights("qwen35", families.mtp_shapes("qwen35"))
        return {name: value for name, value in tensors.items() if name.startswith("mtp.")}
    shapes = _assistant_shapes() if kind in ASSISTANTS else dflash_shapes(DFLASHES[kind])
    if kind == "dflash-own-head":
        shapes |= {"embed_tokens.weight": [VOCABULARY, 64], "lm_head.weight": [VOCABULARY, 64]}
    tensors = {name: families.seeded(name, shape) for name, shape in shapes.items()}
    if kind == "dflash2":  # With these, the selector often overrules the logits.
        tensors["candidate_selector.successor_codebook"] *= 4
    if kind == "assistant-centroids":
        ordering = np.random.RandomState(0).permutation(VOCABULARY)
        tensors["masked_embedding.token_ordering"] = ordering
        tensors["masked_embedding.centroids.weight"] = families.seeded("centroids", [10, 32])
    return tensors


def fitted(kind):
    """Returns weights that were trained on the target's greedy reply to FITTED_PROMPT."""
    stored = np.load(tiny.DATA / "fitted_drafters.npz")
    return {name: np.float32(stored[f"{kind}/{name}"]) for name in weights(kind)}


def write(folder, changes=None, tensors=None, kind="dflash"):
    """Writes a drafter as it is published, with no tokenizer."""
    config = families.config("qwen35") if kind == "mtp" else CONFIGS[kind]
    tensors = tensors or weights(kind)
    tiny.write_safetensors(folder, config | (changes or {}), tensors=tensors, dtype=None)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def write_pair(folder, kind, family):
    """Writes a target of any family, and returns it with the settings that give it a drafter."""
    path = families.write(folder / "target", family, mtp=kind == "own head")
    match kind:
        case "own head":
            return path, {}
        case "model":
            return path, {"draft": str(path)}
        case "mtp file":
            return path, {"draft": str(write_mtp_gguf(folder / "mtp-target.gguf", family))}
    return path, {"draft": str(write(folder / "draft", kind=kind))}


# Each converter of DFlash has its own keys and tensor names. The second column is Luce-Org's.
DFLASH_KEYS = {
    "block_size": ("block_size", "dflash.block_size"),
    "is_causal": ("attention.causal", None),
    "input_embedding_scale": ("embedding_scale", None),
    "output_multiplier": ("logit_scale", None),
    "final_logit_softcapping": ("final_logit_softcapping", "final_logit_softcapping"),
    "mask_token_id": (None, "dflash.mask_token_id"),
    "target_layer_ids": (None, "dflash.target_layer_ids"),
    **{key: (key, f"dflash.dflash2.{key}") for key in SELECTOR},
}
DFLASH_NAMES = {
    r"^fc": ("fc", "dflash.fc"),
    r"^hidden_norm": ("enc.output_norm", "dflash_hidden_norm"),  # Luce-Org has both spellings.
    r"^lm_head": ("output", "output"),
    r".*hidden_projection": ("selector_hidden", "dflash.selector.hproj"),
    r".*predecessor_codebook": ("selector_predecessor.weight", "dflash.selector.pred_cb"),
    r".*successor_codebook": ("selector_successor.weight", "dflash.selector.succ_cb"),
    r"layers(.*)attention_conv.base_kernel": (r"blk\1attn_conv_base", r"blk\1attn_conv.base"),
    r"layers(.*)attention_conv.kernel_projection": (r"blk\1attn_conv_proj", r"blk\1attn_conv.proj"),
    r"layers(.*)mlp_conv.base_kernel": (r"blk\1ffn_conv_base", r"blk\1ffn_conv.base"),
    r"layers(.*)mlp_conv.kernel_projection": (r"blk\1ffn_conv_proj", r"blk\1ffn_conv.proj"),
}


def write_dflash_gguf(path, kind="dflash", architecture="dflash"):
    """The architecture `dflash` is written as llama.cpp does, and others as Luce-Org does."""
    config = DFLASHES[kind] | DFLASHES[kind]["dflash_config"]
    column = 0 if architecture == "dflash" else 1
    keys = {
        "block_count": 2,
        "context_length": 4096,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5000.0,
        "attention.sliding_window": 30,
    }
    for key, spellings in DFLASH_KEYS.items():
        if key in config and spellings[column]:
            keys[spellings[column]] = config[key]
    if architecture == "dflash":
        keys["target_layers"] = [layer + 1 for layer in config["target_layer_ids"]]
        keys["attention.sliding_window_pattern"] = [True, False]
        writer = convert.open_writer(path, architecture, keys, VOCABULARY)
        writer.add_mask_token_id(config["mask_token_id"])
    else:
        writer = gguf.GGUFWriter(path, architecture)
        convert.write_settings(writer, keys | {"vocab_size": VOCABULARY})

    for name, value in weights(kind).items():
        patterns = [pattern for pattern in DFLASH_NAMES if re.match(pattern, name)]
        if patterns:
            name = re.sub(patterns[0], DFLASH_NAMES[patterns[0]][column], name)
        else:
            name = gguf_tensors.gguf_name("qwen3", f"model.{name}", 2)
        writer.add_tensor(name, value)
    tiny.finish(writer)
    return path


def write_mtp_gguf(path, family="qwen35", *, has_embedding=True, **options):
    """llama.cpp's file of a head is the model's file without the model's layers."""
    head = f"blk.{families.config(family)['num_hidden_layers']}."

    def keep_head(tensors):
        for name in list(tensors):
            is_shared = not name.startswith("blk.")
            if not (name.startswith(head) or (is_shared and has_embedding)):
                del tensors[name]

    return convert.write_gguf(path, family, mtp=True, edit=keep_head, **options)


def write_assistant_gguf(path, kind="assistant"):
    config = families.config("gemma4") | ASSISTANTS[kind]["text_config"]
    keys = gguf_keys.settings("gemma4", config)
    keys |= {"embedding_length_out": 64, "nextn_predict_layers": 2}
    writer = convert.open_writer(path, "gemma4-assistant", keys, VOCABULARY)
    names = {
        "pre_projection.weight": "nextn.pre_projection.weight",
        "post_projection.weight": "nextn.post_projection.weight",
        "masked_embedding.centroids.weight": "masked_embd_centroids.weight",
        "masked_embedding.token_ordering": "masked_embd_ordering",
    }
    for name, value in gguf_tensors.converted("gemma4", config, weights(kind)).items():
        value = value.astype(np.int32) if name.endswith("ordering") else value
        writer.add_tensor(names.get(name) or gguf_tensors.gguf_name("gemma4", name, 2), value)
    tiny.finish(writer)
    return path
