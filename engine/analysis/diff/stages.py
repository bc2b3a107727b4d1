"""Judges which stages of a phase got slower or faster."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from llmtop.engine.analysis.diff.diff_format import StageChange
from llmtop.engine.analysis.diff.phases import prompt_mismatch
from llmtop.engine.analysis.diff.sampling import samples
from llmtop.engine.analysis.intervals import Verdict, margin_of_difference, unpaired_ratio
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.analysis.report_format import Phase
from llmtop.engine.analysis.spikes import UNATTRIBUTED, summed_by
from llmtop.engine.analysis.totals import ratio
from llmtop.engine.common.settings import ENOUGH_RUNS
from llmtop.engine.records.stages import Stage

SHARE_ALLOWANCE = 0.02  # by which the shares of identical recordings may differ
SIZEABLE_SHARE = 0.01  # smaller stages are too noisy to say what is typical
LARGE_PART = 0.1  # of a phase's change in time, from which a stage is named for it
SIMILAR_PASSES = 1.25  # the largest ratio of tokens in a pass at which two phases did the same work
TOKENS_FOR_A_MEDIAN = 1024  # this and the next bound the work on a long recording
SAMPLES_FOR_A_SHARE = 256


def shared_partition(*sides: Sequence[Stage]) -> dict[str, str]:
    """Give, for each stage's label, the name of the finest set of parts that no side's fusion cuts across.

    If A fuses q with k, and B fuses k with v, then all of these stages are compared as "q+k+v".
    """
    parts_by_label = {}
    for stages in sides:
        for stage in stages:
            prefix = stage.label.removesuffix(stage.name)
            parts_by_label[stage.label] = [prefix + part for part in stage.parts or [stage.name]]

    set_of_part: dict[str, list[str]] = {}
    for parts in parts_by_label.values():
        members = [member for part in parts for member in set_of_part.get(part, [part])]
        joined = list(dict.fromkeys(members))
        set_of_part |= dict.fromkeys(joined, joined)

    label_of_set = {frozenset(parts): label for label, parts in parts_by_label.items()}
    partition = {}
    for label, parts in parts_by_label.items():
        joined = set_of_part[parts[0]]
        partition[label] = label_of_set.get(frozenset(joined)) or "+".join(joined)
    return partition


def median_ms(side: Analysis, phase: str, partition: dict[str, str]) -> dict[str, np.ndarray]:
    """Give each stage's median time in each sample. A median ignores the tokens that lost a time slice."""
    stages = side.header.stages
    keys = [partition[stage.label] for stage in stages]
    pieces = samples(side.totals[phase].steps, phase)
    sums = []
    for piece in pieces[:: len(pieces) // SAMPLES_FOR_A_SHARE + 1]:
        sums.append(summed_by(keys, stages, piece[:: len(piece) // TOKENS_FOR_A_MEDIAN + 1]))
    names = dict.fromkeys([*keys, UNATTRIBUTED])
    return {name: np.array([max(0, np.median(piece[name])) for piece in sums]) for name in names}


def share_interval(shares_a: np.ndarray, shares_b: np.ndarray) -> tuple[float, float] | None:
    """Give the interval of the change in a stage's share. Drift slows all stages alike, so it needs no room here."""
    margin = margin_of_difference(shares_a.tolist(), shares_b.tolist()) + SHARE_ALLOWANCE
    if math.isinf(margin):
        return None
    moved = float(shares_b.mean() - shares_a.mean())
    return moved - margin, moved + margin


def measure_stages(a: Analysis, b: Analysis, phase: str, drift: float) -> list[StageChange]:
    """Give the figures of each stage that ran on either side. Their verdicts are still open."""
    partition = shared_partition(a.header.stages, b.header.stages)
    ms_a = median_ms(a, phase, partition)
    ms_b = median_ms(b, phase, partition)
    step_a, step_b = (np.maximum(sum(ms.values()), 1e-9) for ms in (ms_a, ms_b))  # never 0, since they divide
    changes = []
    for name in ms_a | ms_b:
        before = ms_a.get(name, np.zeros_like(step_a))
        after = ms_b.get(name, np.zeros_like(step_b))
        if not before.any() and not after.any():
            continue
        always_ran = before.all() and after.all()
        changes.append(
            StageChange(
                name=name,
                phase=phase,
                a_ms=float(before.mean()) or None,
                b_ms=float(after.mean()) or None,
                ratio=ratio(after.mean(), before.mean()),
                interval=unpaired_ratio(before.tolist(), after.tolist(), drift).interval if always_ran else None,
                a_share=float((before / step_a).mean()),
                b_share=float((after / step_b).mean()),
                share_interval=share_interval(before / step_a, after / step_b),
                verdict="inconclusive",
            )
        )
    return changes


def typical_ratio(changes: Sequence[StageChange]) -> float:
    """Give the median ratio of the sizeable stages, which is what drift did to all of them."""
    ratios = [change.ratio for change in changes if change.ratio and change.a_share >= SIZEABLE_SHARE]
    return statistics.median(ratios) if ratios else 1.0


def passive_shift(change: StageChange, typical: float, step_b_ms: float) -> float:
    """Give the change in share that the other stages alone would cause, had this one moved as the typical one did."""
    if not change.a_ms or not change.b_ms:  # A stage that came or went did not merely make room.
        return 0
    return change.a_ms * typical / step_b_ms - change.a_share


def stage_verdict(
    change: StageChange, typical: float, step_b_ms: float, phase_verdict: Verdict, threshold: float
) -> Verdict:
    """Judge a stage by its share. A share also moves when other stages change, so its own time must move too."""
    if change.share_interval is None:
        return "inconclusive"
    low, high = change.share_interval
    own_ratio = change.ratio
    if own_ratio is None:  # the stage is new, or it is gone
        own_ratio = math.inf if change.b_ms else 0

    # When most stages really got faster, one that kept its time is not slower. The reverse holds too.
    slower_than = max(typical, 1) if phase_verdict == "faster" else typical
    faster_than = min(typical, 1) if phase_verdict == "slower" else typical
    # A share that only filled the room that another stage left, or made room for one, is no evidence.
    passive = passive_shift(change, typical, step_b_ms)
    if low > max(0, passive) and own_ratio > slower_than * (1 + threshold):
        return "slower"
    if high < min(0, passive) and own_ratio < faster_than / (1 + threshold):
        return "faster"
    if low > -threshold and high < threshold:
        return "no change"
    return "inconclusive"


def added_ms(change: StageChange) -> float:
    """Give the time that a stage takes more in B than in A."""
    return (change.b_ms or 0) - (change.a_ms or 0)


def explains_phase(change: StageChange, phase_verdict: Verdict, phase_change_ms: float) -> bool:
    """Tell whether a stage holds a large part of its phase's change, by more than scatter and drift.

    Another build can slow all matrix products alike. No share moves then, yet these stages are the answer.
    """
    if change.interval is None or not phase_change_ms:
        return False
    low, high = change.interval
    moved_alike = (phase_verdict == "slower" and low > 1) or (phase_verdict == "faster" and high < 1)
    return moved_alike and added_ms(change) / phase_change_ms >= LARGE_PART


def is_watched(*sides: Analysis) -> bool:
    """Tell whether all sides are recordings of another program than llmtop."""
    return all(side.header.source.kind != "own" for side in sides)


def have_similar_passes(a: Phase, b: Phase) -> bool:
    """Tell whether the passes of two phases hold about as many tokens, so that their times can be compared."""
    smaller, larger = sorted(phase.tokens / phase.passes for phase in (a, b))
    return larger <= SIMILAR_PASSES * smaller


def judges_prefill_stages(a: Analysis, b: Analysis) -> bool:
    """Tell whether both sides have several prompts of a like length. One has only a pass or two, a poor median."""
    has_enough = all(len(samples(side.steps["prefill"], "prefill")) >= ENOUGH_RUNS for side in (a, b))
    return is_watched(a, b) and has_enough and prompt_mismatch(a, b) <= SIMILAR_PASSES


def judge_stages(
    a: Analysis, b: Analysis, phase: str, phase_verdict: Verdict, threshold: float, drift: float
) -> list[StageChange]:
    """Give the stages of a phase with their verdicts. Those that moved most against the others come first."""
    changes = measure_stages(a, b, phase, drift)
    typical = typical_ratio(changes)
    may_explain = is_watched(a, b) and have_similar_passes(a.phases[phase], b.phases[phase])
    phase_change_ms = sum(added_ms(change) for change in changes)
    step_b_ms = sum(change.b_ms or 0 for change in changes)
    for change in changes:
        change.verdict = stage_verdict(change, typical, step_b_ms, phase_verdict, threshold)
        if may_explain and explains_phase(change, phase_verdict, phase_change_ms):
            change.verdict = phase_verdict
    return sorted(changes, key=lambda change: -abs((change.b_ms or 0) / typical - (change.a_ms or 0)))


def has_stage_times(side: Analysis, phase: str) -> bool:
    """Tell whether any pass of a phase was traced."""
    return phase in side.totals and bool(side.totals[phase].steps)
