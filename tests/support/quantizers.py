"""Quantises a matrix into the arrays of each safetensors format.

Each function returns those arrays by suffix, and the values that they decode to.
"""

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = ml_dtypes.float4_e2m1fn
MAX_E4M3 = 448
MAX_E2M1 = 6
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word's nibbles, from the lowest up


def _pack_neighbours(codes):
    nibbles = codes.view(np.uint8).reshape(len(codes), -1)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def nvfp4(matrix, layout, headroom=1):
    groups = matrix.reshape(len(matrix), -1, 16)
    global_scale = np.float32(np.abs(matrix).max() / MAX_E2M1 / MAX_E4M3 * headroom)
    group_scales = (np.abs(groups).max(-1) / MAX_E2M1 / global_scale).astype(E4M3)
    steps = np.float32(group_scales)[..., None] * global_scale
    codes = (groups / steps).astype(E2M1)
    if layout == "modelopt":
        arrays = {
            "weight": _pack_neighbours(codes),
            "weight_scale_2": np.array(global_scale),
            "input_scale": np.array(global_scale),
        }
    else:
        arrays = {
            "weight_packed": _pack_neighbours(codes),
            "weight_global_scale": np.array([1 / global_scale]),
        }
    arrays["weight_scale"] = group_scales
    return arrays, (np.float32(codes) * steps).reshape(matrix.shape)


def mxfp4(matrix):
    groups = matrix.reshape(len(matrix), -1, 32)
    exponents = np.ceil(np.log2(np.abs(groups).max(-1) / MAX_E2M1))
    steps = np.float32(2.0 ** exponents[..., None])
    codes = (groups / steps).astype(E2M1)
    arrays = {"weight_packed": _pack_neighbours(codes), "weight_scale": np.uint8(exponents + 127)}
    return arrays, (np.float32(codes) * steps).reshape(matrix.shape)


def fp8(matrix, block=None, suffix="weight_scale"):
    """`block` is the rows and columns that share a scale. With None, the whole matrix does."""
    height, width = block or matrix.shape
    largest = np.maximum.reduceat(np.abs(matrix), range(0, len(matrix), height), axis=0)
    largest = np.maximum.reduceat(largest, range(0, matrix.shape[1], width), axis=1)
    # Random weights have much the same largest value in each block, which would hide a mix-up.
    headroom = 1 + np.arange(largest.size).reshape(largest.shape) % 7
    scales = np.float32(largest / MAX_E4M3 * headroom)
    steps = scales.repeat(height, 0).repeat(width, 1)[: len(matrix), : matrix.shape[1]]
    codes = (matrix / steps).astype(E4M3)
    return {"weight": codes, suffix: scales if block else scales[0]}, np.float32(codes) * steps


def _round(matrix, bits, groups, symmetric):
    """`groups` gives each column's group. Returns codes, scales, zero points and their values."""
    top = 2**bits - 1
    rng = np.random.RandomState(len(matrix))
    shape = (len(matrix), groups.max() + 1)
    zero_points = np.full(shape, 2 ** (bits - 1))
    if not symmetric:
        zero_points += rng.randint(-1, 2, shape)
    scales = np.float16(2 * np.abs(matrix).max() / top * rng.uniform(1, 1.2, shape))
    steps = np.float32(scales[:, groups])
    codes = np.clip(np.round(matrix / steps) + zero_points[:, groups], 0, top)
    return codes, scales, zero_points, np.float32(steps * (codes - zero_points[:, groups]))


def _groups(matrix, group_size, scattered):
    groups = np.arange(matrix.shape[1], dtype=np.int32) // (group_size or matrix.shape[1])
    return np.random.RandomState(0).permutation(groups) if scattered else groups


def _words(codes, bits, order=None):
    """Packs the last axis into 32-bit words."""
    per_word = np.uint32(codes).reshape(len(codes), -1, 32 // bits)
    if order:
        per_word = per_word[..., order]
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return np.bitwise_or.reduce(per_word << shifts, axis=-1).view(np.int32)


def _contiguous(arrays):
    return {suffix: np.ascontiguousarray(array) for suffix, array in arrays.items()}


def awq(matrix, group_size=32):
    codes, scales, zero_points, values = _round(
        matrix, 4, _groups(matrix, group_size, False), False
    )
    arrays = {
        "qweight": _words(codes.T, 4, AWQ_ORDER),
        "qzeros": _words(zero_points.T, 4, AWQ_ORDER),
        "scales": scales.T,
    }
    return _contiguous(arrays), values


def gptq(matrix, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    groups = _groups(matrix, group_size, desc_act)
    codes, scales, zero_points, values = _round(matrix, bits, groups, sym)
    stored = zero_points - 1 if checkpoint_format == "gptq" else zero_points
    arrays = {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(stored.T, bits),
        "scales": scales.T,
        "g_idx": groups,
    }
    return _contiguous(arrays), values


def pack_quantized(matrix, num_bits=4, group_size=32, symmetric=True, actorder=None):
    groups = _groups(matrix, group_size, actorder == "group")
    codes, scales, zero_points, values = _round(matrix, num_bits, groups, symmetric)
    arrays = {
        "weight_packed": _words(codes, num_bits),
        "weight_scale": scales,
        "weight_shape": np.array(matrix.shape),
    }
    if not symmetric:
        arrays["weight_zero_point"] = _words(zero_points.T, num_bits).T
    if actorder == "group":
        arrays["weight_g_idx"] = groups
    return _contiguous(arrays), values
