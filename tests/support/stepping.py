"""Driving the engine by hand."""

import os
from itertools import accumulate, takewhile

import gguf
import ml_dtypes
import numpy as np

from lucebox.engine import (
    NONE,
    Cpu,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Tensor,
    Weights,
    WeightType,
    pages_for,
)
from lucebox.loader.model import load_model
from lucebox.loader.placement import open_device
from lucebox.settings import load_settings

IS_EMULATED = "emulated" in os.getenv("LUCEBOX_CUDA_LIBRARY", "")
# Under ASan an emulated GPU is a hundred times slower, and gets the least that crosses each border.
IS_SLOW = IS_EMULATED and "libasan" in os.getenv("LD_PRELOAD", "")
LIMITS = Limits(rows=700, outputs=64, context=1024, pages=40, slots=3)


def load(path, **settings):
    if kernels := settings.pop("kernels", None):
        settings |= (
            {"device": kernels} if is_gpu(kernels) else {"device": "cpu", "kernels": kernels}
        )
    return load_model(
        load_settings(**{"model": str(path), "quant": "none", "threads": 2} | settings)
    )


def device_for(kernels=None, threads=2):
    """`kernels` names a kernel set or a GPU. By default, it is the device under test."""
    name = kernels or os.getenv("LUCEBOX_DEVICE")
    return open_device(name, load_settings()) if is_gpu(name) else Cpu(threads, kernels)


def is_gpu(kernels):
    return (kernels or "").startswith("cuda")


def attention_tolerance(kernels):
    """Tensor cores take queries and weights as halves, which have 11 bits."""
    return 4e-3 if is_gpu(kernels) else 2e-5


def program_for(graph, kernels=None, threads=2, limits=LIMITS):
    return Program(graph, [Weights(device_for(kernels, threads), graph.tensors.values())], limits)


def sequence_of(tokens, sampling=None, pages=None, slot=0):
    sequence = Sequence(tokens, sampling or Sampling())
    sequence.slot = slot
    sequence.pages.extend(range(pages_for(len(tokens))) if pages is None else pages)
    return sequence


def chain(tokens, start=0, *, outputs=(), sequence=0, first_row=0):
    return [
        Row(token, start + i, sequence, first_row + i - 1 if i else NONE, start + i in outputs)
        for i, token in enumerate(tokens)
    ]


def logits_of(program, rows, sequences):
    return program.trace(rows, sequences, program.graph.ops[program.graph.passes[0][-2]])[0]


def logits_at(program, tokens, positions, chunk=64, pages=None):
    """`chunk` is the size of every step, or sizes to take in turn."""
    sequence, sizes = sequence_of(tokens, pages=pages), np.resize(chunk, len(tokens)).tolist()
    starts = takewhile(lambda start: start < len(tokens), accumulate(sizes, initial=0))
    steps = (
        chain(tokens[i : i + size], i, outputs=positions)
        for i, size in zip(starts, sizes, strict=False)
    )
    return np.concatenate([logits_of(program, rows, [sequence]) for rows in steps])


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def decoded(data, kind, rows):
    """By the gguf package, which shares nothing with the engine."""
    raw = np.frombuffer(data, np.uint8).reshape(rows, -1)
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[kind.name]).astype(np.float64)


def _packed(kind, rows, columns, random):
    scales = random.uniform(1e-4, 1e-3, (rows, 1)).astype(np.float32)
    raw = random.randint(0, 256, (rows, columns // kind.block, kind.block_bytes), np.uint8)
    floats = raw[..., :4]
    floats[floats & 127 == 127] -= 1  # E4M3's NaN
    values = floats.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    if kind is WeightType.NVFP4:
        pairs = raw[..., 4:].reshape(rows, -1, 4, 8)
        codes = np.concatenate([pairs & 15, pairs >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        values = values[..., None] * codes.astype(np.float64)
    return np.hstack([scales.view(np.uint8), raw.reshape(rows, -1)]), values.reshape(
        rows, -1
    ) * scales


def random_matrix(name, kind, rows, columns, seed=0):
    """Random bits under sane scales, so that every code and every packed scale occurs."""
    random = np.random.RandomState(seed)
    if kind.header:
        raw, values = _packed(kind, rows, columns, random)
        return Tensor(
            name, kind, (rows, columns), lambda r: raw[r.start : r.stop].tobytes()
        ), values
    if kind.block == 1:
        values = random.standard_normal((rows, columns)).astype(np.float32)
        raw = gguf.quantize(values, gguf.GGMLQuantizationType[kind.name]).view(np.uint8)
    else:
        raw = random.randint(0, 256, (rows * columns // kind.block, kind.block_bytes), np.uint8)
        has_min = kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
        scales = random.uniform(-0.01, 0.01, (len(raw), 1 + has_min)).astype(np.float16)
        start = kind.block_bytes - 2 if kind is WeightType.Q6_K else 0
        raw[:, start : start + 2 + 2 * has_min] = scales.view(np.uint8)
        raw = raw.reshape(rows, -1)
    tensor = Tensor(name, kind, (rows, columns), lambda r: raw[r.start : r.stop].tobytes())
    return tensor, decoded(raw.tobytes(), kind, rows)
