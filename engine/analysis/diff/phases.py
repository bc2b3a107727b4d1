"""Judges whether a whole phase, such as decode, got slower or faster."""

import math
from collections.abc import Sequence

from llmtop.engine.analysis.diff.diff_format import PhaseChange
from llmtop.engine.analysis.diff.sampling import Times
from llmtop.engine.analysis.intervals import TimeRatio, unpaired_ratio
from llmtop.engine.analysis.phases import count_runs
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.analysis.totals import ratio
from llmtop.engine.analysis.wording import counted
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.steps import GENERATING_PHASES

GROSS_RATIO = 3  # of times; drift and a cold cache stay well below it
LEAST_SAMPLES_TO_THIN = 10
DISTURBED_RATIO = 1.45  # to the first quartile
BOUND_CONFIDENCE = 0.90  # The upper end of such an interval is a bound at 95%, as in a test of equivalence.


def refusal(name: str, side: Analysis, lack: str, remedy: str) -> InputError:
    """Say what a recording lacks. If its requests failed, to record it again would not help."""
    if failed := side.report.serving.failed:
        lack += f", because {counted(failed, 'request')} failed"
        remedy = "`llmtop profile` on it says why, and on the other whether that is mended"
    return InputError(f"The {name} recording has no {lack}. {remedy}.")


def main_phase(a: Analysis, b: Analysis, times_a: Times, times_b: Times) -> str:
    """Give the phase that stands for the total, or refuse recordings that cannot be compared."""
    sides = {"first": a, "second": b}
    for name, times in zip(sides, (times_a, times_b), strict=True):
        if not times:
            raise refusal(name, sides[name], "timed pass or request", "Record it again, under some load")
    for phase in GENERATING_PHASES:
        if phase in times_a and phase in times_b:
            return phase
    # If only one side generated tokens, a verdict on the prompts alone would hide what became of them.
    generated = any(phase in times_a or phase in times_b for phase in GENERATING_PHASES)
    if not generated and "prefill" in times_a and "prefill" in times_b:
        return "prefill"
    lacking = "second" if "decode" in times_a or not any(map(times_b.get, GENERATING_PHASES)) else "first"
    raise refusal(lacking, sides[lacking], "decoded token", "Record both with the same load, such as -n 64")


def is_gross_change(fast: Sequence[float], slow: Sequence[float], least_ratio: float) -> bool:
    """Tell whether even the best of the slow samples is far behind the worst of the fast ones."""
    return min(slow) > least_ratio * max(fast)


def prompt_mismatch(a: Analysis, b: Analysis) -> float:
    """Give how many times as long one side's prompts are. A token of the shorter ones may cost that much more."""
    length_a, length_b = (ratio(side.phases["prefill"].tokens, count_runs(side.steps["prefill"])) for side in (a, b))
    return max(length_a / length_b, length_b / length_a) if length_a and length_b else 1


def without_disturbed(times: Sequence[float]) -> Sequence[float]:
    """Leave out the samples that are far slower than the quick ones. A machine can lose half its speed for a while."""
    if len(times) < LEAST_SAMPLES_TO_THIN:
        return times
    quick = sorted(times)[len(times) // 4]
    return [time for time in times if time <= DISTURBED_RATIO * quick]


def judge_phase(
    name: str,
    a: Sequence[float],
    b: Sequence[float],
    threshold: float,
    drift: float,
    *,
    estimate: float | None = None,
    mismatch: float = 1,
) -> PhaseChange:
    """Compare the samples of one phase. `estimate` replaces the ratio of their means."""
    quiet_a = without_disturbed(a)
    quiet_b = without_disturbed(b)
    times = unpaired_ratio(quiet_a, quiet_b, drift)
    # B's slow runs may be the regression itself, so they count against ruling one out.
    bound = unpaired_ratio(quiet_a, b, drift, BOUND_CONFIDENCE)
    if estimate:
        times = TimeRatio(estimate, times.margin)
        bound = TimeRatio(estimate, bound.margin)
    bounds = bound.interval
    verdict = times.verdict(threshold)

    # One run has no interval, and two have a very wide one. A tenfold slowdown must not pass for that reason.
    gross_ratio = max(GROSS_RATIO * mismatch, 1 + threshold, 1 + drift)
    if is_gross_change(a, b, gross_ratio):
        verdict = "slower"
    elif is_gross_change(b, a, gross_ratio):
        verdict = "faster"

    smallest_gross_change = gross_ratio * max(a) / min(b) * times.ratio - 1
    smallest_by_interval = times.smallest_detectable_change(threshold)
    if smallest_by_interval is None:
        smallest_by_interval = math.inf
    return PhaseChange(
        name=name,
        ratio=times.ratio,
        interval=times.interval,
        most_ratio=bounds[1] if bounds else None,
        smallest_detectable_change=min(smallest_by_interval, smallest_gross_change),
        verdict=verdict,
    )


def is_cleared(phase: PhaseChange, threshold: float) -> bool:
    """Tell whether the samples rule out a slowdown beyond the threshold. To have found none is not enough."""
    return phase.verdict == "faster" or (phase.most_ratio is not None and phase.most_ratio <= 1 + threshold)
