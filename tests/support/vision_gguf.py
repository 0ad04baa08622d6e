"""Converts a SmolVLM folder, tiny or real, by the rules of llama.cpp's converter.

The slow suite has llama.cpp read these files, so that a fault here cannot hide one in our reader.
"""

import json

import gguf
import numpy as np
import safetensors
import tokenizers

from support import tiny

SWAPPED_NAMES = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


def _json(folder, name):
    return json.loads((folder / name).read_text())


def _tensors(folder, is_wanted):
    return {
        name: gguf.dequantize(
            np.frombuffer(stored["data"], np.uint8), gguf.GGMLQuantizationType[stored["dtype"]]
        ).reshape(stored["shape"])
        for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes())
        if is_wanted(name)
    }


def _is_of_tower(name):
    return name.startswith(("model.vision_model.", "model.connector."))


def write_language_model(path, folder, *, kind="F32", pre="gpt-2"):
    config = _json(folder, "config.json")["text_config"]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tensors = _tensors(folder, lambda name: not _is_of_tower(name))
    return tiny.write_gguf(
        path,
        {key: value for key, value in config.items() if value is not None}
        | {"rope_theta": float(config["rope_theta"])}
        | {"eos_token_id": tokenizer.token_to_id("<end_of_utterance>")},
        kind=kind,
        tokenizer=tokenizer,
        pre=pre,
        tensors={name.replace("text_model.", ""): value for name, value in tensors.items()},
        template=_json(folder, "chat_template.json")["chat_template"],
    )


def write_mmproj(path, folder, *, kind="F32", swapped=False, edit=None):
    """`swapped` names the MLP as old files do. `edit` gets the writer before it finishes."""
    config = _json(folder, "config.json")
    vision = config["vision_config"]
    preprocessor = _json(folder, "preprocessor_config.json")
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_image_mean(preprocessor.get("image_mean", [0.5] * 3))
    writer.add_vision_image_std(preprocessor.get("image_std", [0.5] * 3))
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-5))
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_preproc_image_size(preprocessor["size"]["longest_edge"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, value in _tensors(folder, _is_of_tower).items():
        parts = names.get_name(name, (".weight", ".bias")).split(".")
        if swapped:
            parts = [SWAPPED_NAMES.get(part, part) for part in parts]
        tiny.add_tensor(writer, ".".join(parts), value, _type_of(name, value, kind))
    if edit:
        edit(writer)
    tiny.finish(writer)
    return path


def _type_of(name, value, kind):
    if value.ndim == 1 or ".embeddings." in name:
        return "F32"
    block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return "F16" if value.shape[-1] % block_size else kind
