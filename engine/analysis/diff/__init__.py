"""What changed between two recordings, and whether it is more than noise.

B fails if any phase or any stage is slower, and passes if a slowdown is ruled out in every phase. Otherwise the outcome
is undecided. Each rule is one function:

    drift.measure_drift      compares the fixed work that was timed between the runs
    sampling.samples         cuts a phase into the pieces whose scatter gives the interval
    phases.judge_phase       compares the time for a token in one phase, relative to the fixed work
    phases.is_gross_change   decides a phase that has too few samples for a useful interval
    phases.is_cleared        rules out a slowdown of a phase
    waits.judge_wait         compares the wait of a request, where both sides are servers
    stages.share_interval    compares a stage's share of the median step
    stages.stage_verdict     blames a stage only if its own time moved too
    stages.explains_phase    also names the stages that hold most of a watched program's change

For example, a token of A takes 10 ms, of which 2 ms are in `attn_q`. In B that stage takes 3 ms, so a token takes 11.
The runs scatter enough for a margin of 2%, and the threshold is 5%.

    decode    If the fixed work took 1.02 times as long in B, the ratio is 1.10 ÷ 1.02 = 1.08. Its interval of 1.06 to
              1.10 excludes 1, so the verdict is "slower". Without fixed work, a drift of 20% is assumed. The interval
              is then 0.90 to 1.35, and the verdict "inconclusive".
    attn_q    Its share rose from 20% to 27.3%, which is more than the scatter and the allowance of 2 points. Its time
              grew 1.5 times while the typical stage's did not grow. It is "slower", whatever the drift.
"""

from typing import NamedTuple

from llmtop.engine.analysis.diff.diff_format import Diff, Difference, Outcome, PhaseChange, StageChange
from llmtop.engine.analysis.diff.drift import Drift, measure_drift
from llmtop.engine.analysis.diff.phases import is_cleared, judge_phase, main_phase, prompt_mismatch
from llmtop.engine.analysis.diff.sampling import (
    Times,
    real_time_factors,
    samples,
    times_of_polls,
    times_of_requests,
    times_of_steps,
)
from llmtop.engine.analysis.diff.setup import differences, figures, models_left_out, unequal_work
from llmtop.engine.analysis.diff.stages import (
    has_stage_times,
    have_similar_passes,
    is_watched,
    judge_stages,
    judges_prefill_stages,
    shared_partition,
)
from llmtop.engine.analysis.diff.waits import judge_wait
from llmtop.engine.analysis.report import Analysis, main_stretch
from llmtop.engine.analysis.totals import ratio
from llmtop.engine.common.settings import ENOUGH_RUNS
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import not_finite_places

__all__ = ["Diff", "Difference", "StageChange", "compare", "samples", "shared_partition"]


def analyse(recording: Recording) -> Analysis:
    """Give the analysis of a recording's main model."""
    stretch = main_stretch(recording, recording.main_model())
    return Analysis(stretch.header, stretch.steps, stream=recording)


class Timings(NamedTuple):
    """The samples of both sides, and what limits their comparison."""

    a: Times
    b: Times
    has_passes: bool  # whether both sides' passes were timed or polled
    notes: list[str]


def choose_timings(a: Analysis, b: Analysis, drift: Drift) -> Timings:
    """Take the times of passes, or else of polls. If a side has neither, take both sides' requests."""
    times_a = times_of_steps(a, drift.pace_a) or times_of_polls(a)
    times_b = times_of_steps(b, drift.pace_b) or times_of_polls(b)
    if times_a and times_b:
        notes = []
        if a.is_polled or b.is_polled:
            notes.append("A polled server's decode speed is summed over its slots, so both sides need the same load.")
        return Timings(times_a, times_b, has_passes=True, notes=notes)

    requests_a = times_of_requests(a.stream)
    requests_b = times_of_requests(b.stream)
    if requests_a and requests_b:
        note = "A recording has no passes, so requests were compared. Their prefill includes the time in a queue."
        return Timings(requests_a, requests_b, has_passes=False, notes=[note])
    return Timings(times_a, times_b, has_passes=False, notes=[])


def judge_total(a: Analysis, b: Analysis, timings: Timings, main: str, threshold: float, drift: Drift) -> PhaseChange:
    """Judge the figure that leads the comparison: the time for a second of speech, or for a token of `main`."""
    if a.report.rtf and b.report.rtf:
        factors_a = real_time_factors(a, drift.pace_a)
        factors_b = real_time_factors(b, drift.pace_b)
        return judge_phase("transcription", factors_a, factors_b, threshold, drift.allowance)
    # With no drift to take out, the total agrees with the reported speeds, which weigh each sample by its tokens.
    estimate = ratio(a.phases[main].tok_s, b.phases[main].tok_s) if timings.has_passes and not drift.ratio else None
    mismatch = prompt_mismatch(a, b) if main == "prefill" else 1
    return judge_phase(
        main, timings.a[main], timings.b[main], threshold, drift.allowance, estimate=estimate, mismatch=mismatch
    )


def has_other_passes(a: Analysis, b: Analysis, name: str) -> bool:
    """Tell whether the passes of a phase differ in size. Then the time of a token says little of the engine."""
    first, second = a.phases.get(name), b.phases.get(name)
    return bool(first and second and first.passes and second.passes and not have_similar_passes(first, second))


def outcome_of(
    phases: list[PhaseChange], threshold: float, drift: Drift, unmatched: list[str], *, regressed: bool
) -> Outcome:
    """Decide the gate. It never passes on an assumption about the machine, or about a phase that one side lacks."""
    if regressed:
        return "failed"
    if drift.unknown_because or unmatched or not all(is_cleared(phase, threshold) for phase in phases):
        return "undecided"
    return "passed"


def compare(first: Recording, second: Recording, threshold: float, given_drift: float | None = None) -> Diff:
    """Compare the main models of two recordings. `threshold` and `given_drift` are shares, such as 0.05."""
    a = analyse(first)
    b = analyse(second)
    drift = measure_drift(a, b, given_drift)
    timings = choose_timings(a, b, drift)
    notes = models_left_out(a.report, b.report) + unequal_work(a, b) + timings.notes
    if drift.unknown_because:
        notes.append(f"The machine's drift was not measured: {drift.unknown_because}.")
    main = main_phase(a, b, timings.a, timings.b)

    phases = {}
    unmatched = []
    for name in timings.a | timings.b:
        if name in timings.a and name in timings.b:
            mismatch = prompt_mismatch(a, b) if name == "prefill" else 1
            phases[name] = judge_phase(
                name, timings.a[name], timings.b[name], threshold, drift.allowance, mismatch=mismatch
            )
        else:
            unmatched.append(name)
            notes.append(f"Only {'A' if name in timings.a else 'B'} has the phase {name}, so it was not compared.")

    wait = judge_wait(a, b, threshold, drift.allowance)
    incomparable = [name for name in phases if wait and has_other_passes(a, b, name)]  # The wait stands for these.
    stages = []
    for name, phase in phases.items():
        if name in incomparable:
            phase.verdict = "inconclusive"
            continue
        if name == "prefill" and main != "prefill" and not judges_prefill_stages(a, b):
            if is_watched(a, b) and timings.has_passes:
                notes.append(f"The stages of prefill need {ENOUGH_RUNS} prompts of a like length on each side.")
            continue
        if has_stage_times(a, name) and has_stage_times(b, name):
            stages += judge_stages(a, b, name, phase.verdict, threshold, drift.whole)
    stages.sort(key=lambda change: change.verdict not in ("slower", "faster"))
    if not stages:
        notes.append("A recording has no stage times, so only whole phases were compared.")

    total = judge_total(a, b, timings, main, threshold, drift)
    if total.name in incomparable:
        total.verdict = "inconclusive"
    phases.pop(total.name, None)  # The total is not listed twice.
    to_clear = [total, *phases.values()]
    if wait:
        phases["wait"] = wait[0]
    phase_changes = [total, *phases.values()]

    verdicts = [phase.verdict for phase in phase_changes] + [stage.verdict for stage in stages]
    not_finite = [name for name, side in (("A", first), ("B", second)) if not_finite_places(side.steps)]
    regressed = "slower" in verdicts or bool(not_finite)
    return Diff(
        verdict=total.verdict,
        ratio=total.ratio,
        interval=total.interval,
        smallest_detectable_change=total.smallest_detectable_change,
        threshold=threshold,
        drift=drift.allowance,
        measured_drift=drift.ratio,
        is_drift_known=drift.unknown_because is None,
        engines=(a.report.engine, b.report.engine),
        models=(a.report.model.short_name, b.report.model.short_name),
        differences=differences(a.report, b.report),
        figures=figures(a.report, b.report),
        stages=stages,
        phases={name: phase.verdict for name, phase in phases.items()},
        regressed=regressed,
        outcome=outcome_of(to_clear, threshold, drift, unmatched, regressed=regressed),
        unmatched_phases=unmatched,
        not_finite=not_finite,
        phase_changes=phase_changes,
        notes=notes,
        wait=wait[1] if wait else None,
    )
