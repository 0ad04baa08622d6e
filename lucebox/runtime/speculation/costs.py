"""What a step costs on this host by its number of rows, learned from the steps that it takes."""

from bisect import bisect

# Costs are in steps of one row, which keeps them true as contexts and the host's load change.
ASSUMED_ROW_COST = 0.1  # of each further row, until one is measured
LEAST_ROW_COST = 0.025  # of each row beyond the most that were measured

# One stall says little, so a measurement counts as no further off than this.
LEAST_ERROR = 0.6
GREATEST_ERROR = 1.5

# An error is a factor, and these powers of it are what each estimate takes on.
UNIT_GAIN_FROM_ONE_ROW = 0.5
UNIT_GAIN_FROM_MORE_ROWS = 0.1
LEAST_COST_GAIN = 0.1


class StepCostModel:
    def __init__(self) -> None:
        self.unit_seconds = 0.0  # of a step of one row; 0 until a step is measured
        self._costs = {1: 1.0}  # by rows
        self._measured_rows = [1]  # the same keys, in order
        self._trials: dict[int, int] = {}

    def of(self, rows: int) -> float:
        """Returns the cost of a step, on the line between the nearest measured ones."""
        index = bisect(self._measured_rows, rows)
        below = self._measured_rows[index - 1]
        if index < len(self._measured_rows):
            above = self._measured_rows[index]
            row_cost = (self._costs[above] - self._costs[below]) / (above - below)
        elif below > 1:
            row_cost = max(LEAST_ROW_COST, (self._costs[below] - 1) / (below - 1))
        else:
            row_cost = ASSUMED_ROW_COST
        return self._costs[below] + row_cost * (rows - below)

    def learn(self, rows: int, seconds: float) -> None:
        expected = self.of(rows)
        if not self.unit_seconds:
            self.unit_seconds = seconds / expected
        error = seconds / (self.unit_seconds * expected)
        error = min(GREATEST_ERROR, max(LEAST_ERROR, error))
        if rows == 1:
            self.unit_seconds *= error**UNIT_GAIN_FROM_ONE_ROW
            return

        self.unit_seconds *= error**UNIT_GAIN_FROM_MORE_ROWS
        self._trials[rows] = self._trials.get(rows, 0) + 1
        gain = max(LEAST_COST_GAIN, 1 / (self._trials[rows] + 1))
        self._set_cost(rows, max(1.0, expected * error**gain))

    def _set_cost(self, rows: int, cost: float) -> None:
        """More rows never cost less, nor more for each row.

        Holding the others to that also brings back into use a size that once looked dear.
        """
        self._costs[rows] = cost
        self._measured_rows = sorted(self._costs)
        for other_rows, other_cost in self._costs.items():
            if other_rows < rows:
                self._costs[other_rows] = min(other_cost, cost)
            else:
                self._costs[other_rows] = min(max(other_cost, cost), cost * other_rows / rows)
