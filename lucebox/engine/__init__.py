"""The C engine as Python sees it: describe a `Graph`, load its `Weights`, step a `Program`."""

from lucebox.engine.batch import (
    MAX_DRAFTS,
    MAX_TOP,
    NONE,
    PAGE_TOKENS,
    Pick,
    Row,
    Sampling,
    Sequence,
)
from lucebox.engine.device import Device, Gpu, Weights, kernel_sets
from lucebox.engine.graph import Graph
from lucebox.engine.ops import Activation, Cache, KvType, KvTypes, Value
from lucebox.engine.program import Limits, Program, Unit
from lucebox.engine.tensor import Tensor, WeightType

__all__ = [
    "MAX_DRAFTS",
    "MAX_TOP",
    "NONE",
    "PAGE_TOKENS",
    "Activation",
    "Cache",
    "Device",
    "Gpu",
    "Graph",
    "KvType",
    "KvTypes",
    "Limits",
    "Pick",
    "Program",
    "Row",
    "Sampling",
    "Sequence",
    "Tensor",
    "Unit",
    "Value",
    "WeightType",
    "Weights",
    "kernel_sets",
]
