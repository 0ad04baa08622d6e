"""Writes the families as GGUF, by the rules of llama.cpp's converter.

The slow suite has llama.cpp read these files, so that a fault here cannot hide one in our reader.
"""

import gguf

from support import families, gguf_tensors, tiny
from support.gguf_keys import settings
from support.gguf_tensors import gguf_name

# Any other model's GGUF architecture is its name here.
ARCHITECTURES = {
    "gemma4moe": "gemma4",
    "gemma4e": "gemma4",
    "gemma4unified": "gemma4",
    "mistral": "llama",
    "ministral3": "mistral3",
    "gptoss": "gpt-oss",
    "glm4moelite": "deepseek2",
}
# The converter drops the sliding window of these two.
MODELS = [name for name in families.MODELS if name not in ("mistral-sliding", "ministral")]


def write_settings(writer, keys):
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](f"{writer.arch}.{key}", value)


def open_writer(path, architecture, keys, vocab_size, special=(), template=tiny.TEMPLATE):
    """The tokens in `special` follow those of `tiny.byte_tokenizer`."""
    writer = gguf.GGUFWriter(path, architecture)
    write_settings(writer, keys)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens([*special, "ĀĀ"])
    n_padding = vocab_size - tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([f"<pad{i}>" for i in range(n_padding)])
    tiny.write_vocabulary(writer, tokenizer, "qwen2")
    writer.add_token_merges(["Ā Ā"])  # llama.cpp insists on at least one merge.
    writer.add_eos_token_id(258)
    writer.add_chat_template(template)
    return writer


def write_gguf(
    path,
    family,
    *,
    mtp=False,
    kind="F32",
    experts_kind=None,
    changes=None,
    edit=None,
    label=None,
    **vocabulary,
):
    """`changes` replace keys, and None removes one. `edit` may change the tensors, which it gets as
    a dictionary by their GGUF names. `label` is another spelling of the architecture. Further
    options go to `open_writer`.
    """
    config = families.config(family)
    architecture = ARCHITECTURES.get(family, family)
    keys = settings(architecture, config) | (changes or {})
    keys = {key: value for key, value in keys.items() if value is not None}
    n_layers = config["num_hidden_layers"]
    if mtp:
        keys |= {"block_count": n_layers + 1, "nextn_predict_layers": 1}
    weights = families.weights(family, families.mtp_shapes(family) if mtp else None)
    tensors = {}
    types = {}
    for name, value in gguf_tensors.converted(architecture, config, weights).items():
        new_name = gguf_name(architecture, name, n_layers)
        tensors[new_name] = value
        if value.ndim > 1 and "_proj" in name and "bias" not in name:
            types[new_name] = experts_kind if experts_kind and "experts" in name else kind
    if edit:
        edit(tensors)

    writer = open_writer(path, label or architecture, keys, config["vocab_size"], **vocabulary)
    for name, value in tensors.items():
        tiny.add_tensor(writer, name, value, types.get(name, "F32"))
    tiny.finish(writer)
    return path
