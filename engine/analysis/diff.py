"""What changed between two recordings, and whether it is more than noise."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from engine.analysis.intervals import TimeRatio, Verdict, margin_of_difference, unpaired_ratio
from engine.analysis.phases import by_run, undisturbed
from engine.analysis.report import Analysis, main_stretch, real_time_factor
from engine.analysis.results import Report
from engine.analysis.spikes import UNATTRIBUTED, summed_by
from engine.analysis.totals import ratio
from engine.errors import InputError
from engine.records.header import Header
from engine.records.recording import Recording
from engine.records.stages import Stage
from engine.records.steps import Step

SHARE_ALLOWANCE = 0.02
ENOUGH_RUNS = 5
PIECES = 8  # into which the tokens are cut when there are too few runs
TOKENS_FOR_A_MEDIAN = 1024
COMPARED = (
    "model.name",
    "model.architecture",
    "model.mix",
    "model.parameters",
    "engine_info.title",
    "engine_info.version",
    "threads",
    "settings.context",
    "settings.batch",
    "settings.flash_attention",
    "settings.cache_type",
    "settings.gpu_layers",
    "settings.delay",
    "settings.library",
    "machine.processor",
    "machine.cores",
    "machine.system",
    "decode.first_position",
    "decode.last_position",
    "audio_s",
)
FIGURES = (
    "decode.tok_s",
    "prefill.tok_s",
    "ttft_ms",
    "decode.latency_ms.p50",
    "decode.latency_ms.p99",
    "memory.peak_rss_mb",
    "rtf",
)


class Difference(Struct):
    name: str
    a: str
    b: str


class Figure(Struct):
    name: str
    a: float | None
    b: float | None


class StageChange(Struct, kw_only=True):
    """Of the median step of a phase. Ratios are B's time ÷ A's."""

    name: str
    phase: str
    a_ms: float | None
    b_ms: float | None
    ratio: float | None
    interval: tuple[float, float] | None
    a_share: float
    b_share: float
    share_interval: tuple[float, float] | None  # of the change in share, allowance included
    verdict: Verdict


class Diff(Struct, kw_only=True):
    verdict: Verdict
    ratio: float  # B's time ÷ A's, for a token or for a second of speech
    interval: tuple[float, float] | None
    smallest_detectable_change: float | None
    threshold: float
    drift: float
    engines: tuple[str, str]
    differences: list[Difference]
    figures: list[Figure]
    stages: list[StageChange]  # of each phase but prefill, those that explain the change first
    phases: dict[str, Verdict]  # the total of each other phase that both have
    regressed: bool  # the total, or one of the stages, is slower


class Side(NamedTuple):
    header: Header
    analysis: Analysis

    def times(self, phase: str) -> list[float]:
        steps = undisturbed(self.header, self.analysis.steps[phase])
        return [sum(s.wall_ns for s in some) / max(1, sum(s.tokens for s in some)) for some in samples(steps, phase)]

    def real_time_factors(self) -> list[float]:
        runs = by_run(step for steps in self.analysis.steps.values() for step in steps)
        return list(filter(None, map(real_time_factor, runs)))


def samples(steps: Sequence[Step], phase: str = "decode") -> Sequence[Sequence[Step]]:
    runs = by_run(steps)
    if len(runs) >= ENOUGH_RUNS or phase != "decode":
        return runs
    return [
        some
        for piece in range(PIECES)
        if (some := steps[len(steps) * piece // PIECES : len(steps) * (piece + 1) // PIECES])
    ]


def shared_partition(*sides: Sequence[Stage]) -> dict[str, str]:
    """For each stage's label, the name of the finest set of parts that no side's fusion cuts across."""
    sets: dict[str, dict[str, None]] = {}
    parts_of = {
        s.label: [s.label.removesuffix(s.name) + part for part in s.parts or [s.name]] for side in sides for s in side
    }
    for parts in parts_of.values():
        joined = {other: None for part in parts for other in sets.get(part, [part])}
        sets |= dict.fromkeys(joined, joined)
    fused = {frozenset(parts): label for label, parts in parts_of.items()}
    return {
        label: fused.get(frozenset(sets[parts[0]])) or "+".join(sets[parts[0]]) for label, parts in parts_of.items()
    }


def median_ms(side: Side, phase: str, partition: dict[str, str]) -> dict[str, np.ndarray]:
    """By name, a median for each sample: it is blind to the few tokens in which the system took a core away."""
    keys = [partition[stage.label] for stage in side.header.stages]
    pieces = samples(side.analysis.totals[phase].steps, phase)
    sums = [
        summed_by(keys, side.header.stages, some[:: len(some) // TOKENS_FOR_A_MEDIAN + 1])
        for some in pieces[:: len(pieces) // 256 + 1]
    ]
    return {
        name: np.array([max(0, np.median(some[name])) for some in sums])
        for name in dict.fromkeys([*keys, UNATTRIBUTED])
    }


def stage_changes(a: Side, b: Side, phase: str, total: Verdict, threshold: float, drift: float) -> list[StageChange]:
    if not all(side.analysis.totals[phase].steps for side in (a, b)):
        return []
    partition = shared_partition(a.header.stages, b.header.stages)
    ms_a = median_ms(a, phase, partition)
    ms_b = median_ms(b, phase, partition)
    token_a, token_b = (np.maximum(sum(ms.values()), 1e-9) for ms in (ms_a, ms_b))
    changes = []
    for name in ms_a | ms_b:
        before = ms_a.get(name, 0 * token_a)
        after = ms_b.get(name, 0 * token_b)
        if before.any() or after.any():
            share_a, share_b = before / token_a, after / token_b
            margin = margin_of_difference(share_a.tolist(), share_b.tolist()) + SHARE_ALLOWANCE
            moved = float(share_b.mean() - share_a.mean())
            times = unpaired_ratio(before.tolist(), after.tolist(), drift) if before.all() and after.all() else None
            changes.append(
                StageChange(
                    name=name,
                    phase=phase,
                    a_ms=ratio(before.mean(), 1),
                    b_ms=ratio(after.mean(), 1),
                    ratio=ratio(after.mean(), before.mean()),
                    interval=times.interval if times else None,
                    a_share=float(share_a.mean()),
                    b_share=float(share_b.mean()),
                    share_interval=(moved - margin, moved + margin) if math.isfinite(margin) else None,
                    verdict="inconclusive",
                )
            )
    common = float(np.median([change.ratio for change in changes if change.ratio and change.a_share >= 0.01] or [1]))
    for change in changes:
        change.verdict = stage_verdict(change, common, total, threshold)
    return sorted(
        changes, key=lambda c: (c.verdict not in ("slower", "faster"), -abs((c.b_ms or 0) / common - (c.a_ms or 0)))
    )


def stage_verdict(change: StageChange, common: float, total: Verdict, threshold: float) -> Verdict:
    """A share also moves when other stages change, so the stage must have moved against the common ratio too."""
    low, high = change.share_interval or (-1, 1)
    own = change.ratio or (math.inf if change.b_ms else 0)
    if low > 0 and own > (1 + threshold) * max(common, total == "faster"):
        return "slower"
    if high < 0 and own < min(common, 1 if total == "slower" else math.inf) / (1 + threshold):
        return "faster"
    return "no change" if low > -threshold and high < threshold else "inconclusive"


def differences(a: Report, b: Report) -> list[Difference]:
    pairs = ((name, attrgetter(name)(a), attrgetter(name)(b)) for name in COMPARED)
    return [Difference(name.replace("engine_info", "engine"), str(x), str(y)) for name, x, y in pairs if x != y]


def compare(first: Recording, second: Recording, threshold: float, drift: float) -> Diff:
    a, b = (Side(header, Analysis(header, steps)) for header, steps, _ in map(main_stretch, (first, second)))
    for name, side in (("first", a), ("second", b)):
        if not side.analysis.steps["decode"]:
            raise InputError(f"The {name} recording has no decoded token. Record it again, with -n 64 or more.")
    totals: dict[str, TimeRatio] = {
        phase: unpaired_ratio(a.times(phase), b.times(phase), drift)
        for phase, steps in a.analysis.steps.items()
        if steps and b.analysis.steps.get(phase)
    }
    reports = a.analysis.report, b.analysis.report
    stages = [
        change
        for phase in (phase for phase in totals if phase != "prefill")
        for change in stage_changes(a, b, phase, totals[phase].verdict(threshold), threshold, drift)
    ]
    stages.sort(key=lambda change: change.verdict not in ("slower", "faster"))
    if all(report.rtf for report in reports):
        total = unpaired_ratio(a.real_time_factors(), b.real_time_factors(), drift)
    else:
        total = totals.pop("decode")
        total = total._replace(ratio=ratio(reports[0].decode.tok_s, reports[1].decode.tok_s) or total.ratio)
    figures = [Figure(name, *map(attrgetter(name), reports)) for name in FIGURES]
    return Diff(
        verdict=total.verdict(threshold),
        ratio=total.ratio,
        interval=total.interval,
        smallest_detectable_change=total.smallest_detectable_change(threshold),
        threshold=threshold,
        drift=drift,
        engines=(reports[0].engine, reports[1].engine),
        differences=differences(*reports),
        figures=[figure for figure in figures if figure.a or figure.b],
        stages=stages,
        phases={phase: times.verdict(threshold) for phase, times in totals.items()},
        regressed="slower" in (total.verdict(threshold), *(stage.verdict for stage in stages)),
    )
