"""An experiment: sides that are measured in rounds of random order, until one rule ends it.

Whoever looks at the figures after every round, and stops at the first clear difference, finds differences that are not
there. So an experiment that may stop early widens its intervals, and they stay true however often it looks.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from llmtop.engine.analysis.intervals import TimeRatio, margin_of_mean

Side = TypeVar("Side")
Figures = Iterable[float | None]  # of one side, by round

LEAST_GAIN = 0.03  # A smaller gain is not worth a change of settings.


def in_random_order(sides: Sequence[Side]) -> list[Side]:
    """Give the sides in the order of one round, so that drift hits all alike."""
    return random.sample(sides, len(sides))


def log_ratios(above: Figures, below: Figures) -> list[float]:
    """Give the logarithm of the ratio of two figures, for each round that has both."""
    return [math.log(top / bottom) for top, bottom in zip(above, below, strict=False) if top and bottom]


def is_decided(ratio: TimeRatio | None, threshold: float) -> bool:
    """The stopping rule: the whole interval lies within the threshold, or beyond it.

    Where a figure is missing, more rounds would not help.
    """
    if ratio is None:
        return True
    return abs(abs(math.log(ratio.ratio)) - math.log1p(threshold)) > ratio.margin


class Experiment(NamedTuple):
    """How many rounds an experiment may have. Without `most_rounds`, it has exactly `least_rounds`."""

    least_rounds: int
    most_rounds: int = 0

    @property
    def may_stop_early(self) -> bool:
        return self.most_rounds > self.least_rounds

    def rounds(self, is_over: Callable[[], bool], seconds: float = math.inf) -> Iterator[int]:
        """Yield the number of each round to run, from 0. After the least, one is begun only if it fits in the time."""
        began_at = time.monotonic()
        last_round_s = 0.0
        for number in range(max(self.least_rounds, self.most_rounds)):
            now = time.monotonic()
            if number >= self.least_rounds and (now - began_at + last_round_s > seconds or is_over()):
                return
            yield number
            last_round_s = time.monotonic() - now

    def share_of_risk(self, rounds: int) -> float:
        """Give the share of the 1% chance of an error that the look after so many rounds may use.

        The shares of all looks add up to 1, since the sum of 1 ÷ (n × (n + 1)) from n = m on is 1 ÷ m.
        """
        if not self.may_stop_early:
            return 1
        rounds = max(rounds, self.least_rounds)
        return self.least_rounds / (rounds * (rounds + 1))

    def mean_ratio(self, logarithms: Sequence[float]) -> TimeRatio:
        """Give the geometric mean of the rounds' ratios, with its margin, from their logarithms."""
        margin = margin_of_mean(logarithms, self.share_of_risk(len(logarithms)))
        return TimeRatio(math.exp(statistics.fmean(logarithms)), margin)

    def ratio(self, above: Figures, below: Figures) -> TimeRatio | None:
        """Give the ratio of two figures that were taken in the same rounds, or None if no round has both."""
        logarithms = log_ratios(above, below)
        return self.mean_ratio(logarithms) if logarithms else None


FIXED_ROUNDS = Experiment(1)  # for intervals of rounds whose number did not depend on their figures
