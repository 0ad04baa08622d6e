"""A memory plan: which layers lie on which device, in what types, and with how large a cache."""

from dataclasses import dataclass
from typing import NamedTuple

from lucebox.engine import Graph, KvType, Limits, Tensor
from lucebox.errors import LuceboxError
from lucebox.loader.footprint import Footprint, weight_bytes
from lucebox.loader.hardware import CPU
from lucebox.settings import Settings

# `auto` gives up precision rather than go below a useful context.
USEFUL_CONTEXT = 8192
GPU_USEFUL_CONTEXT = 32768
AGENT_CONTEXT = 65536  # An agent's prompt and a few files soon fill a shorter one.
MIN_CONTEXT = 256
FINE_KV_TYPES = {KvType.F32, KvType.F16, KvType.Q8_0}  # These lose next to nothing.

# The pool holds the pages, the state slots, attention's scratch memory and the expert cache. It
# takes this share of what the rest leaves, since on a CPU other programs need room too.
CPU_POOL_SHARE = 0.8
GPU_POOL_SHARE = 0.97


class TooBigError(LuceboxError):
    """The model does not fit in the free memory."""


class ContextTooBigError(TooBigError):
    """The model fits, but not with the context that the user asked for."""

    def __init__(self, context: int, memory: int, fitting: int) -> None:
        super().__init__(
            f"--max-ctx {context} does not fit in {memory / 1e9:.1f} GB of free memory; "
            f"{fitting} does"
        )


class Spread(NamedTuple):
    """This orders placements: the lesser is the one that is tried first."""

    is_cpu_alone: bool = False
    uses_cpu: bool = False
    offloads: bool = False
    n_devices: int = 1


ONE_GPU = Spread()


@dataclass(frozen=True)
class Part:
    """These are the layers on one device. The first part has the embedding, the last the head."""

    device: str
    layers: range
    graph: Graph
    footprint: Footprint
    memory: int  # the device's free bytes
    expert_cache: int = 0

    @property
    def on_gpu(self) -> bool:
        return self.device != CPU

    @property
    def offloaded_bytes(self) -> int:
        return self.footprint.offloaded

    @property
    def pool(self) -> int:
        """This leaves out the least expert cache, without which the part cannot run."""
        return int((self.memory - self._rigid_bytes) * self._pool_share)

    def memory_for(self, pool: int) -> int:
        """Returns the free bytes that would leave such a pool."""
        return self._rigid_bytes + int(pool / self._pool_share)

    @property
    def _rigid_bytes(self) -> int:
        return self.footprint.weights + self.footprint.fixed + self.footprint.least_cache

    @property
    def _pool_share(self) -> float:
        return GPU_POOL_SHARE if self.on_gpu else CPU_POOL_SHARE


@dataclass(frozen=True)
class MemoryPlan:
    quant: str  # applied to the weights at load: none, q8_0 or q4_k
    tensors: list[Tensor]
    draft_tensors: list[Tensor]
    parts: tuple[Part, ...]  # in the order of the layers
    limits: Limits
    chunk: int
    prefix_budget: int  # bytes for the prefix cache
    coarsening: int = 0  # the steps of precision that were given up
    is_short: bool = False  # even so, the context is less than was wanted
    reason: str = ""  # why the parts lie where they do

    @property
    def is_coarsened(self) -> bool:
        return self.coarsening > 0

    @property
    def device(self) -> str:
        """The devices are spelled as in the `device` setting."""
        return ",".join(part.device for part in self.parts)

    @property
    def main_device(self) -> str:
        return main_device([part.device for part in self.parts])

    @property
    def split(self) -> tuple[int, ...]:
        return tuple(len(part.layers) for part in self.parts)

    @property
    def layers_by_device(self) -> dict[str, int]:
        return {part.device: len(part.layers) for part in self.parts}

    @property
    def on_gpu(self) -> bool:
        return any(part.on_gpu for part in self.parts)

    @property
    def uses_cpu(self) -> bool:
        return not all(part.on_gpu for part in self.parts)

    @property
    def spread(self) -> Spread:
        return Spread(not self.on_gpu, self.uses_cpu, self.offloaded_bytes > 0, len(self.parts))

    @property
    def footprint(self) -> Footprint:
        return Footprint.total(part.footprint for part in self.parts)

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.tensors + self.draft_tensors)

    @property
    def offloaded_bytes(self) -> int:
        return self.footprint.offloaded

    @property
    def expert_cache(self) -> int:
        return sum(part.expert_cache for part in self.parts)

    def estimate(self, tokens: int) -> int:
        """Returns the devices' memory in use while one sequence of this length is served."""
        footprint = self.footprint
        return (
            footprint.weights + footprint.fixed + self.expert_cache + footprint.pool_for(tokens, 1)
        )

    def require_context(self, settings: Settings) -> None:
        """A context that the user asked for must be reached. One from `configure` may shrink."""
        context = self.limits.context
        if settings.max_ctx and context < settings.max_ctx and not settings.is_fitted("max_ctx"):
            memory = sum(part.memory for part in self.parts)
            raise ContextTooBigError(settings.max_ctx, memory, context)


def main_device(names: list[str]) -> str:
    """Returns the device for the model's companions, such as the scorer: the first GPU, if any."""
    return next((name for name in names if name != CPU), CPU)
