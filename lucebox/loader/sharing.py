"""Plans a model beside those that are loaded already, so that it computes as it would alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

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


class CrowdedError(Exception):
    """The model would fit without these neighbours.

    This is no `TooBigError`, since that makes a load settle for less, such as for the CPU.
    """

    def __init__(self, neighbours: list[int]) -> None:
        super().__init__(neighbours)
        self.neighbours = neighbours  # their places in `Sharing.neighbours`


@dataclass(frozen=True)
class Sharing:
    """The terms of a load that is not the daemon's first."""

    context: int  # The model takes no longer one, unless `max_ctx` is set.
    neighbours: list[MemoryUse] = field(default_factory=list)  # The first is the first to go.

    def plan(
        self, plan_with: Callable[[Bytes], PlanT], is_as_good: Callable[[PlanT, PlanT], bool]
    ) -> PlanT:
        """Returns a plan that is as good as the one for an empty machine, or raises.

        `plan_with` is given the bytes to add to each device's free memory.
        """
        everyone = range(len(self.neighbours))
        alone = plan_with(self.extra_bytes(without=everyone))
        if not everyone:
            return alone

        def good_plan(without: Iterable[int]) -> PlanT | None:
            try:
                plan = plan_with(self.extra_bytes(without))
            except TooBigError:
                return None
            return plan if is_as_good(plan, alone) else None

        if plan := good_plan(without=()):
            return plan
        # Each is spared if the others make room enough, those that matter most first.
        leaving = list(everyone)
        for neighbour in reversed(everyone):
            others = [each for each in leaving if each != neighbour]
            if others and good_plan(without=others):
                leaving = others
        raise CrowdedError(leaving)

    def extra_bytes(self, without: Iterable[int] = ()) -> Counter[str]:
        """Returns how the usable memory differs from the free memory, once some neighbours go."""
        leaving = set(without)
        extra: Counter[str] = Counter()
        for index, use in enumerate(self.neighbours):
            if index in leaving:
                extra.update(use.held)
            else:
                extra.subtract(use.promised)
        return extra
