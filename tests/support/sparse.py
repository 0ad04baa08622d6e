"""Checkpoints with the configs and layouts of published models, whose weights are holes."""

import json
import math
from fnmatch import fnmatch
from pathlib import Path

import gguf
import numpy as np
import pytest

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.models import build_graph
from support import convert, tiny
from support.vendors import FOLDER

REAL_FILES = FOLDER.parent / "real-files"
CONFIGS = REAL_FILES / "configs"
needs_real_files = pytest.mark.skipif(not REAL_FILES.exists(), reason="needs the published files")

DTYPE_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}


def described(name):
    return json.loads((REAL_FILES / f"{name}.json").read_text())


def write_gguf(path, metadata, tensors, pre="qwen2"):
    """`tensors` maps a name to its type and its sizes in GGUF's order, as a layout does."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    writer = gguf.GGUFWriter(path, architecture)
    convert.write_settings(writer, keys)
    if "general.name" in metadata:
        writer.add_name(metadata["general.name"])
    if "tokenizer.ggml.mask_token_id" in metadata:
        writer.add_mask_token_id(metadata["tokenizer.ggml.mask_token_id"])
    if "token_embd.weight" in tensors:  # Otherwise this vocabulary would pass for the real size.
        tiny.write_vocabulary(writer, tiny.byte_tokenizer(), pre)
    data_bytes = 0
    offsets = {}
    for name, (type_name, *sizes) in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[type_name]
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        size = math.prod(sizes) // block_size * block_bytes
        writer.add_tensor_info(name, sizes[::-1], np.dtype("f4"), size, ggml_type)
        offsets[name] = data_bytes
        data_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    data_start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        file.truncate(data_start + data_bytes)
        if "rope_freqs.weight" in tensors:  # These are divisors, so they cannot be 0.
            file.seek(data_start + offsets["rope_freqs.weight"])
            file.write(np.ones(tensors["rope_freqs.weight"][1], np.float32).tobytes())
    return path


def config_path(model):
    (path,) = CONFIGS.glob(f"{model.replace('/', '--')}_config*.json")
    return path


def module_shapes(config_file):
    """No index of these models was at hand, so the names are those that the graph asks for."""
    shapes = {}

    class Recorder(MetaCheckpoint):
        def has(self, name):
            return ".experts.0." in name

        def tensor(self, name, *shape):
            shapes[name] = shape
            return super().tensor(name, *shape)

    build_graph(Recorder.read(config_file))
    return shapes


def _algorithm(module, config, modelopt):
    """Returns the quantisation of a module with a matrix, by the checkpoint's own account."""
    if layers := modelopt.get("quantized_layers"):
        entry = layers.get(module) or layers.get(module.partition(".experts.")[0] + ".experts")
        return entry and entry["quant_algo"].removeprefix("W4A16_")
    is_excluded = any(fnmatch(module, pattern) for pattern in modelopt.get("exclude_modules", []))
    if is_excluded or not module.endswith("_proj"):
        return None
    is_block_scaled = "weight_block_size" in config.get("quantization_config", {})
    return "BLOCK_FP8" if is_block_scaled else modelopt.get("quant_algo")


def _arrays(algorithm, rows, columns):
    scalar = ("F32", [])
    match algorithm:
        case "FP8":
            weight = ("F8_E4M3", [rows, columns])
            return {"weight": weight, "weight_scale": scalar, "input_scale": scalar}
        case "BLOCK_FP8":
            scales = ("BF16", [math.ceil(rows / 128), math.ceil(columns / 128)])
            return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": scales}
        case "NVFP4":
            return {
                "weight": ("U8", [rows, columns // 2]),
                "weight_scale": ("F8_E4M3", [rows, columns // 16]),
                "weight_scale_2": scalar,
                "input_scale": scalar,
            }


def write_safetensors(folder, model, n_layers=None):
    """Writes a published model in its published types. `n_layers` keeps only its first layers."""
    source = config_path(model)
    config = json.loads(source.read_text())
    if n_layers:
        config.get("text_config", config)["num_hidden_layers"] = n_layers
    modelopt_file = Path(str(source).replace("_config", "_hf_quant_config"))
    modelopt = {}
    if modelopt_file.exists():
        modelopt = json.loads(modelopt_file.read_text())["quantization"]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.byte_tokenizer().save(str(folder / "tokenizer.json"))

    arrays = {}
    for name, shape in module_shapes(folder / "config.json").items():
        if "text_config" in config:
            name = name.replace("model.", "model.language_model.", 1)
        module = name.removesuffix(".weight")
        if algorithm := len(shape) == 2 and _algorithm(module, config, modelopt):
            arrays |= {f"{module}.{k}": array for k, array in _arrays(algorithm, *shape).items()}
        else:
            arrays[name] = ("BF16", shape)
    write_holes(folder / "model.safetensors", arrays)
    return folder


def write_holes(path, arrays):
    """Writes a safetensors file. `arrays` maps a name to its type and its shape."""
    header = {}
    end = 0
    for name, (dtype, shape) in arrays.items():
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
