"""Adds rounds to a benchmark while noise hides a leader.

Whoever looks at the figures after every round, and stops at the first clear difference, finds differences that are not
there. So the looks are planned, and they share the 1% chance of an error equally (Bonferroni's correction).
"""

from llmtop.engine.bench.leaders import leaders
from llmtop.engine.bench.matrix import Bench

LOOKS = (5, 10, 20, 40)  # the numbers of rounds after which the figures may end the benchmark
FIRST_ROUNDS = LOOKS[0]


def add_rounds(bench: Bench, seconds: float) -> None:
    """Goes on after the first rounds until every leader is clear, or until no round fits into `seconds`."""
    if not leaders(bench.cells) or bench.last_round_s > seconds:
        return  # There is only this one look, so the intervals need no widening.
    for cell in bench.cells:
        cell.looks = len(LOOKS)
    for next_look in LOOKS[1:]:
        if not any(leader.undecided for leader in leaders(bench.cells)):
            return
        while bench.finished_rounds < next_look:
            if bench.last_round_s > seconds:
                return  # The report then takes the place of the next look.
            bench.run_round("Adding rounds to beat the noise", next_look)
            seconds -= bench.last_round_s
