"""Converts an embedding or reranking model's folder to GGUF, by the rules of llama.cpp's converter.

The slow suite has llama.cpp read these files, so that a fault here cannot hide one in our reader.
"""

import json
from base64 import b64decode

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file

from lucebox.models.pooling.qwen3 import PROMPT
from support import tiny

POOLING_TYPES = {
    "pooling_mode_mean_tokens": gguf.PoolingType.MEAN,
    "pooling_mode_cls_token": gguf.PoolingType.CLS,
    "pooling_mode_lasttoken": gguf.PoolingType.LAST,
}
DROPPED = ("pooler.", "embeddings.position_ids")


def convert(folder, path, kind="F32"):
    config = json.loads((folder / "config.json").read_text())
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    is_qwen = config["model_type"] == "qwen3"
    writer = gguf.GGUFWriter(path, "qwen3" if is_qwen else "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    pooling_file = folder / "1_Pooling/config.json"
    flags = json.loads(pooling_file.read_text()) if pooling_file.exists() else {}
    for flag, pooling_type in POOLING_TYPES.items():
        if flags.get(flag):
            writer.add_pooling_type(pooling_type)

    tensors = load_file(folder / "model.safetensors")
    if is_qwen:
        tensors = _describe_qwen3(writer, config, tokenizer, tensors, is_reranker=not flags)
    else:
        tensors = _describe_bert(writer, config, tokenizer, tensors)
    architecture = gguf.MODEL_ARCH.QWEN3 if is_qwen else gguf.MODEL_ARCH.BERT
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, value in tensors.items():
        new_name = names.get_name(name, (".weight", ".bias")) or name
        is_matrix = value.ndim > 1 and new_name.startswith(("blk.", "token_embd."))
        tiny.add_tensor(writer, new_name, value, kind if is_matrix else "F32")
    tiny.finish(writer)
    return path


def _describe_qwen3(writer, config, tokenizer, tensors, is_reranker):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tensors = {f"model.{name.removeprefix('model.')}": value for name, value in tensors.items()}
    if is_reranker:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
        before, question, after, instruction = PROMPT
        question = question.format(instruction=instruction, query="{query}")
        template = f"{before}{question}{{document}}{after}"
        writer.add_chat_template([{"name": "rerank", "template": template}])
        answers = [tokenizer.token_to_id(answer) for answer in ("yes", "no")]
        tensors["cls.output.weight"] = tensors["model.embed_tokens.weight"][answers]
    # As in llama.cpp's converter, the vocabulary comes last.
    tiny.write_vocabulary(writer, _padded(tokenizer, config), "qwen2")
    writer.add_eos_token_id(tokenizer.token_to_id("<|endoftext|>"))
    writer.add_add_eos_token(not is_reranker)
    return tensors


def _describe_bert(writer, config, tokenizer, tensors):
    first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
    writer.add_context_length(config["max_position_embeddings"] - first_position)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    write_encoder_vocabulary(writer, _padded(tokenizer, config))
    converted = {}
    for name, value in tensors.items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        if name in ("classifier.weight", "classifier.bias"):
            name = name.replace(".", ".out_proj.")
        if not name.startswith(DROPPED):
            converted[name] = value[first_position:] if "position_emb" in name else value
    if "classifier.out_proj.weight" in converted:
        writer.add_classifier_output_labels(["LABEL_0"])
    return converted


def _padded(tokenizer, config):
    count = config["vocab_size"] - tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([f"[PAD{index}]" for index in range(count)])
    return tokenizer


def write_encoder_vocabulary(writer, tokenizer):
    definition = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    first, last = tokenizer.encode("").ids[:2]
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(True)
    model = definition["model"]
    if model["type"] == "BPE":
        tiny.write_vocabulary(writer, tokenizer, "roberta-bpe")
        return

    special = {token["content"] for token in definition["added_tokens"]}
    types = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    if model["type"] == "WordPiece":
        writer.add_tokenizer_model("bert")
        writer.add_unk_token_id(tokens.index("[UNK]"))
        writer.add_pad_token_id(0)
        writer.add_mask_token_id(0)
        tokens = [t if t in special else f"▁{t}".removeprefix("▁##") for t in tokens]
    else:
        writer.add_tokenizer_model("t5")
        writer.add_unk_token_id(model["unk_id"])
        types[model["unk_id"]] = gguf.TokenType.UNKNOWN
        scores = np.zeros(len(tokens))
        scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
        writer.add_token_scores(scores.tolist())
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        if table := (definition["normalizer"] or {}).get("precompiled_charsmap"):
            writer.add_precompiled_charsmap(b64decode(table))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
