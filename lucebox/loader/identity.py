"""Everything that the bytes of a page or a slot depend on, but its tokens."""

import hashlib

from lucebox.loader.model import Model


def identity_of(model: Model) -> str:
    graph, plan = model.program.graph, model.plan
    checkpoints = [model.checkpoint, *([model.draft_model.checkpoint] if model.draft_model else [])]
    stats = [file.stat() for checkpoint in checkpoints for file in checkpoint.files]
    facts = (
        [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats],
        [dict(checkpoint.config) for checkpoint in checkpoints],
        [(tensor.name, tensor.type.name) for tensor in plan.tensors + plan.draft_tensors],
        graph.ops,
        graph.caches,
        plan.limits.kv_types,
        plan.footprint.slot,  # a window's ring is as long as the chunk makes it
        [weights.device.identity for weights in model.program.weights],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
