"""What a step costs on this host by its number of rows, learned from the steps that it takes."""

import numpy as np
from numpy.typing import NDArray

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

# Only a step without drafts shows what drafts add. With offloaded experts that may be most of a
# step's time. The steps between two such probes double, up to this many.
MAX_PROBE_INTERVAL = 128


class StepCostModel:
    def __init__(self, max_rows: int) -> None:
        self.unit_seconds = 0.0  # of a step of one row; 0 until a step is measured
        self._all_rows = np.arange(max_rows + 1.0)
        self._costs = {1: 1.0}  # by the rows that were measured
        self._trials: dict[int, int] = {}
        self._probe_interval = 1
        self._steps_since_probe = 0
        self._is_probing = False
        self._latest_rows = 1  # of the last step that had more than one
        # The engine reads this array while a device waits, so it is kept up to date in place.
        self.by_rows = self._interpolate()

    def takes_probe(self) -> bool:
        """Returns whether the next step is to have no drafts."""
        is_due = self._steps_since_probe >= self._probe_interval
        if is_due:
            self._is_probing = True
            self._postpone_probe()
        return is_due

    def learn(self, rows: int, seconds: float) -> None:
        expected = float(self.by_rows[rows])
        if not self.unit_seconds:
            self.unit_seconds = seconds / expected
        error = seconds / (self.unit_seconds * expected)
        error = min(GREATEST_ERROR, max(LEAST_ERROR, error))
        if rows == 1:
            self._learn_unit(error**UNIT_GAIN_FROM_ONE_ROW)
            return

        self._steps_since_probe += 1
        self._latest_rows = rows
        self.unit_seconds *= error**UNIT_GAIN_FROM_MORE_ROWS
        self._trials[rows] = self._trials.get(rows, 0) + 1
        gain = max(LEAST_COST_GAIN, 1 / (self._trials[rows] + 1))
        self._set_cost(rows, max(1.0, expected * error**gain))

    def _learn_unit(self, factor: float) -> None:
        self.unit_seconds *= factor
        if not self._is_probing:
            self._postpone_probe()
            return
        # The steps before a probe were timed under the same load, so their seconds still hold.
        self._is_probing = False
        self._set_cost(self._latest_rows, max(1.0, float(self.by_rows[self._latest_rows]) / factor))

    def _postpone_probe(self) -> None:
        self._steps_since_probe = 0
        self._probe_interval = min(MAX_PROBE_INTERVAL, 2 * self._probe_interval)

    def _set_cost(self, rows: int, cost: float) -> None:
        """More rows never cost less, nor more for each row.

        Holding the others to that also brings back into use a size that once looked dear.
        """
        self._costs[rows] = cost
        for other_rows, other_cost in self._costs.items():
            if other_rows < rows:
                self._costs[other_rows] = min(other_cost, cost)
            else:
                self._costs[other_rows] = min(max(other_cost, cost), cost * other_rows / rows)
        self.by_rows[:] = self._interpolate()

    def _interpolate(self) -> NDArray[np.float64]:
        """Puts each number of rows on the line between the nearest measured ones."""
        measured = sorted(self._costs)
        costs = [self._costs[rows] for rows in measured]
        most = measured[-1]
        row_cost = ASSUMED_ROW_COST
        if most > 1:
            row_cost = max(LEAST_ROW_COST, (costs[-1] - 1) / (most - 1))
        beyond = len(self._all_rows)
        costs.append(costs[-1] + row_cost * (beyond - most))
        return np.asarray(np.interp(self._all_rows, [*measured, beyond], costs))
