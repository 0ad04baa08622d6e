"""A measured quantity: its samples, their mean, and how far that can be trusted."""

import math
import statistics
from typing import Literal, Self

from pydantic import BaseModel, Field

Unit = Literal["tokens/s", "s", "passed", "times"]

# Student's t at 97.5%, by degrees of freedom.
T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
Z = 1.96


class Measure(BaseModel):
    metric: str
    case: str
    unit: Unit
    samples: list[float] = Field(min_length=1)  # 1 or 0 where the unit is "passed"

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def interval(self) -> tuple[float, float] | None:
        """At 95%: Wilson's for a share, else Student's, which needs two samples."""
        n, mean = len(self.samples), self.mean
        if self.unit == "passed":
            centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
            reach = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
            return max(0, centre - reach), min(1, centre + reach)
        if n < 2:
            return None
        t = T[n - 2] if n - 2 < len(T) else Z + 2.6 / (n - 1)
        reach = t * statistics.stdev(self.samples) / math.sqrt(n)
        return max(0, mean - reach), mean + reach

    def beats(self, other: Self) -> bool:
        """By more than the noise of both."""
        high, low = (other, self) if self.unit == "s" else (self, other)
        return bool(high.interval and low.interval and high.interval[0] > low.interval[1])

    def text(self, value: float) -> str:
        if self.unit == "passed":
            return f"{value:.0%}"
        return f"{value:.2f}" if self.unit == "s" else f"{value:.1f}"

    def __str__(self) -> str:
        if self.unit == "passed":
            return f"{sum(self.samples):.0f}/{len(self.samples)} passed"
        return f"{self.text(self.mean)} {self.unit}"
