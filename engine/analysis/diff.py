"""What changed between two recordings, and whether it is more than noise.

B has regressed if any phase or any stage is slower. Each rule is one function:

    samples            cuts a phase into the pieces whose scatter gives the interval
    judge_phase        compares the time for a token in one phase
    is_gross_change    decides a phase that has too few samples for a useful interval
    share_interval     compares a stage's share of the median step
    stage_verdict      blames a stage only if its own time moved too
    explains_phase     also names the stages that hold most of a watched program's change

For example, a token of A takes 10 ms, of which 2 ms are in `attn_q`. In B that stage takes 3 ms, so a token takes 11.
The runs scatter enough for a margin of 2%, the threshold is 5%, and the drift is 20%.

    decode    The ratio is 1.10. Margin and drift give 1.02 × 1.20 = 1.224, so the interval is 0.90 to 1.35. It holds 1,
              so the verdict is "inconclusive", and the smallest change that could be seen is 22%. With no drift the
              interval is 1.08 to 1.12, and the verdict is "slower".
    attn_q    Its share rose from 20% to 27.3%, which is more than the scatter and the allowance of 2 points. Its time
              grew 1.5 times while the typical stage's did not grow. It is "slower", whatever the drift.
"""

import math
import statistics
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from msgspec import Struct

from engine.analysis.intervals import TimeRatio, Verdict, margin_of_difference, unpaired_ratio
from engine.analysis.phases import by_run, count_runs, shares_passes, undisturbed
from engine.analysis.polled import polled_decode
from engine.analysis.report import Analysis, main_stretch, real_time_factor
from engine.analysis.results import Phase, Report
from engine.analysis.spikes import UNATTRIBUTED, summed_by
from engine.analysis.totals import ratio
from engine.errors import InputError
from engine.records.recording import Recording
from engine.records.stages import Stage
from engine.records.steps import Step, not_finite_places

ENOUGH_RUNS = 5
PIECES = 8  # into which the tokens are cut when there are too few runs
GROSS_RATIO = 3  # of times; drift and a cold cache stay well below it
SHARE_ALLOWANCE = 0.02  # by which the shares of identical recordings may differ
SIZEABLE_SHARE = 0.01  # smaller stages are too noisy to say what is typical
LARGE_PART = 0.1  # of a phase's change in time, from which a stage is named for it
SIMILAR_PASSES = 1.25  # the largest ratio of tokens in a pass at which two phases did the same work
TOKENS_FOR_A_MEDIAN = 1024  # this and the next bound the work on a long recording
SAMPLES_FOR_A_SHARE = 256
GENERATING_PHASES = ("decode", "mixed")
COMPARED = (
    "source.program",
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
    """A part of the setup in which the recordings differ."""

    name: str
    a: str
    b: str


class Figure(Struct):
    """One figure of the report, in both recordings."""

    name: str
    a: float | None
    b: float | None


class PhaseChange(Struct, kw_only=True):
    """How the time of one phase changed. Ratios are B's time ÷ A's."""

    name: str
    ratio: float
    interval: tuple[float, float] | None
    smallest_detectable_change: float
    verdict: Verdict


class StageChange(Struct, kw_only=True):
    """How one stage of a phase's median step changed. Ratios are B's time ÷ A's."""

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
    """The comparison of two recordings. The first four fields describe the total, which is `phase_changes[0]`."""

    verdict: Verdict
    ratio: float  # B's time ÷ A's, for a token or for a second of speech
    interval: tuple[float, float] | None
    smallest_detectable_change: float | None
    threshold: float
    drift: float
    engines: tuple[str, str]
    differences: list[Difference]
    figures: list[Figure]
    stages: list[StageChange]  # those that explain the change first; see `judges_prefill_stages` for prefill's
    phases: dict[str, Verdict]  # the verdict of each other phase that both have
    regressed: bool  # whether any phase or stage is slower, or a side is not finite
    not_finite: list[str]  # the sides, A or B, whose logits were NaN or infinite
    phase_changes: list[PhaseChange] = []  # the total, and then each other phase
    notes: list[str] = []  # what limits the comparison
    models: tuple[str, str] = ("", "")  # what the user calls each side's model


def analyse(recording: Recording) -> Analysis:
    """Returns the analysis of a recording's main model."""
    stretch = main_stretch(recording, recording.main_model())
    return Analysis(stretch.header, stretch.steps, stream=recording)


def samples(steps: Sequence[Step], phase: str) -> Sequence[Sequence[Step]]:
    """Returns one sample for each run. If runs are few, generated tokens are cut into pieces instead.

    So are passes that requests shared, since those belong to no single run.
    """
    runs = by_run(steps)
    if not shares_passes(steps) and (len(runs) >= ENOUGH_RUNS or phase not in GENERATING_PHASES):
        return runs
    pieces = [steps[len(steps) * piece // PIECES : len(steps) * (piece + 1) // PIECES] for piece in range(PIECES)]
    return [piece for piece in pieces if piece]


def ns_per_token(steps: Sequence[Step]) -> float:
    """Returns the mean time for a token. A phase without tokens, such as encoding sound, counts as one token."""
    return sum(step.wall_ns for step in steps) / max(1, sum(step.tokens for step in steps))


def times_of_steps(side: Analysis) -> dict[str, list[float]]:
    """Returns the time for a token in each sample, by phase."""
    times = {}
    for phase, steps in side.steps.items():
        pieces = samples(undisturbed(side.header, steps), phase)
        times[phase] = [ns for ns in map(ns_per_token, pieces) if ns > 0]
    return {phase: found for phase, found in times.items() if found}


def times_of_polls(side: Analysis) -> dict[str, list[float]]:
    """Returns the time for a token in some pieces of a polled server's work. Polls are too coarse to time prompts."""
    live = [each for each in side.polls if each.server and each.server.progress and each.server.progress.decode_ns]
    working = live or [each for each in side.polls if polled_decode([each]).tok_s]
    pieces = [working[len(working) * piece // PIECES : len(working) * (piece + 1) // PIECES] for piece in range(PIECES)]
    speeds = [polled_decode(piece).tok_s for piece in pieces]
    times = [1e9 / speed for speed in speeds if speed]
    return {"decode": times} if times else {}


def times_of_requests(recording: Recording) -> dict[str, list[float]]:
    """Returns the time for a token in each request, by phase, for a server whose passes were not seen."""
    times: dict[str, list[float]] = {}

    def add(phase: str, start_ns: int | None, end_ns: int | None, tokens: int) -> None:
        if start_ns is not None and end_ns is not None and end_ns > start_ns and tokens > 0:
            times.setdefault(phase, []).append((end_ns - start_ns) / tokens)

    main_model = recording.main_model()
    of_main_model = [request for request in recording.requests if request.model == main_model]
    for request in of_main_model or recording.requests:  # a server may not say which model served a request
        if request.is_polled:  # Its times are those of the polls that saw it.
            continue
        processed = (request.prompt_tokens or 0) - (request.cached_tokens or 0)
        add("prefill", request.arrived_ns, request.first_token_ns, processed)
        add("decode", request.first_token_ns, request.ended_ns, (request.generated_tokens or 0) - 1)
    return times


def real_time_factors(side: Analysis) -> list[float]:
    """Returns the time for a second of sound in each run."""
    factors = map(real_time_factor, by_run(side.measured))
    return [factor for factor in factors if factor]


def main_phase(times_a: dict[str, list[float]], times_b: dict[str, list[float]]) -> str:
    """Returns the phase that stands for the total, or refuses recordings that cannot be compared."""
    sides = {"first": times_a, "second": times_b}
    for name, times in sides.items():
        if not times:
            raise InputError(f"The {name} recording has no timed pass or request. Record it again, under some load.")
    for phase in GENERATING_PHASES:
        if phase in times_a and phase in times_b:
            return phase
    # If only one side generated tokens, a verdict on the prompts alone would hide what became of them.
    generated = any(phase in times_a or phase in times_b for phase in GENERATING_PHASES)
    if not generated and "prefill" in times_a and "prefill" in times_b:
        return "prefill"
    lacking = "second" if "decode" in times_a or not any(map(times_b.get, GENERATING_PHASES)) else "first"
    raise InputError(f"The {lacking} recording has no decoded token. Record both with the same load, such as -n 64.")


def is_gross_change(fast: Sequence[float], slow: Sequence[float], least_ratio: float) -> bool:
    """Says whether even the best of the slow samples is far behind the worst of the fast ones."""
    return min(slow) > least_ratio * max(fast)


def prompt_mismatch(a: Analysis, b: Analysis) -> float:
    """Returns how many times as long one side's prompts are. A token of the shorter ones may cost that much more."""
    length_a, length_b = (ratio(side.phases["prefill"].tokens, count_runs(side.steps["prefill"])) for side in (a, b))
    return max(length_a / length_b, length_b / length_a) if length_a and length_b else 1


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
    """Compares the samples of one phase. `estimate` replaces the ratio of their means."""
    times = unpaired_ratio(a, b, drift)
    if estimate:
        times = TimeRatio(estimate, times.margin)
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
        smallest_detectable_change=min(smallest_by_interval, smallest_gross_change),
        verdict=verdict,
    )


def shared_partition(*sides: Sequence[Stage]) -> dict[str, str]:
    """Returns, for each stage's label, the name of the finest set of parts that no side's fusion cuts across.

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
    """Returns each stage's median time in each sample. A median ignores the tokens that lost a time slice."""
    stages = side.header.stages
    keys = [partition[stage.label] for stage in stages]
    pieces = samples(side.totals[phase].steps, phase)
    sums = []
    for piece in pieces[:: len(pieces) // SAMPLES_FOR_A_SHARE + 1]:
        sums.append(summed_by(keys, stages, piece[:: len(piece) // TOKENS_FOR_A_MEDIAN + 1]))
    names = dict.fromkeys([*keys, UNATTRIBUTED])
    return {name: np.array([max(0, np.median(piece[name])) for piece in sums]) for name in names}


def share_interval(shares_a: np.ndarray, shares_b: np.ndarray) -> tuple[float, float] | None:
    """Returns the interval of the change in a stage's share. Drift slows all stages alike, so it needs no room here."""
    margin = margin_of_difference(shares_a.tolist(), shares_b.tolist()) + SHARE_ALLOWANCE
    if math.isinf(margin):
        return None
    moved = float(shares_b.mean() - shares_a.mean())
    return moved - margin, moved + margin


def measure_stages(a: Analysis, b: Analysis, phase: str, drift: float) -> list[StageChange]:
    """Returns the figures of each stage that ran on either side. Their verdicts are still open."""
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
    """Returns the median ratio of the sizeable stages, which is what drift did to all of them."""
    ratios = [change.ratio for change in changes if change.ratio and change.a_share >= SIZEABLE_SHARE]
    return statistics.median(ratios) if ratios else 1.0


def stage_verdict(change: StageChange, typical: float, phase_verdict: Verdict, threshold: float) -> Verdict:
    """Judges a stage by its share. A share also moves when other stages change, so its own time must move too."""
    if change.share_interval is None:
        return "inconclusive"
    low, high = change.share_interval
    own_ratio = change.ratio
    if own_ratio is None:  # the stage is new, or it is gone
        own_ratio = math.inf if change.b_ms else 0

    # When most stages really got faster, one that kept its time is not slower. The reverse holds too.
    slower_than = max(typical, 1) if phase_verdict == "faster" else typical
    faster_than = min(typical, 1) if phase_verdict == "slower" else typical
    if low > 0 and own_ratio > slower_than * (1 + threshold):
        return "slower"
    if high < 0 and own_ratio < faster_than / (1 + threshold):
        return "faster"
    if low > -threshold and high < threshold:
        return "no change"
    return "inconclusive"


def explains_phase(change: StageChange, phase_verdict: Verdict, phase_change_ms: float) -> bool:
    """Says whether a stage holds a large part of its phase's change, by more than scatter and drift.

    Another build can slow all matrix products alike. No share moves then, yet these stages are the answer.
    """
    if change.interval is None or not phase_change_ms:
        return False
    low, high = change.interval
    moved_alike = (phase_verdict == "slower" and low > 1) or (phase_verdict == "faster" and high < 1)
    return moved_alike and ((change.b_ms or 0) - (change.a_ms or 0)) / phase_change_ms >= LARGE_PART


def is_watched(*sides: Analysis) -> bool:
    """Says whether all sides are recordings of another program than llmtop."""
    return all(side.header.source.kind != "own" for side in sides)


def have_similar_passes(a: Phase, b: Phase) -> bool:
    """Says whether the passes of two phases hold about as many tokens, so that their times can be compared."""
    smaller, larger = sorted(phase.tokens / phase.passes for phase in (a, b))
    return larger <= SIMILAR_PASSES * smaller


def judges_prefill_stages(a: Analysis, b: Analysis) -> bool:
    """A prompt has only a pass or two, which makes a poor median. So it takes several prompts of a like length."""
    has_enough = all(len(samples(side.steps["prefill"], "prefill")) >= ENOUGH_RUNS for side in (a, b))
    return is_watched(a, b) and has_enough and prompt_mismatch(a, b) <= SIMILAR_PASSES


def judge_stages(
    a: Analysis, b: Analysis, phase: str, phase_verdict: Verdict, threshold: float, drift: float
) -> list[StageChange]:
    """Returns the stages of a phase with their verdicts. Those that moved most against the others come first."""
    changes = measure_stages(a, b, phase, drift)
    typical = typical_ratio(changes)
    may_explain = is_watched(a, b) and have_similar_passes(a.phases[phase], b.phases[phase])
    phase_change_ms = sum((change.b_ms or 0) - (change.a_ms or 0) for change in changes)
    for change in changes:
        change.verdict = stage_verdict(change, typical, phase_verdict, threshold)
        if may_explain and explains_phase(change, phase_verdict, phase_change_ms):
            change.verdict = phase_verdict
    return sorted(changes, key=lambda change: -abs((change.b_ms or 0) / typical - (change.a_ms or 0)))


def has_stage_times(side: Analysis, phase: str) -> bool:
    """Says whether any pass of a phase was traced."""
    return phase in side.totals and bool(side.totals[phase].steps)


def differences(a: Report, b: Report) -> list[Difference]:
    """Returns the parts of the setup that differ."""
    found = []
    for name in COMPARED:
        value_a, value_b = map(attrgetter(name), (a, b))
        is_unseen = "server" in (a.source.kind, b.source.kind) and None in (value_a, value_b)
        if value_a != value_b and not is_unseen:
            found.append(Difference(name.replace("engine_info", "engine"), str(value_a), str(value_b)))
    for flag in a.flags | b.flags:
        if a.flags.get(flag) != b.flags.get(flag):
            value_a, value_b = (side.flags.get(flag, "not given") or "given" for side in (a, b))
            found.append(Difference(flag, value_a, value_b))
    return found


def unequal_work(a: Analysis, b: Analysis) -> list[str]:
    """Names the phases whose passes differ in size. A token costs less in a larger pass, whatever the engine."""
    notes = []
    for name, phase_a in a.phases.items():
        phase_b = b.phases.get(name)
        if phase_b is None or not phase_a.tokens or not phase_b.tokens or a.is_polled or b.is_polled:
            continue
        size_a = phase_a.tokens / phase_a.passes
        size_b = phase_b.tokens / phase_b.passes
        if not have_similar_passes(phase_a, phase_b):
            notes.append(f"The loads differ: a {name} pass holds {size_a:.1f} tokens in A and {size_b:.1f} in B.")
    return notes


def compare(first: Recording, second: Recording, threshold: float, drift: float) -> Diff:
    """Compares the main models of two recordings. `threshold` and `drift` are shares, such as 0.05."""
    a = analyse(first)
    b = analyse(second)
    notes = unequal_work(a, b)
    times_a = times_of_steps(a) or times_of_polls(a)
    times_b = times_of_steps(b) or times_of_polls(b)
    has_passes = bool(times_a and times_b)
    if has_passes and (a.is_polled or b.is_polled):
        notes.append("A polled server's decode speed is summed over its slots, so both sides need the same load.")
    if not has_passes and times_of_requests(first) and times_of_requests(second):
        times_a = times_of_requests(first)
        times_b = times_of_requests(second)
        notes.append(
            "A recording has no passes, so requests were compared. Their prefill includes the time in a queue."
        )
    main = main_phase(times_a, times_b)

    phases = {}
    for name in times_a | times_b:
        if name in times_a and name in times_b:
            mismatch = prompt_mismatch(a, b) if name == "prefill" else 1
            phases[name] = judge_phase(name, times_a[name], times_b[name], threshold, drift, mismatch=mismatch)
        else:
            notes.append(f"Only {'A' if name in times_a else 'B'} has the phase {name}, so it was not compared.")

    stages = []
    for name, phase in phases.items():
        if name == "prefill" and main != "prefill" and not judges_prefill_stages(a, b):
            if is_watched(a, b) and has_passes:
                notes.append(f"The stages of prefill need {ENOUGH_RUNS} prompts of a like length on each side.")
            continue
        if has_stage_times(a, name) and has_stage_times(b, name):
            stages += judge_stages(a, b, name, phase.verdict, threshold, drift)
    stages.sort(key=lambda change: change.verdict not in ("slower", "faster"))
    if not stages:
        notes.append("A recording has no stage times, so only whole phases were compared.")

    if a.report.rtf and b.report.rtf:
        total = judge_phase("transcription", real_time_factors(a), real_time_factors(b), threshold, drift)
    else:
        # The total agrees with the reported speeds, which weigh each sample by its tokens.
        estimate = ratio(a.phases[main].tok_s, b.phases[main].tok_s) if has_passes else None
        mismatch = prompt_mismatch(a, b) if main == "prefill" else 1
        total = judge_phase(main, times_a[main], times_b[main], threshold, drift, estimate=estimate, mismatch=mismatch)
        del phases[main]
    phase_changes = [total, *phases.values()]

    verdicts = [phase.verdict for phase in phase_changes] + [stage.verdict for stage in stages]
    figures = [Figure(name, *map(attrgetter(name), (a.report, b.report))) for name in FIGURES]
    not_finite = [name for name, side in (("A", first), ("B", second)) if not_finite_places(side.steps)]
    return Diff(
        verdict=total.verdict,
        ratio=total.ratio,
        interval=total.interval,
        smallest_detectable_change=total.smallest_detectable_change,
        threshold=threshold,
        drift=drift,
        engines=(a.report.engine, b.report.engine),
        models=(a.report.model.short_name, b.report.model.short_name),
        differences=differences(a.report, b.report),
        figures=[figure for figure in figures if figure.a or figure.b],
        stages=stages,
        phases={name: phase.verdict for name, phase in phases.items()},
        regressed="slower" in verdicts or bool(not_finite),
        not_finite=not_finite,
        phase_changes=phase_changes,
        notes=notes,
    )
