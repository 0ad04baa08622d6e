"""Tiny embedding and reranking models with seeded weights, laid out as their real kin are.

tests/data/pooling.py stores what sentence-transformers and transformers give for them.
"""

import json
from string import ascii_lowercase, digits, punctuation
from typing import NamedTuple

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import models, normalizers, pre_tokenizers, processors

from support import tiny

STORED = tiny.DATA / "pooling.npz"
SIZE = 64
QUERY = "Where is the café?"
LONG = "the lighthouse keeper counted the waves, and then  slept. " * 9
TEXTS = ["The café is on the quay.", "", "no", "Tides turn  twice a day (北海)", LONG[:70]]
PIECES = ["the", "is", "on", "ing", "er", "and", "ou", "day"]
ALPHABET = ascii_lowercase + digits + punctuation

ENCODER = {
    "hidden_size": SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 300,
    "hidden_act": "gelu",
}
BERT = ENCODER | {
    "model_type": "bert",
    "max_position_embeddings": 128,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
}
ROBERTA = ENCODER | {
    "model_type": "roberta",
    "max_position_embeddings": 130,
    "type_vocab_size": 1,
    "layer_norm_eps": 1e-5,
    "pad_token_id": 1,
}
XLM_ROBERTA = ROBERTA | {"model_type": "xlm-roberta"}
QWEN3 = tiny.BASE | {"model_type": "qwen3", "head_dim": 32, "max_position_embeddings": 512}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
ALL_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")


class Model(NamedTuple):
    config: dict
    architecture: str
    modes: tuple = ()  # A reranker has none.
    modules: tuple = ("Normalize",)
    settings: dict | None = None


MODELS = {
    "bert": Model(BERT, "BertModel", ("mean_tokens",)),
    "bert-dense": Model(
        BERT,
        "BertModel",
        (*ALL_MODES, "weightedmean_tokens", "lasttoken"),
        modules=("Dense",),
        settings={"prompts": {"query": "query: ", "text": "text: "}, "default_prompt_name": "text"},
    ),
    "roberta": Model(ROBERTA, "RobertaModel", ("mean_tokens",)),
    "xlm-roberta": Model(XLM_ROBERTA, "XLMRobertaModel", ("cls_token",)),
    "qwen3-last": Model(QWEN3, "Qwen3ForCausalLM", ("lasttoken",)),
    "bert-cross": Model(BERT | ONE_LABEL | IDENTITY, "BertForSequenceClassification"),
    "xlm-roberta-cross": Model(XLM_ROBERTA | ONE_LABEL, "XLMRobertaForSequenceClassification"),
    "qwen3-reranker": Model(QWEN3, "Qwen3ForCausalLM"),
    "qwen3-seq-cls": Model(QWEN3 | ONE_LABEL, "Qwen3ForSequenceClassification"),
}
EMBEDDERS = [name for name, model in MODELS.items() if model.modes]
RERANKERS = [name for name in MODELS if name not in EMBEDDERS]
# llama.cpp's converter has no Dense, drops BERT's pooler, and does not know the last form.
AS_GGUF = [name for name in MODELS if name not in ("bert-dense", "bert-cross", "qwen3-seq-cls")]


def wordpiece():
    words = [*ALPHABET, *PIECES]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words, *(f"##{word}" for word in words)]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(tokens[:4])
    return tokenizer


ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def unigram():
    words = ["▁", *ALPHABET, "T", "W", "é", *PIECES, *(f"▁{word}" for word in PIECES)]
    scored = [(word, -5 - index / 64) for index, word in enumerate(words)]
    model = models.Unigram([(text, 0.0) for text in ROBERTA_SPECIAL] + scored, unk_id=3)
    tokenizer = tokenizers.Tokenizer(model)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(ROBERTA_SPECIAL)
    return tokenizer


def byte_pairs(first=()):
    tokens = [*first, *gguf.vocab.bytes_to_unicode().values(), "ye", "yes", "no"]
    vocabulary = {text: token for token, text in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("y", "e"), ("ye", "s"), ("n", "o")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def tokenizer_for(model):
    kind = model.config["model_type"]
    if kind in ("bert", "xlm-roberta"):
        return wordpiece() if kind == "bert" else unigram()
    if kind == "roberta":
        tokenizer = byte_pairs(ROBERTA_SPECIAL)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        tokenizer.add_special_tokens(ROBERTA_SPECIAL)
        return tokenizer
    tokenizer = byte_pairs()
    tokenizer.add_special_tokens(tiny.SPECIAL)
    tokenizer.add_tokens(tiny.ADDED)
    if model.modes:
        end = tiny.SPECIAL[0]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {end}", special_tokens=[(end, tokenizer.token_to_id(end))]
        )
    return tokenizer


def _encoder_shapes(model):
    config = model.config
    inner = config["intermediate_size"]
    modules = {"embeddings.LayerNorm": (SIZE,)}
    for index in range(config["num_hidden_layers"]):
        layer = {
            **{f"attention.self.{name}": (SIZE, SIZE) for name in ("query", "key", "value")},
            "attention.output.dense": (SIZE, SIZE),
            "attention.output.LayerNorm": (SIZE,),
            "intermediate.dense": (inner, SIZE),
            "output.dense": (SIZE, inner),
            "output.LayerNorm": (SIZE,),
        }
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    prefix = ""
    head = {"pooler.dense": (SIZE, SIZE)}
    if not model.modes and config["model_type"] == "bert":
        prefix = "bert."
        head = {"bert.pooler.dense": (SIZE, SIZE), "classifier": (1, SIZE)}
    elif not model.modes:
        prefix = "roberta."
        head = {"classifier.dense": (SIZE, SIZE), "classifier.out_proj": (1, SIZE)}
    modules = {prefix + name: shape for name, shape in modules.items()} | head
    tables = {
        "word": config["vocab_size"],
        "position": config["max_position_embeddings"],
        "token_type": config["type_vocab_size"],
    }
    return (
        {f"{prefix}embeddings.{name}_embeddings.weight": (n, SIZE) for name, n in tables.items()}
        | {f"{name}.weight": shape for name, shape in modules.items()}
        | {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    )


def _qwen3_shapes(model):
    shapes = tiny.shapes(model.config)
    for index in range(model.config["num_hidden_layers"]):
        for name in "qk":
            shapes[f"model.layers.{index}.self_attn.{name}_norm.weight"] = (32,)
    if model.modes:  # Qwen3-Embedding is saved without a head, and so without the prefix.
        return {name.removeprefix("model."): shape for name, shape in shapes.items()}
    return shapes | ({"score.weight": (1, SIZE)} if "id2label" in model.config else {})


def _weights(shapes):
    rng = np.random.RandomState(0)

    def draw(name, shape):
        if len(shape) > 1:
            return tiny.random_matrix(rng, shape, gain=1.5)
        values = tiny.random_vector(rng, shape)
        return (values - 1) / 4 if name.endswith(".bias") else values

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write(parent, name):
    """Returns the model's folder."""
    model = MODELS[name]
    folder = parent / name
    kind = model.config["model_type"]
    tensors = _weights(_qwen3_shapes(model) if kind == "qwen3" else _encoder_shapes(model))
    config = model.config | {"architectures": [model.architecture]}
    tiny.write_safetensors(folder, config, tensors=tensors, tokenizer=tokenizer_for(model))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": {"bert": "[PAD]", "qwen3": tiny.SPECIAL[0]}.get(kind, "<pad>"),
        "model_max_length": 512 if kind == "qwen3" else 128,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if kind == "bert":
        tokenizer_config["model_input_names"].append("token_type_ids")
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    if model.modes:
        _write_modules(folder, model)
    return folder


def _write_modules(folder, model):
    kinds = ["Transformer", "Pooling", *model.modules]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    flags = {f"pooling_mode_{mode}": mode in model.modes for mode in (*ALL_MODES, *model.modes)}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": SIZE} | flags)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128})
    if model.settings:
        write_json(folder / "config_sentence_transformers.json", model.settings)
    if "Dense" in kinds:
        width = SIZE * len(model.modes)
        activation = "torch.nn.modules.activation.Tanh"
        config = {"in_features": width, "out_features": 24, "activation_function": activation}
        write_json(folder / "2_Dense/config.json", config)
        tensors = _weights({"linear.weight": (24, width), "linear.bias": (24,)})
        tensors["linear.weight"] /= 8  # Or else tanh would hide any error.
        save_file(tensors, folder / "2_Dense/model.safetensors")
