"""Pools all runs of each command, and says how far a comparison of two commands can be trusted.

These figures only steer the search. The gain that is reported comes from the proof's own runs.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from llmtop.engine.bench.experiment import LEAST_GAIN
from llmtop.engine.bench.tune.measuring import Score
from llmtop.engine.bench.tune.usage import Command

OUTLIER_FACTOR = 1.45  # A run this far from its command's median was disturbed, and is left out.
ASSUMED_SCATTER = 0.06  # It counts as one repeat, so that two runs that agree by chance do not rule out all noise.
QUIET_SCATTER = 0.02  # It is assumed in its place once the repeats of several commands agree.
QUIET_SPREAD = 1.03  # On a quiet machine, no command's fastest run is more than this times its slowest.


class Estimate(NamedTuple):
    """One command's speed ÷ another's."""

    ratio: float
    error: float  # the standard error of the ratio's logarithm

    def at_most(self, errors: float) -> float:
        """Give the ratio if it is so many standard errors higher than it seems."""
        return self.ratio * math.exp(errors * self.error)

    def at_least(self, errors: float) -> float:
        """Give the ratio if it is so many standard errors lower than it seems."""
        return self.at_most(-errors)


class Evidence:
    """The score and the duration of every run so far, by command."""

    def __init__(self) -> None:
        self.scores: defaultdict[Command, list[Score]] = defaultdict(list)
        self.durations: defaultdict[Command, list[float]] = defaultdict(list)

    def add(self, command: Command, score: Score, seconds: float) -> None:
        """Note one run."""
        self.scores[command].append(score)
        self.durations[command].append(seconds)

    def has(self, command: Command) -> bool:
        """Tell whether any run of a command has finished."""
        return bool(self.scores.get(command))

    def seconds(self, command: Command) -> float:
        """Give the time that one more run of a command is likely to take."""
        return statistics.median_low(self.durations[command])

    def undisturbed(self, command: Command) -> list[float]:
        """Give a command's speeds without outliers. Of two that disagree the faster stays, as noise mostly slows."""
        speeds = [score.value for score in self.scores[command]]
        median = statistics.median_high(speeds)
        return [speed for speed in speeds if median / OUTLIER_FACTOR < speed < median * OUTLIER_FACTOR]

    def speed(self, command: Command) -> float:
        """Give a command's typical speed, in tok/s."""
        return statistics.geometric_mean(self.undisturbed(command))

    def is_confirmed(self, command: Command) -> bool:
        """Tell whether two runs of a command agree, so that its speed does not rest on a single disturbance."""
        return len(self.undisturbed(command)) >= 2

    def runs_over_limits(self, command: Command) -> int:
        """Count the runs of a command that broke a latency limit."""
        return sum(1 for score in self.scores[command] if not score.is_within_limits)

    def keeps_limits(self, command: Command) -> bool:
        """Tell whether most runs of a command kept the latency limits."""
        return self.runs_over_limits(command) < len(self.scores[command]) / 2

    def repeated(self) -> list[Command]:
        """List the commands that have run more than once."""
        return [command for command, scores in self.scores.items() if len(scores) > 1]

    def is_quiet(self) -> bool:
        """Tell whether some command was repeated, and all repeats gave nearly the same speed."""
        for command in self.repeated():
            speeds = [score.value for score in self.scores[command]]
            if max(speeds) > QUIET_SPREAD * min(speeds):
                return False
        return bool(self.repeated())

    def scatter(self) -> float:
        """Give the standard deviation of one run's logarithm, pooled over the commands that were repeated."""
        is_surely_quiet = len(self.repeated()) > 1 and self.is_quiet()
        squares = (QUIET_SCATTER if is_surely_quiet else ASSUMED_SCATTER) ** 2
        freedom = 1
        for command in self.repeated():
            speeds = self.undisturbed(command)
            typical = statistics.geometric_mean(speeds)
            squares += sum(math.log(speed / typical) ** 2 for speed in speeds)
            freedom += len(speeds) - 1
        return math.sqrt(squares / freedom)

    def estimate(self, command: Command, rival: Command) -> Estimate:
        """Compare the speed of a command with that of a rival."""
        error = self.scatter() * math.sqrt(1 / len(self.undisturbed(command)) + 1 / len(self.undisturbed(rival)))
        return Estimate(self.speed(command) / self.speed(rival), error)

    def beats(self, command: Command, rival: Command, *, margin: float = LEAST_GAIN, errors: float = 0) -> bool:
        """Tell whether a command is faster by a margin, and by so many standard errors. Limits come before speed."""
        if self.keeps_limits(command) != self.keeps_limits(rival):
            return self.keeps_limits(command)
        estimate = self.estimate(command, rival)
        return estimate.ratio > 1 + margin and estimate.at_least(errors) > 1
