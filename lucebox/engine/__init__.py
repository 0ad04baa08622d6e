"""The C engine as Python sees it: describe a `Graph`, load its `Weights`, step a `Program`."""

from lucebox.engine.assignment import Share
from lucebox.engine.batch import (
    MAX_DRAFTS,
    MAX_TOP,
    NONE,
    PAGE_TOKENS,
    Chain,
    ImageSpan,
    Row,
    SampledToken,
    Sampling,
    Sequence,
    pages_for,
)
from lucebox.engine.device import (
    GRAPH_BYTES,
    BackendName,
    Cpu,
    Device,
    Gpu,
    Knob,
    MetaDevice,
    Weights,
    kernel_sets,
    weights_memory,
)
from lucebox.engine.graph import Graph
from lucebox.engine.memory import CacheUnit, ExpertStats, Limits, ProgramMemory
from lucebox.engine.native import DeviceFailedError
from lucebox.engine.ops import Activation, Axis, KvCacheSpec, KvType, KvTypes, Value
from lucebox.engine.program import PendingStep, Program, program_memory
from lucebox.engine.split import cuts, part_of
from lucebox.engine.tensor import Tensor, WeightType

__all__ = [
    "GRAPH_BYTES",
    "MAX_DRAFTS",
    "MAX_TOP",
    "NONE",
    "PAGE_TOKENS",
    "Activation",
    "Axis",
    "BackendName",
    "CacheUnit",
    "Chain",
    "Cpu",
    "Device",
    "DeviceFailedError",
    "ExpertStats",
    "Gpu",
    "Graph",
    "ImageSpan",
    "Knob",
    "KvCacheSpec",
    "KvType",
    "KvTypes",
    "Limits",
    "MetaDevice",
    "PendingStep",
    "Program",
    "ProgramMemory",
    "Row",
    "SampledToken",
    "Sampling",
    "Sequence",
    "Share",
    "Tensor",
    "Value",
    "WeightType",
    "Weights",
    "cuts",
    "kernel_sets",
    "pages_for",
    "part_of",
    "program_memory",
    "weights_memory",
]
