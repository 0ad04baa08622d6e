"""A GGUF with a published file's keys, names, types and shapes, whose random weights are made as
they are read."""

import json

import gguf
import numpy as np
from random_weights import random_tensor

from lucebox.engine import Tensor, WeightType
from support import convert, tiny
from support.vendors import FOLDER

LAYOUTS = FOLDER.parent / "real-files/gguf-layouts"


def _tensor(name, kind, *sides):
    shape = tuple(reversed(sides))
    if name.endswith("norm.weight"):
        return Tensor.from_array(name, np.ones(shape))
    if name.endswith("ssm_a"):  # a state must decay
        return Tensor.from_array(name, -np.ones(shape))
    return random_tensor(name, WeightType[kind], shape)


def _header(metadata, tensors, scratch):
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    writer = gguf.GGUFWriter(scratch, architecture)
    convert.write_settings(writer, {k: v for k, v in own.items() if not k.startswith("general.")})
    writer.add_name(metadata["general.name"])
    tokenizer = tiny.byte_tokenizer()
    words = range(tokenizer.get_vocab_size(), tensors[0].rows)
    definition = json.loads(tokenizer.to_str())
    vocabulary = tokenizer.get_vocab() | {f"Ġw{number}": number for number in words}
    definition["model"]["vocab"] = vocabulary
    tiny.write_vocabulary(writer, type(tokenizer).from_str(json.dumps(definition)), "qwen2")
    writer.add_eos_token_id(258)
    writer.add_chat_template(tiny.TEMPLATE)
    for t in tensors:
        kind = gguf.GGMLQuantizationType[t.type.name]
        writer.add_tensor_info(t.name, t.shape, np.dtype("f4"), t.nbytes, kind)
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
