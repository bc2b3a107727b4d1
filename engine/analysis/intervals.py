"""99% confidence intervals, and the verdicts drawn from them."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.99
MOST_FREEDOM = 1000  # With more degrees of freedom, the critical value hardly changes.
INTEGRATION_STEPS = 20_000
NO_VARIANCE = 1e-24  # Below it, samples differ only by rounding.
USELESS_MARGIN = 20  # of a logarithm; such an interval spans more than 17 powers of ten
Verdict = Literal["faster", "slower", "no change", "inconclusive"]


@cache
def student_t(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Give the two-sided critical value. With t = √ν tan θ, the density is proportional to cos^(ν-1) θ."""
    edges = np.linspace(0, math.pi / 2, INTEGRATION_STEPS + 1)
    mass = (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))


def margin_of_mean(samples: Sequence[float], share_of_risk: float = 1) -> float:
    """Give half the width of the interval of a mean, which may use a share of the chance of an error.

    It is infinite for a single sample.
    """
    if len(samples) < 2:
        return math.inf
    critical = student_t(min(len(samples) - 1, MOST_FREEDOM), 1 - (1 - CONFIDENCE) * share_of_risk)
    return critical * statistics.stdev(samples) / math.sqrt(len(samples))


def margin_of_difference(first: Sequence[float], second: Sequence[float], confidence: float = CONFIDENCE) -> float:
    """Give half the width of Welch's interval for the difference of two means."""
    if min(len(first), len(second)) < 2:
        return math.inf
    a, b = (statistics.variance(samples) / len(samples) for samples in (first, second))
    if a + b < NO_VARIANCE:
        return 0.0
    # This is the Welch-Satterthwaite equation, in which a and b are the variances of the two means.
    freedom = (a + b) ** 2 / (a * a / (len(first) - 1) + b * b / (len(second) - 1))
    # When one side does not vary this is a whole number, which a rounding error must not push down to the next.
    whole_freedom = int(round(freedom, 9))
    return student_t(max(1, min(whole_freedom, MOST_FREEDOM)), confidence) * math.sqrt(a + b)


class TimeRatio(NamedTuple):
    """B's time ÷ A's, so that above 1 is slower."""

    ratio: float
    margin: float  # of its logarithm

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin > USELESS_MARGIN:
            return None
        return self.ratio * math.exp(-self.margin), self.ratio * math.exp(self.margin)

    def smallest_detectable_change(self, threshold: float) -> float | None:
        return None if self.interval is None else max(threshold, math.expm1(self.margin))

    def verdict(self, threshold: float) -> Verdict:
        """Call it a change if the interval excludes 1 and the ratio is beyond the threshold."""
        low, high = self.interval or (0, math.inf)
        if low > 1 and self.ratio > 1 + threshold:
            return "slower"
        if high < 1 and self.ratio < 1 / (1 + threshold):
            return "faster"
        return "no change" if low >= 1 / (1 + threshold) and high <= 1 + threshold else "inconclusive"


def unpaired_ratio(
    a: Sequence[float], b: Sequence[float], drift: float = 0.0, confidence: float = CONFIDENCE
) -> TimeRatio:
    """Compare times that were measured apart. `drift` is the share by which the machine's speed may have changed."""
    margin = margin_of_difference(np.log(a).tolist(), np.log(b).tolist(), confidence)
    return TimeRatio(statistics.fmean(b) / statistics.fmean(a), margin + math.log1p(drift))
