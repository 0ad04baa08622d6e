"""Plans a model beside those that are loaded already, so that it computes as it would alone."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from lucebox.engine import Device, Gpu
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import TooBigError

PlanT = TypeVar("PlanT")
Bytes = Mapping[str, int]  # by `memory_of` a device


def memory_of(device: Device) -> str:
    """Returns the name of the device whose memory this one uses."""
    return CPU if isinstance(device, Gpu) and device.unified else device.name


class MemoryUse(NamedTuple):
    """The bytes of a loaded model, by device."""

    held: Counter[str]  # Closing the model frees these.
    promised: Counter[str]  # These look free, but it takes them for an image or a full context.
    # Closing may free these too, though they are no part of its size: what a GPU's driver keeps
    # for it, or under `ulimit -v` the addresses of its KV cache.
    reserved: Counter[str]

    @classmethod
    def empty(cls) -> Self:
        return cls(Counter(), Counter(), Counter())


class CrowdedError(Exception):
    """The model would fit without these neighbours.

    This is no `TooBigError`, since that makes a load settle for less, such as for the CPU.
    """

    def __init__(self, neighbours: list[int]) -> None:
        super().__init__(neighbours)
        self.neighbours = neighbours  # their places in `Sharing.neighbours`


class Conversion(NamedTuple):
    """The first quantisation of a checkpoint. It fills the cache folder, and needs no device."""

    source: Path
    run: Callable[[], object]


class UnconvertedError(Exception):
    """The load is to be tried again after this conversion, which would hold up other loads."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion.source)
        self.conversion = conversion


@dataclass(frozen=True)
class Sharing:
    """The terms of a load that is not the daemon's first."""

    context: int  # The model takes no longer one, unless `max_ctx` is set.
    neighbours: list[MemoryUse] = field(default_factory=list)  # The first is the first to go.
    max_models: int | None = None
    converted: Container[Path] = ()  # A conversion of these has been tried.

    def plan_alone(self, plan_with: Callable[[Bytes], PlanT]) -> PlanT:
        """`plan_with` is given the bytes to add to each device's free memory."""
        return plan_with(self.extra_bytes(without=range(len(self.neighbours))))

    def plan(
        self, plan_with: Callable[[Bytes], PlanT], is_as_good: Callable[[PlanT, PlanT], bool]
    ) -> PlanT:
        """Returns a plan that is as good as the one for an empty machine, or raises."""
        everyone = range(len(self.neighbours))
        alone = self.plan_alone(plan_with)
        if not everyone:
            return alone

        def good_plan(without: list[int]) -> PlanT | None:
            if len(without) < self._surplus:
                return None
            try:
                plan = plan_with(self.extra_bytes(without))
            except TooBigError:
                return None
            return plan if is_as_good(plan, alone) else None

        if plan := good_plan(without=[]):
            return plan
        # Each is spared if the others make room enough, those that matter most first.
        leaving = list(everyone)
        for neighbour in reversed(everyone):
            others = [each for each in leaving if each != neighbour]
            if others and good_plan(without=others):
                leaving = others
        raise CrowdedError(leaving)

    def require_place(self) -> None:
        """Raises if there are too many neighbours, whatever their sizes."""
        if self._surplus:
            raise CrowdedError(list(range(self._surplus)))

    def blame_neighbour(self, memory: str) -> None:
        """Raises if a neighbour holds some of this memory, which has run out despite the plan."""
        for index, use in enumerate(self.neighbours):
            if use.held[memory] > 0:
                raise CrowdedError([index])

    def extra_bytes(self, without: Iterable[int] = ()) -> Counter[str]:
        """Returns how the usable memory differs from the free memory, once some neighbours go.

        Too much does little harm, since the load plans again when they have gone. Too little
        would refuse a model that fits, or pass a coarser plan for the one that it has alone.
        """
        leaving = set(without)
        extra: Counter[str] = Counter()
        for index, use in enumerate(self.neighbours):
            if index in leaving:
                extra.update(use.held + use.reserved)
            else:
                extra.subtract(use.promised)
        return extra

    @property
    def _surplus(self) -> int:
        if self.max_models is None:
            return 0
        return max(0, len(self.neighbours) + 1 - self.max_models)
