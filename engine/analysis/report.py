"""From steps to a report."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TypeVar

from engine.analysis.findings import find
from engine.analysis.hotspots import median
from engine.analysis.phases import by_run, describe_phase, undisturbed
from engine.analysis.results import MemoryUse, Phase, Report
from engine.analysis.roofline import roofline
from engine.analysis.spikes import slowest_tokens
from engine.analysis.totals import Totals, ratio
from engine.records.header import Header
from engine.records.recording import Recording
from engine.records.steps import SETUP_PHASES, Step, of_phase

T = TypeVar("T")


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def seconds(steps: Sequence[Step]) -> float | None:
    return sum(step.wall_ns for step in steps) / 1e9 or None


def real_time_factor(steps: Sequence[Step]) -> float | None:
    return ratio(seconds(steps), sum(step.audio_s or 0 for step in steps))


def time_to_first_token(header: Header, runs: list[list[Step]]) -> float | None:
    """The mean over runs of all that comes before the first token is sampled, and of sampling it."""
    clean: list[int] = []
    traced: list[int] = []
    for run in runs:
        lead = list(takewhile(lambda step: step.phase != "decode", run))
        if lead and len(lead) < len(run):
            slowed = not header.engine.tracing_is_free and any(step.stage_ns is not None for step in lead)
            (traced if slowed else clean).append(sum(step.wall_ns for step in lead) + run[len(lead)].sample_ns)
    return statistics.fmean(clean or traced) / 1e6 if clean or traced else None


def overhead_share(header: Header, decode: Sequence[Step]) -> float | None:
    """Of a traced step: its measured clock reads, or where tracing is dear, its excess over the other steps."""
    traced = [step.wall_ns for step in decode if step.stage_ns is not None]
    if header.engine.tracing_is_free:
        return ratio((header.engine.timer_ns or 0) * len(traced), sum(traced))
    untraced = [step.wall_ns for step in decode if step.stage_ns is None]
    return 1 - median(untraced) / median(traced) if traced and untraced else None


def memory_use(header: Header, steps: Sequence[Step], measured: Sequence[Step]) -> MemoryUse:
    def last(readings: Sequence[object], name: str) -> float | None:
        values = (getattr(reading, name) for reading in reversed(readings))
        return next((value / 1e6 for value in values if value is not None), None)

    def total(name: str) -> int | None:
        counts = present(getattr(step.counters, name, None) for step in measured)
        return sum(counts) if counts else None

    counters = present(step.counters for step in steps)
    surroundings = present(step.surroundings for step in steps)
    return MemoryUse(
        peak_rss_mb=ratio(max((c.peak_rss or c.rss or 0 for c in counters), default=0), 1e6),
        rss_mb=last(counters, "rss"),
        weights_mapped_mb=header.model.weight_bytes / 1e6,
        weights_resident_mb=last(surroundings, "weights_resident"),
        kv_cache_mb=last(counters, "state_bytes"),
        scratch_mb=last(counters, "scratch_bytes"),
        free_mb=last(surroundings, "free_bytes"),
        minor_faults=total("minor_faults"),
        major_faults=total("major_faults"),
        involuntary_switches=total("involuntary_switches"),
    )


def speed_notes(header: Header, steps: dict[str, list[Step]], report: Report) -> list[str]:
    notes = list(header.engine.notes)
    if delay := header.settings.delay:
        notes.append(f"--delay adds {delay[1]:g} ms to {delay[0]} in every step.")
    if general := sorted({stage.label for stage in header.stages if stage.kernel == "general"}):
        notes.append(
            f"No vector kernel reads the weight type of {', '.join(general)}: these took the slow, general path."
        )
    if not header.engine.tracing_is_free:
        slowed = [name for name, some in steps.items() if some and undisturbed(header, some)[0].stage_ns is not None]
        notes.append(f"Stages come from {report.decode.traced_tokens:,} traced tokens, speeds from the others.")
        notes += [f"Every {name} step was traced, so its speed includes the cost of tracing." for name in slowed]
    return notes


class Analysis:
    """A report, with the totals behind it. The steps must share their settings."""

    def __init__(self, header: Header, steps: Sequence[Step], focus: str = "all") -> None:
        measured = [step for step in steps if step.phase not in SETUP_PHASES]
        names = dict.fromkeys([*(step.phase for step in measured), "prefill", "decode"])
        self.steps = {name: of_phase(measured, name) for name in names}
        self.totals = {name: Totals(header.stages, some) for name, some in self.steps.items()}
        phases = {name: describe_phase(header, some, self.totals[name]) for name, some in self.steps.items()}
        runs, decode = by_run(measured), phases["decode"]
        loads = [s for s in present(step.surroundings for step in measured) if s.others_load is not None]
        audio_s = sum(step.audio_s or 0 for step in measured)
        self.report = Report(
            engine=header.engine.name,
            threads=header.settings.threads,
            model=header.model,
            engine_info=header.engine,
            settings=header.settings,
            machine=header.machine,
            focus=focus,
            runs=len(runs),
            load_s=seconds(of_phase(steps, "load")),
            compile_s=seconds(of_phase(steps, "compile")),
            warmup_s=seconds(of_phase(steps, "warmup")),
            ttft_ms=time_to_first_token(header, runs),
            prefill=phases["prefill"],
            decode=decode,
            other_phases={name: phase for name, phase in phases.items() if name not in ("prefill", "decode")},
            phases={f"{name}_ms": ratio(phase.total_ms, len(runs)) for name, phase in phases.items()},
            stages=decode.stages,
            unattributed_share=decode.unattributed_share,
            overhead_share=overhead_share(header, self.steps["decode"]),
            others_load=median(load.others_load or 0 for load in loads) if loads else None,
            logical_cores=len(loads[-1].core_load) if loads else None,
            memory=memory_use(header, steps, measured),
            roofline=roofline(header, decode, self.totals["decode"]),
            text="".join(step.text for step in runs[-1]) if runs else "",
            audio_s=ratio(audio_s, len(runs)),
            rtf=real_time_factor(measured),
        )
        self.report.notes = speed_notes(header, self.steps, self.report)
        self.report.findings = find(self.report)  # from all stages, whatever the focus
        if focus != "all":
            for name, phase in phases.items():
                narrow_phase(phase, describe_phase(header, self.steps[name], self.totals[name], focus))
            self.report.stages = decode.stages


def narrow_phase(phase: Phase, focused: Phase) -> None:
    phase.stages = focused.stages
    phase.groups = focused.groups
    phase.layers = focused.layers


def main_stretch(recording: Recording) -> tuple[Header, list[Step], list[str]]:
    """Figures from different settings are never mixed: the stretch with the most steps stands for a recording."""
    stretches = list(recording.stretches())
    header, steps = max(reversed(stretches), key=lambda stretch: len(of_phase(stretch[1], "decode")))
    if len(stretches) == 1:
        return header, steps, []
    setup = [] if steps is stretches[0][1] else [step for step in stretches[0][1] if step.phase in SETUP_PHASES]
    left_out = len(recording.steps) - len(steps) - len(setup)
    return (
        header,
        setup + steps,
        [f"The settings changed while recording. {left_out:,} steps with others are left out."],
    )


def build_report(recording: Recording, focus: str = "all", slowest: int = 0) -> Report:
    header, steps, notes = main_stretch(recording)
    analysis = Analysis(header, steps, focus)
    analysis.report.slowest = slowest_tokens(header.stages, analysis.steps["decode"], slowest)
    analysis.report.notes += notes
    return analysis.report
