"""Chooses the layers of each device. It weighs a choice by dry runs, so it knows no model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from lucebox.errors import LuceboxError
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import TooBigError

# This takes a device and layers, and returns the bytes that they leave there. It may be negative.
Spare = Callable[[str, range], int]


class Splitter:
    def __init__(self, name: str, n_layers: int, cuts: Sequence[int]) -> None:
        """`cuts` are the layers at which the model lets a device's part start."""
        self._name = name
        self._n_layers = n_layers
        self._cuts = list(cuts)

    def as_asked(self, devices: Sequence[str], split: Sequence[int]) -> list[range]:
        flag = f"--split {_spelled(split)}"
        if len(split) != len(devices):
            raise LuceboxError(
                f"{flag} needs one count of layers for each of the {len(devices)} devices "
                f"in {','.join(devices)}"
            )
        self._require_cuts(devices)
        starts = list(accumulate(split[:-1]))
        if sum(split) != self._n_layers:
            problem = f"adds up to {sum(split)} layers, but {self._name} has {self._n_layers}"
            starts = [round(start * self._n_layers / sum(split)) for start in starts]
        elif forbidden := [start for start in starts if start not in self._cuts]:
            problem = (
                f"cuts {self._name} at layer {forbidden[0]}, which would part a KV cache or a "
                "state from the layers or the drafter that read it"
            )
        else:
            return self._ranges(starts)
        working = [len(layers) for layers in self._ranges(self._nearest_cuts(starts))]
        raise LuceboxError(f"{flag} {problem}: {_spelled(working)} would work")

    def by_memory(self, devices: Sequence[str], spare: Spare) -> list[range]:
        """GPUs alone are left with equal room for each layer. Beside a CPU, they are filled."""
        self._require_cuts(devices)
        if CPU in devices:
            return self._ranges(self._filling_cuts(devices, spare))
        starts = [0]
        for index in range(len(devices) - 1):
            starts.append(self._balanced_cut(devices[index:], starts[-1], spare))
        return self._ranges(starts[1:])

    def _balanced_cut(self, devices: Sequence[str], start: int, spare: Spare) -> int:
        """Returns where the first device's layers end. The other devices are weighed as one."""
        first, *middle, last = devices
        between = sum(spare(device, range(0)) for device in middle)

        def own(cut: int) -> float:
            return spare(first, range(start, cut)) / (cut - start)

        def others(cut: int) -> float:
            return (spare(last, range(cut, self._n_layers)) + between) / (self._n_layers - cut)

        cuts = self._cuts_after(start, n_later=len(middle))
        crossing = bisect_left(cuts, True, key=lambda cut: own(cut) < others(cut))
        neighbours = cuts[max(0, crossing - 1) : crossing + 1]
        return max(neighbours, key=lambda cut: min(own(cut), others(cut)))

    def _filling_cuts(self, devices: Sequence[str], spare: Spare) -> list[int]:
        """The GPUs before the CPU take layers from the front, and those after it from the back."""
        cuts = self._cuts
        n_left = len(devices) - 1
        starts = [0]
        for device in devices[: devices.index(CPU)]:
            n_left -= 1
            options = [range(starts[-1], cut) for cut in self._cuts_after(starts[-1], n_left)]
            starts.append(_most_layers(device, options, spare).stop)
        ends = [self._n_layers]
        for device in reversed(devices[devices.index(CPU) + 1 :]):
            n_left -= 1
            free_cuts = [cut for cut in cuts if starts[-1] < cut < ends[-1]][n_left:]
            options = [range(cut, ends[-1]) for cut in reversed(free_cuts)]
            ends.append(_most_layers(device, options, spare).start)
        return starts[1:] + sorted(ends[1:])

    def _nearest_cuts(self, starts: list[int]) -> list[int]:
        nearest = [0]
        for index, start in enumerate(starts):
            cuts = self._cuts_after(nearest[-1], n_later=len(starts) - index - 1)
            _, cut = min((abs(cut - start), cut) for cut in cuts)
            nearest.append(cut)
        return nearest[1:]

    def _cuts_after(self, start: int, n_later: int) -> list[int]:
        """Returns the cuts beyond `start` that leave `n_later` further ones."""
        cuts = [cut for cut in self._cuts if cut > start]
        return cuts[: len(cuts) - n_later]

    def _ranges(self, starts: list[int]) -> list[range]:
        return [range(*bounds) for bounds in pairwise([0, *starts, self._n_layers])]

    def _require_cuts(self, devices: Sequence[str]) -> None:
        if len(devices) > len(self._cuts) + 1:
            raise TooBigError(
                f"{self._name} cannot be split over {len(devices)} devices, since its layers allow "
                f"at most {len(self._cuts) + 1}"
            )


def _most_layers(device: str, options: list[range], spare: Spare) -> range:
    """Returns the last of the growing options that fits, or the first if none does."""
    n_fitting = bisect_left(options, True, key=lambda layers: spare(device, layers) < 0)
    return options[max(0, n_fitting - 1)]


def _spelled(split: Sequence[int]) -> str:
    return ",".join(map(str, split))
