"""Quantises with llama.cpp's own code, which llama-cpp-python brings."""

import ctypes
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from lucebox.engine import Tensor, WeightType
from support import tiny

TYPE_IDS = {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"Q2_0": 42}
LOW_BIT_TYPES = (
    *("Q2_K", "Q3_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
    *("MXFP4", "Q2_0", "Q1_0"),
)


@cache
def _quantize_chunk():
    import llama_cpp

    library = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml-base.so"))
    function = library.ggml_quantize_chunk
    pointer = ctypes.c_void_p
    function.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    return function


def quantize(values, type_name):
    """Returns the rows' bytes. The importance matrix, which the IQ types need, is flat."""
    kind = WeightType[type_name]
    values = np.ascontiguousarray(values, np.float32)
    n_rows, n_columns = values.shape
    raw = np.empty((n_rows, kind.row_bytes(n_columns) - kind.header_bytes), np.uint8)
    importance = np.ones(n_columns, np.float32)
    source, target = values.ctypes.data, raw.ctypes.data
    _quantize_chunk()(TYPE_IDS[type_name], source, target, 0, *values.shape, importance.ctypes.data)
    return raw


def quantized_tensor(tensor, type_name):
    raw = quantize(tensor.to_array(), type_name)
    kind = WeightType[type_name]
    return Tensor(tensor.name, kind, tensor.shape, lambda r: raw[r.start : r.stop].tobytes(), True)


def requantize(source, path, type_name, is_chosen):
    """Copies a GGUF file, with the matrices whose names `is_chosen` accepts in another type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if is_chosen(tensor.name):
            raw = quantize(tensor.data, type_name).view(np.int8)
            writer.add_tensor(tensor.name, raw, tensor.data.shape, TYPE_IDS[type_name])
        else:
            writer.add_tensor(tensor.name, tensor.data)
    tiny.finish(writer)
    return path
