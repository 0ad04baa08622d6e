"""Names a loaded model for the disk cache, whose entries are valid only under the same name."""

import hashlib
from itertools import groupby

from lucebox.engine import CacheUnit
from lucebox.files import file_versions
from lucebox.loader.model import Model


def identity_of(model: Model) -> str:
    """Hashes all that the bytes of a page or a state slot depend on, apart from the tokens.

    Where the experts lie is not among that, since it changes no bit. Nor is a cut between
    like GPUs.
    """
    graph = model.program.graph
    plan = model.plan
    checkpoints = [model.checkpoint]
    if model.draft_model:
        checkpoints.append(model.draft_model.checkpoint)
    facts = (
        file_versions(file for checkpoint in checkpoints for file in checkpoint.files),
        [dict(checkpoint.config) for checkpoint in checkpoints],
        [(tensor.name, tensor.type.name) for tensor in plan.tensors + plan.draft_tensors],
        graph.ops,
        graph.caches,
        plan.limits.kv_types,
        plan.footprint.slot,  # the ring of a sliding window grows with the prefill chunk
        _layers_by_kind_of_device(model),
        model.draft_device and model.draft_device.identity,
        [model.program.unit_layout(unit) for unit in CacheUnit],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _layers_by_kind_of_device(model: Model) -> list[tuple[str, int]]:
    parts = zip(model.devices, model.plan.split, strict=True)
    runs = groupby(parts, key=lambda part: part[0].identity)
    return [(identity, sum(layers for _, layers in run)) for identity, run in runs]
