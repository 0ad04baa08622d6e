"""Random matrices of every weight type, decoded by libraries that share nothing with the engine."""

import gguf
import ml_dtypes
import numpy as np

from lucebox.engine import Tensor, WeightType

# These types end in their F16 scales. The others start with them, if they have any.
SCALES_LAST = (WeightType.Q2_K, WeightType.Q3_K, WeightType.Q6_K)
WITH_MINIMUM = (WeightType.Q4_1, WeightType.Q5_1, WeightType.Q2_K, WeightType.Q4_K, WeightType.Q5_K)
E4M3_BYTES = {
    WeightType.FP8: slice(None),
    WeightType.FP8_BLOCK: slice(4, None),
    WeightType.NVFP4: slice(4),
}


def _e4m3(raw):
    return raw.view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def _decode_blocks(blocks, kind):
    """The gguf package lacks these types. The slow suite holds Q1_0 and Q2_0 to llama.cpp."""
    if kind is WeightType.FP8:
        return _e4m3(blocks)
    if kind is WeightType.FP8_BLOCK:
        return blocks[:, :4].view(np.float32) * _e4m3(blocks[:, 4:])
    if kind is WeightType.NVFP4:
        pairs = blocks[:, 4:].reshape(-1, 4, 8)
        codes = np.concatenate([pairs & 15, pairs >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        return _e4m3(blocks[:, :4])[..., None] * codes.astype(np.float64)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float64)
    levels = 2 * bits - 1 if kind is WeightType.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return blocks[:, :2].view(np.float16) * levels


def decoded(data, kind, rows):
    raw = np.frombuffer(data, np.uint8).reshape(rows, -1)
    if kind not in (*E4M3_BYTES, WeightType.Q1_0, WeightType.Q2_0):
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[kind.name]).astype(np.float64)
    blocks = raw[:, kind.header_bytes :].reshape(-1, kind.block_bytes)
    values = _decode_blocks(blocks, kind).reshape(rows, -1)
    return values * raw[:, :4].view(np.float32) if kind.header_bytes else values


def _tame_scales(blocks, kind, random):
    """Makes the floats in blocks of any bits finite and small."""
    if kind.block_size == 1:
        return
    if kind in E4M3_BYTES:
        floats = blocks[:, E4M3_BYTES[kind]]
        floats[floats & 127 == 127] -= 1  # E4M3's NaN
        if kind is WeightType.FP8_BLOCK:
            blocks[:, :4] = _small_floats(len(blocks), random)
    elif kind is WeightType.MXFP4:
        blocks[:, 0] = random.randint(116, 122, len(blocks))
    elif kind is WeightType.IQ1_M:  # The last nibble is the top one of its scattered scale.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x10
    else:
        count = 2 if kind in WITH_MINIMUM else 1
        scales = random.uniform(-0.01, 0.01, (len(blocks), count)).astype(np.float16)
        start = kind.block_bytes - 2 * count if kind in SCALES_LAST else 0
        blocks[:, start : start + 2 * count] = scales.view(np.uint8)


def _small_floats(count, random):
    return random.uniform(1e-4, 1e-3, (count, 1)).astype(np.float32).view(np.uint8)


def _matrix_of(name, kind, columns, raw):
    tensor = Tensor(name, kind, (len(raw), columns), lambda r: raw[r.start : r.stop].tobytes())
    return tensor, decoded(raw.tobytes(), kind, len(raw))


def matrix_from_bits(name, kind, blocks, columns, random):
    """Returns a tensor of these blocks but for their outer scales, and its values."""
    _tame_scales(blocks, kind, random)
    raw = blocks.reshape(len(blocks) * kind.block_size // columns, -1)
    if kind.header_bytes:
        raw = np.hstack([_small_floats(len(raw), random), raw])
    return _matrix_of(name, kind, columns, raw)


def random_matrix(name, kind, rows, columns, seed=0):
    """Returns a tensor and its values. Every code and every packed scale occurs in it."""
    random = np.random.RandomState(seed)
    if kind.block_size == 1:
        values = random.standard_normal((rows, columns)).astype(np.float32)
        raw = gguf.quantize(values, gguf.GGMLQuantizationType[kind.name]).view(np.uint8)
        return _matrix_of(name, kind, columns, raw)
    blocks = random.randint(0, 256, (rows * columns // kind.block_size, kind.block_bytes), np.uint8)
    return matrix_from_bits(name, kind, blocks, columns, random)
