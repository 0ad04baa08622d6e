"""A GGUF file with a published file's keys, names, types and shapes.

Its weights are random, and are generated as they are read.
"""

import json

import gguf
import numpy as np
import tokenizers
from random_weights import random_tensor

from lucebox.engine import Tensor, WeightType
from support import convert, tiny
from support.vendors import FOLDER

LAYOUTS = FOLDER.parent / "real-files/gguf-layouts"


def _tensor(name, type_name, *sizes):
    shape = tuple(reversed(sizes))
    if name.endswith("norm.weight"):
        return Tensor.from_array(name, np.ones(shape))
    if name.endswith("ssm_a"):  # The recurrent state must decay.
        return Tensor.from_array(name, -np.ones(shape))
    return random_tensor(name, WeightType[type_name], shape)


def _padded_tokenizer(vocab_size):
    """Returns the byte tokenizer, with made-up words that fill the vocabulary."""
    tokenizer = tiny.byte_tokenizer()
    padding = {f"Ġw{token}": token for token in range(tokenizer.get_vocab_size(), vocab_size)}
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] = tokenizer.get_vocab() | padding
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _header(metadata, tensors, scratch):
    architecture = metadata["general.architecture"]
    keys = {
        key.removeprefix(f"{architecture}."): value
        for key, value in metadata.items()
        if not key.startswith("general.")
    }
    writer = gguf.GGUFWriter(scratch, architecture)
    convert.write_settings(writer, keys)
    writer.add_name(metadata["general.name"])
    embedding = tensors[0]
    tiny.write_vocabulary(writer, _padded_tokenizer(embedding.rows), "qwen2")
    writer.add_eos_token_id(258)
    writer.add_chat_template(tiny.TEMPLATE)
    for tensor in tensors:
        ggml_type = gguf.GGMLQuantizationType[tensor.type.name]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return scratch.read_bytes()


def streamed(layout, scratch):
    """Returns the file's size, and a function that yields its bytes from an offset on."""
    described = json.loads((LAYOUTS / f"{layout}.json").read_text())
    tensors = [_tensor(name, *entry) for name, entry in described["tensors"].items()]
    header = _header(described["metadata"], tensors, scratch)

    def padding(size):
        return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)

    def pieces():
        yield header + padding(len(header))
        for tensor in tensors:
            yield from map(tensor.read, tensor.slices())
            yield padding(tensor.nbytes)

    def chunks(start):
        for piece in pieces():
            yield piece[start:]
            start = max(0, start - len(piece))

    sizes = [len(header), *(tensor.nbytes for tensor in tensors)]
    return sum(size + len(padding(size)) for size in sizes), chunks
