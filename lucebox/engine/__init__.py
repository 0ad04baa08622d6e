"""The C engine as Python sees it: describe a `Graph`, load its `Weights`, step a `Program`."""

from lucebox.engine.batch import (
    MAX_DRAFTS,
    MAX_TOP,
    NONE,
    PAGE_TOKENS,
    Row,
    SampledToken,
    Sampling,
    Sequence,
    pages_for,
)
from lucebox.engine.device import Device, Gpu, Weights, kernel_sets
from lucebox.engine.graph import Graph
from lucebox.engine.ops import Activation, KvCacheSpec, KvType, KvTypes, Value
from lucebox.engine.program import CacheUnit, Limits, Program
from lucebox.engine.tensor import Tensor, WeightType

__all__ = [
    "MAX_DRAFTS",
    "MAX_TOP",
    "NONE",
    "PAGE_TOKENS",
    "Activation",
    "CacheUnit",
    "Device",
    "Gpu",
    "Graph",
    "KvCacheSpec",
    "KvType",
    "KvTypes",
    "Limits",
    "Program",
    "Row",
    "SampledToken",
    "Sampling",
    "Sequence",
    "Tensor",
    "Value",
    "WeightType",
    "Weights",
    "kernel_sets",
    "pages_for",
]
