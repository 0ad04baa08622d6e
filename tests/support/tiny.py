"""Small checkpoints with seeded weights, written by the formats' own libraries."""

import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

DATA = Path(__file__).parent.parent / "data"
TEMPLATE = (DATA / "chatml.jinja").read_text()
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

BASE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": 256,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": BASE,
    "llama3": BASE
    | {"rope_scaling": LLAMA_3_ROPE, "head_dim": 32, "tie_word_embeddings": False}
    | {"num_attention_heads": 8, "rope_theta": 500.0},
    "smollm3": BASE
    | {"model_type": "smollm3", "num_hidden_layers": 5, "num_key_value_heads": 1}
    | {"no_rope_layers": [1, 1, 1, 0, 1]},
    # No size is a multiple of a vector.
    "odd": BASE
    | {"hidden_size": 42, "intermediate_size": 77, "vocab_size": 291}
    | {"num_attention_heads": 3, "num_key_value_heads": 3}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    # Wide enough for every quantised type.
    "wide": BASE | {"hidden_size": 256, "intermediate_size": 512},
}
PROMPT = np.random.RandomState(1).randint(0, 256, 300).tolist()
STORED_POSITIONS = [0, 1, 7, 63, 64, 65, 150, 255, 256, 299]


def shapes(config):
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim", hidden // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    found = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head"] = found["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        modules = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        found |= {f"model.layers.{layer}.{name}": shape for name, shape in modules.items()}
    return {f"{name}.weight": shape for name, shape in found.items()}


def weights(config):
    """Every tensor is random, and exact in BF16 and F16, so that all formats hold one model."""
    random = np.random.RandomState(0)

    def values(shape):
        if len(shape) == 1:
            return random.randint(64, 192, shape) / 128
        step = 2.0 ** np.round(np.log2(1.5 / 74 / shape[1] ** 0.5))
        return random.randint(-127, 128, shape) * step

    return {name: values(shape).astype(np.float32) for name, shape in shapes(config).items()}


def byte_tokenizer(special=SPECIAL, added=ADDED):
    """Token n is byte n, so that tests can count tokens by eye. Added tokens follow from 256."""
    vocabulary = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    return tokenizer


def _save(tensors, path, dtype):
    if dtype is None:
        save_file(tensors, path)
        return
    if dtype != "BF16":
        kind = {"F32": np.float32, "F16": np.float16}[dtype]
        save_file(
            {name: value.astype(kind) for name, value in tensors.items()}, path, {"format": "pt"}
        )
        return
    # numpy has no bfloat16, so its bits are saved as integers and relabelled.
    save_file({n: (v.view(np.uint32) >> 16).astype(np.uint16) for n, v in tensors.items()}, path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def write_safetensors(
    folder, config=BASE, *, dtype="F32", shards=1, tensors=None, tokenizer=None, template=TEMPLATE
):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or weights(config)
    if shards == 1:
        _save(tensors, folder / "model.safetensors", dtype)
    else:
        files = {
            name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
            for i, name in enumerate(tensors)
        }
        for file in set(files.values()):
            _save({n: v for n, v in tensors.items() if files[n] == file}, folder / file, dtype)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def write_vocabulary(writer, tokenizer, pre):
    definition = json.loads(tokenizer.to_str())
    kinds = {
        token["id"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in definition["added_tokens"]
    }
    ids = range(tokenizer.get_vocab_size())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokenizer.id_to_token(i) for i in ids])
    writer.add_token_types([kinds.get(i, gguf.TokenType.NORMAL) for i in ids])
    if merges := [" ".join(pair) for pair in definition["model"]["merges"]]:
        writer.add_token_merges(merges)


def _llama_3_divisors(config, size):
    """As llama.cpp's converter computes them."""
    rope = config["rope_scaling"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    smooth = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - smooth) / rope["factor"] + smooth)).astype(np.float32)


def write_gguf(path, config=BASE, *, kind="F32", split=0, tokenizer=None, pre="gpt-2", edit=None):
    """`split` is the most tensors in a file. Returns the first file."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    writer = gguf.GGUFWriter(path, config["model_type"], split_max_tensors=split)
    writer.add_name("Tiny Model")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    write_vocabulary(writer, tokenizer or byte_tokenizer(), pre)
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(TEMPLATE)
    rope = config.get("rope_scaling", {})
    if rope.get("rope_type") == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama_3_divisors(config, size))
    elif rope:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, value in weights(config).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            value = (
                value.reshape(-1, 2, size // 2, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
            )
        stored = gguf.GGMLQuantizationType[kind if value.ndim == 2 else "F32"]
        data = gguf.quantize(np.ascontiguousarray(value), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    if edit:
        edit(writer)
    finish(writer)
    return writer.format_shard_names(path)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
