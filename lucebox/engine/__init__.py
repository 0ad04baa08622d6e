"""The C engine as Python sees it: describe a `Graph`, load its `Weights`, step a `Program`."""

from lucebox.engine.batch import MAX_TOP, NONE, PAGE_TOKENS, Pick, Row, Sampling, Sequence
from lucebox.engine.device import BACKENDS, Device, Weights, kernel_sets
from lucebox.engine.graph import Graph, Value
from lucebox.engine.program import Limits, Program
from lucebox.engine.tensor import Tensor, WeightType

__all__ = [
    "BACKENDS",
    "MAX_TOP",
    "NONE",
    "PAGE_TOKENS",
    "Device",
    "Graph",
    "Limits",
    "Pick",
    "Program",
    "Row",
    "Sampling",
    "Sequence",
    "Tensor",
    "Value",
    "WeightType",
    "Weights",
    "kernel_sets",
]
