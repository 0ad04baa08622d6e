"""A measured quantity: its samples, their mean and its confidence interval."""

import math
import statistics
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

MeasurementUnit = Literal["tokens/s", "s", "passed", "times"]

# These are the 97.5% quantiles of the normal distribution, and of Student's t at 1 to 10 degrees
# of freedom.
NORMAL_QUANTILE = 1.96
T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
T_EXCESS = 2.6  # Beyond the table, t exceeds the normal quantile by about this over the degrees.


class Interval(NamedTuple):
    low: float
    high: float


class Measurement(BaseModel):
    metric: str
    case: str
    unit: MeasurementUnit
    samples: list[float] = Field(min_length=1)  # Each is 1 or 0 where the unit is "passed".

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def interval(self) -> Interval | None:
        """Returns the 95% confidence interval. A single sample of a rate or a time has none."""
        if self.unit == "passed":
            return _wilson_interval(self.mean, len(self.samples))
        if len(self.samples) < 2:
            return None
        return _student_interval(self.samples)

    def beats(self, other: Self) -> bool:
        """Returns whether this result is the better one, and the intervals do not overlap."""
        if not self.interval or not other.interval:
            return False
        if self.unit == "s":
            return self.interval.high < other.interval.low
        return self.interval.low > other.interval.high

    def format(self, value: float) -> str:
        if self.unit == "passed":
            return f"{value:.0%}"
        if self.unit == "s":
            return f"{value:.2f}"
        return f"{value:.1f}"

    def __str__(self) -> str:
        if self.unit == "passed":
            return f"{sum(self.samples):.0f}/{len(self.samples)} passed"
        return f"{self.format(self.mean)} {self.unit}"


def _wilson_interval(pass_rate: float, n: int) -> Interval:
    z = NORMAL_QUANTILE
    denominator = 1 + z**2 / n
    centre = (pass_rate + z**2 / (2 * n)) / denominator
    margin = z * math.sqrt(pass_rate * (1 - pass_rate) / n + z**2 / (4 * n**2)) / denominator
    return Interval(max(0, centre - margin), min(1, centre + margin))


def _student_interval(samples: list[float]) -> Interval:
    degrees = len(samples) - 1
    if degrees <= len(T_QUANTILES):
        t = T_QUANTILES[degrees - 1]
    else:
        t = NORMAL_QUANTILE + T_EXCESS / degrees
    mean = statistics.fmean(samples)
    margin = t * statistics.stdev(samples) / math.sqrt(len(samples))
    return Interval(max(0, mean - margin), mean + margin)
