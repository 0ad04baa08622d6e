"""Drives the engine by hand, without a scheduler."""

import os
from itertools import cycle

import numpy as np

from lucebox.engine import (
    MAX_DRAFTS,
    NONE,
    Cpu,
    Gpu,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Weights,
    pages_for,
)
from lucebox.loader.devices import open_device
from lucebox.loader.model import load_model
from lucebox.settings import load_settings

IS_EMULATED = "emulated" in os.getenv("LUCEBOX_CUDA_LIBRARY", "")
# Under ASan an emulated GPU is a hundred times slower, so it gets the smallest telling cases.
IS_SLOW = IS_EMULATED and "libasan" in os.getenv("LD_PRELOAD", "")
LIMITS = Limits(rows=700, outputs=64, context=1024, pages=40, slots=3)


def load(path, **settings):
    kernels = settings.pop("kernels", None)
    if is_gpu(kernels):
        settings["device"] = kernels
    elif kernels:
        settings |= {"device": "cpu", "kernels": kernels}
    defaults = {"model": str(path), "quant": "none", "threads": 2}
    return load_model(load_settings(**defaults | settings))


def device_for(kernels=None, threads=2):
    """`kernels` names a kernel set or a GPU. By default, it is the device under test."""
    name = kernels or os.getenv("LUCEBOX_DEVICE")
    return open_device(name, load_settings()) if is_gpu(name) else Cpu(threads, kernels)


def free_bytes(gpu):
    """A device reads its free memory only as it is opened, so this opens it again."""
    return Gpu(1, gpu.index, gpu.library).free_bytes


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
    """Returns plain rows from the position `start`. `outputs` are positions too."""
    rows = []
    parent = NONE
    for i, token in enumerate(tokens):
        rows.append(Row(token, start + i, sequence, parent, output=start + i in outputs))
        parent = first_row + i
    return rows


def random_rows(rng, starts, most, vocabulary):
    """Returns up to `most` plain rows for each sequence, with a tree of drafts on some."""
    rows = []
    for sequence, start in enumerate(starts):
        plain = rng.choice([1, 1, rng.randint(1, most)])
        tokens = rng.choices(range(vocabulary), k=plain)
        rows += chain(tokens, start, sequence=sequence, first_row=len(rows))
        root = len(rows) - 1
        for _ in range(rng.choice([0, rng.randint(0, min(most, MAX_DRAFTS // len(starts)))])):
            parent = rng.choice([len(rows) - 1, rng.randint(root, len(rows) - 1)])
            position = rows[parent].position + 1
            rows.append(Row(rng.randrange(vocabulary), position, sequence, parent, draft=True))
    return rows


def path_to(rows, row):
    """Returns the indices of a row's ancestors in the step, and then its own."""
    return [] if row == NONE else [*path_to(rows, rows[row].parent), row]


def logits_of(program, rows, sequences):
    before_sampling = program.graph.ops[program.graph.passes[0][-2]]
    return program.trace(rows, sequences, before_sampling)[0]


def logits_at(program, tokens, positions, chunk=64, pages=None):
    """`chunk` is the size of every step, or sizes to take in turn."""
    sequence = sequence_of(tokens, pages=pages)
    sizes = cycle(np.atleast_1d(chunk).tolist())
    logits = []
    start = 0
    while start < len(tokens):
        rows = chain(tokens[start : start + next(sizes)], start, outputs=positions)
        logits.append(logits_of(program, rows, [sequence]))
        start += len(rows)
    return np.concatenate(logits)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
