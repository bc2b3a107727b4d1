"""99% confidence intervals, and the verdicts drawn from them."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.99
Verdict = Literal["faster", "slower", "no change", "inconclusive"]


@cache
def student_t(freedom: int, looks: int = 1) -> float:
    """The two-sided critical value. With t = √ν tan θ, the density is proportional to cos^(ν-1) θ.

    If growing data is judged several times, those `looks` share the chance of an error equally.
    """
    confidence = 1 - (1 - CONFIDENCE) / looks
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))


def margin_of_mean(samples: Sequence[float], looks: int = 1) -> float:
    if len(samples) < 2:
        return math.inf
    return student_t(min(len(samples) - 1, 1000), looks) * statistics.stdev(samples) / math.sqrt(len(samples))


def margin_of_difference(first: Sequence[float], second: Sequence[float]) -> float:
    """Welch's interval for the difference of two means."""
    if min(len(first), len(second)) < 2:
        return math.inf
    a, b = (statistics.variance(samples) / len(samples) for samples in (first, second))
    if a + b < 1e-24:
        return 0.0
    freedom = (a + b) ** 2 / (a * a / (len(first) - 1) + b * b / (len(second) - 1))
    # When one side does not vary this is a whole number, which a rounding error must not push down to the next.
    whole_freedom = int(round(freedom, 9))
    return student_t(max(1, min(whole_freedom, 1000))) * math.sqrt(a + b)


class TimeRatio(NamedTuple):
    """B's time ÷ A's, so that above 1 is slower."""

    ratio: float
    margin: float  # of its logarithm

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin > 20:
            return None
        return self.ratio * math.exp(-self.margin), self.ratio * math.exp(self.margin)

    def smallest_detectable_change(self, threshold: float) -> float | None:
        return None if self.interval is None else max(threshold, math.expm1(self.margin))

    def verdict(self, threshold: float) -> Verdict:
        low, high = self.interval or (0, math.inf)
        if low > 1 and self.ratio > 1 + threshold:
            return "slower"
        if high < 1 and self.ratio < 1 / (1 + threshold):
            return "faster"
        return "no change" if low >= 1 / (1 + threshold) and high <= 1 + threshold else "inconclusive"


def unpaired_ratio(a: Sequence[float], b: Sequence[float], drift: float = 0.0) -> TimeRatio:
    margin = margin_of_difference(np.log(a).tolist(), np.log(b).tolist())
    return TimeRatio(statistics.fmean(b) / statistics.fmean(a), margin + math.log1p(drift))
