"""Works out how the machine's own speed differed between two recordings, from the fixed work between their runs."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from llmtop.engine.analysis.phases import by_run
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.common.settings import ENOUGH_RUNS

ASSUMED_DRIFT = 0.20  # where none is known; it lets a large change show, and never lets the gate pass
TRUSTED_DRIFT = 0.10  # A model does not feel a drift just as the fixed work does, so any more is also a doubt.

Pace = Mapping[int, float]  # by run: the nanoseconds that the fixed work took around it


class Drift(NamedTuple):
    """What is known of the machine's speed in two recordings."""

    allowance: float  # the share by which intervals are widened, for drift that is not taken out
    unknown_because: str | None = None  # set if the drift was neither measured nor given
    ratio: float | None = None  # B's time ÷ A's for the fixed work
    pace_a: Pace | None = None
    pace_b: Pace | None = None

    @property
    def whole(self) -> float:
        """The share by which times can differ from which the drift was not taken out."""
        measured = math.exp(abs(math.log(self.ratio or 1)))
        return measured * (1 + self.allowance) - 1


def pace_of(side: Analysis) -> Pace | None:
    """Give each run the mean of the fixed work before and after it, or None if there are not enough such runs."""
    before = {step.run: step.yardstick.wall_ns for step in side.stream.steps if step.yardstick}
    runs = [steps[0].run for steps in by_run(side.measured)]
    if len(runs) < ENOUGH_RUNS or not all(run in before for run in runs):
        return None
    return {run: (before[run] + before.get(run + 1, before[run])) / 2 for run in runs}


def circumstances(side: Analysis) -> tuple[str, set[str]]:
    """Give what must be the same for two times of the fixed work to be compared."""
    return side.header.machine.processor, {step.yardstick.work for step in side.stream.steps if step.yardstick}


def measure_drift(a: Analysis, b: Analysis, given: float | None) -> Drift:
    """Measure the drift. `given` is the most that the user expects beyond what can be measured."""
    pace_a = pace_of(a)
    pace_b = pace_of(b)
    if pace_a and pace_b and circumstances(a) == circumstances(b):
        ratio = statistics.fmean(pace_b.values()) / statistics.fmean(pace_a.values())
        doubt = max(1, max(ratio, 1 / ratio) / (1 + TRUSTED_DRIFT))
        return Drift(allowance=doubt * (1 + (given or 0)) - 1, ratio=ratio, pace_a=pace_a, pace_b=pace_b)
    if given is not None:
        return Drift(allowance=given)
    if pace_a and pace_b:
        cause = "A and B differ in their processor, their cores or their fixed work"
    elif pace_a or pace_b:
        cause = f"{'B' if pace_a else 'A'} holds no fixed work"
    else:
        cause = "neither recording holds fixed work"
    return Drift(allowance=ASSUMED_DRIFT, unknown_because=cause)
