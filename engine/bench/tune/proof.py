"""Measures a winner against the user's command in fresh pairs of runs. Only these give the gain that is reported."""

import math
import statistics
from typing import NamedTuple

from llmtop.engine.analysis.intervals import student_t
from llmtop.engine.bench.experiment import LEAST_GAIN, Experiment, in_random_order, is_decided, log_ratios
from llmtop.engine.bench.tune.answers import are_the_same
from llmtop.engine.bench.tune.axes import Changes
from llmtop.engine.bench.tune.runner import TrialRunner
from llmtop.engine.bench.tune.server import TrialFailed
from llmtop.engine.bench.tune.tuning_format import Gain

FEWEST_PAIRS = 3
MOST_PAIRS = 30
PAIRS = Experiment(FEWEST_PAIRS, MOST_PAIRS)
HOPE = 1.5  # The pairs go on while a gain that is so many standard errors higher could be proven.
MOST_LEFT_OUT = 0.25  # of the pairs. If more are disturbed, that may be how the commands behave, so all of them count.


class Pair(NamedTuple):
    """The values of two runs in a row."""

    original: float
    winner: float


class Proof:
    """The comparison of one winner of the search with the user's command."""

    def __init__(self, runner: TrialRunner, changes: Changes) -> None:
        self.runner = runner
        self.changes = changes
        self.original = runner.plan.command
        self.winner = runner.usage.changed(self.original, changes)
        self.all_pairs: list[Pair] = []
        self.gain = Gain()  # from the pairs that count
        self.same_answers: bool | None = None
        self.error: str | None = None  # of a run that ended the comparison

    @property
    def logarithms(self) -> list[float]:
        """The logarithm of the winner's speed ÷ the original's, for each pair."""
        return log_ratios(self.gain.winner_samples, self.gain.baseline_samples)

    @property
    def pairs(self) -> int:
        """The number of pairs that count."""
        return len(self.gain.winner_samples)

    def shows_a_gain(self) -> bool:
        """Tell whether the pairs show a gain that is worth a change."""
        gain = self.gain
        if gain.ratio is None or gain.interval is None or self.pairs < FEWEST_PAIRS:
            return False
        return gain.interval[0] > 1 and gain.ratio > 1 + LEAST_GAIN

    def holds(self) -> bool:
        """Tell whether the winner can be recommended: it is faster, gives the same answers, and keeps the limits."""
        return self.shows_a_gain() and self.same_answers is True and self.runner.evidence.keeps_limits(self.winner)

    def is_hopeless(self) -> bool:
        """Tell whether further pairs are unlikely to prove a gain. One bad pair among good ones leaves hope."""
        if self.pairs < FEWEST_PAIRS:
            return False
        scatter = statistics.stdev(self.logarithms)
        hoped_for = statistics.fmean(self.logarithms) + HOPE * scatter / math.sqrt(self.pairs)
        last_margin = student_t(MOST_PAIRS - 1) * scatter / math.sqrt(MOST_PAIRS)
        return hoped_for <= max(last_margin, math.log1p(LEAST_GAIN))

    def pairs_that_count(self) -> list[Pair]:
        """Leave out the few pairs with an outlier on either side. One stall would widen the interval for many pairs."""
        originals = self.runner.evidence.undisturbed(self.original)
        winners = self.runner.evidence.undisturbed(self.winner)
        undisturbed = [pair for pair in self.all_pairs if pair.original in originals and pair.winner in winners]
        left_out = len(self.all_pairs) - len(undisturbed)
        return undisturbed if left_out <= MOST_LEFT_OUT * len(self.all_pairs) else self.all_pairs

    def run_pair(self) -> None:
        """Measure both commands, in random order."""
        runner = self.runner
        runner.show_progress(f"Comparing the winner with your command, pair {len(self.all_pairs) + 1}")
        speeds = {}
        for command in in_random_order([self.original, self.winner]):
            needs_answers = command not in runner.answers
            needs_price = len(runner.price_samples[command]) < FEWEST_PAIRS
            score = runner.measure(command, runner.left_s, with_answers=needs_answers, with_price=needs_price)
            speeds[command] = score.value
        self.all_pairs.append(Pair(original=speeds[self.original], winner=speeds[self.winner]))
        counted = self.pairs_that_count()
        self.gain.baseline_samples = [pair.original for pair in counted]
        self.gain.winner_samples = [pair.winner for pair in counted]
        gain = PAIRS.mean_ratio(self.logarithms)
        self.gain.ratio = gain.ratio
        self.gain.interval = gain.interval
        self.same_answers = are_the_same(runner.answers[self.original], runner.answers[self.winner])

    def has_time_for_a_pair(self) -> bool:
        """Tell whether one more pair is likely to fit in the budget."""
        evidence = self.runner.evidence
        return evidence.seconds(self.original) + evidence.seconds(self.winner) < self.runner.left_s

    def is_over(self) -> bool:
        """Tell whether the pairs have decided, or are unlikely to."""
        is_clear = self.pairs >= FEWEST_PAIRS and is_decided(PAIRS.mean_ratio(self.logarithms), LEAST_GAIN)
        return is_clear or self.is_hopeless()

    def run(self) -> None:
        """Add pairs until the outcome is decided, or the time is up."""
        try:
            for _ in PAIRS.rounds(self.is_over):
                if self.same_answers is False or not self.has_time_for_a_pair():
                    return
                self.run_pair()
        except TrialFailed as error:
            self.error = str(error)
