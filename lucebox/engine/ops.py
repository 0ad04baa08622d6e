"""The parts of a graph, as lucebox.h defines them."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from lucebox.engine.native import lib


class Activation(IntEnum):
    IDENTITY = lib.LB_IDENTITY
    SILU = lib.LB_SILU
    GELU = lib.LB_GELU
    EXACT_GELU = lib.LB_EXACT_GELU
    QUICK_GELU = lib.LB_QUICK_GELU
    SIGMOID = lib.LB_SIGMOID
    TANH = lib.LB_TANH
    SOFTPLUS = lib.LB_SOFTPLUS
    SOFTMAX = lib.LB_SOFTMAX


class Axis(IntEnum):
    """A row has a rotary position on each. They differ only within an image."""

    TIME = lib.LB_AXIS_TIME
    Y = lib.LB_AXIS_Y
    X = lib.LB_AXIS_X


class KvType(Enum):
    F32 = lib.LB_KV_F32, 32
    F16 = lib.LB_KV_F16, 16
    Q8_0 = lib.LB_KV_Q8_0, 8.5
    Q4_0 = lib.LB_KV_Q4_0, 4.5
    TQ3_0 = lib.LB_KV_TQ3_0, 3.5

    def __init__(self, code: int, bits: float) -> None:
        self.code = code
        self.bits = bits  # for each value, with its share of the scales

    def __str__(self) -> str:
        return self.name.lower()


class KvTypes(NamedTuple):
    keys: KvType = KvType.F16
    values: KvType = KvType.F16


@dataclass(frozen=True, eq=False)
class Value:
    """A value is `width` floats for each row of a step or, if `selected`, for each output row."""

    width: int
    selected: bool = False


class KvCacheSpec(NamedTuple):
    """The shape of one layer's KV cache."""

    n_kv_heads: int
    head_dim: int
    window: int = 0  # if above 0, a sliding window, which lies in state slots and not in pages
    first: int = 0  # no row sees the positions before this one
    latent_dim: int = 0  # if above 0, only keys are stored, and their first part is the value

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    def token_bytes(self, types: KvTypes) -> int:
        bits = types.keys.bits if self.latent_dim else types.keys.bits + types.values.bits
        return int(self.n_kv_heads * self.head_dim * bits / 8)


class StateSpec(NamedTuple):
    """The shape of a recurrent state, of which each state slot has one."""

    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class Op:
    """An lb_op, with values for its buffers and tensor names for its weights."""

    name: str  # for error messages
    kind: int
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    weights: tuple[str, ...] = ()
    flags: int = 0
    activation: int = Activation.IDENTITY
    cache: int = lib.LB_NONE
    state: int = lib.LB_NONE
    head_dim: int = 0
    offset: int = 0
    period: int = 0
    scalar: float = 0.0

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs + self.outputs

    @property
    def uses_cache(self) -> bool:
        """This is true of the ops that read or write a KV cache or a recurrent state."""
        return self.cache >= 0 or self.state >= 0

    @property
    def needs_all_rows(self) -> bool:
        """This is true of the ops that cannot be computed for the output rows alone."""
        return self.uses_cache or self.kind in (
            lib.LB_EMBED,
            lib.LB_INPUT,
            lib.LB_POSITION_SCALE,
            lib.LB_ROPE_ANGLES,
            lib.LB_DYNAMIC_CONV,
        )
