"""What a step costs on this host by its number of rows, learned from the steps that it takes."""

from bisect import bisect

FIRST_SLOPE = 0.1  # of a step of one row, for each further row, until that is measured


class StepCostModel:
    """In steps of one row, which keeps them true as contexts and the host's load change."""

    def __init__(self) -> None:
        self.unit = 0.0  # seconds
        self._ratios = {1: 1.0}
        self._trials: dict[int, int] = {}
        self._counts = [1]

    def of(self, rows: int) -> float:
        index = bisect(self._counts, rows)
        low = self._counts[index - 1]
        if index == len(self._counts):
            slope = (
                max(FIRST_SLOPE / 4, (self._ratios[low] - 1) / (low - 1))
                if low > 1
                else FIRST_SLOPE
            )
            return self._ratios[low] + slope * (rows - low)
        high = self._counts[index]
        return self._ratios[low] + (self._ratios[high] - self._ratios[low]) * (rows - low) / (
            high - low
        )

    def learn(self, rows: int, seconds: float) -> None:
        expected = self.of(rows)
        if not self.unit:
            self.unit = seconds / expected
        error = min(1.5, max(0.6, seconds / (self.unit * expected)))  # one stall says little
        if rows == 1:
            self.unit *= error**0.5
            return
        trials = self._trials[rows] = self._trials.get(rows, 0) + 1
        share = max(0.1, 1 / (trials + 1))
        self.unit *= error**0.1
        ratio = self._ratios[rows] = max(1.0, expected * error**share)
        self._counts = sorted(self._ratios)
        # More rows never cost less. This also brings a count back into use that once looked dear.
        for count, other in self._ratios.items():
            self._ratios[count] = (
                min(other, ratio) if count < rows else min(max(other, ratio), ratio * count / rows)
            )
