"""Turns records into a report. `build_report` covers a whole recording, and `Analysis` any stretch of one model."""

import statistics
from bisect import bisect
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.devices import Sample, device_rows
from llmtop.engine.analysis.diagnosis import diagnose
from llmtop.engine.analysis.memory import memory_use
from llmtop.engine.analysis.models import add_polled_speeds, add_requests, count_passes, model_rows
from llmtop.engine.analysis.phases import (
    by_run,
    count_runs,
    describe_phase,
    describe_stamping,
    describe_stepping,
    latency,
    stepping_notes,
    timed_passes,
    undisturbed,
)
from llmtop.engine.analysis.polled import (
    correct_by_counters,
    polled_decode,
    polled_notes,
    polled_prefill,
    polled_roofline,
)
from llmtop.engine.analysis.report_format import Overall, Phase, Report
from llmtop.engine.analysis.roofline import roofline
from llmtop.engine.analysis.serving import serving, steps_for_clients
from llmtop.engine.analysis.spikes import slowest_tokens
from llmtop.engine.analysis.symptoms import is_busy
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.analysis.wording import counted
from llmtop.engine.common.settings import UNKNOWN_ROLE
from llmtop.engine.records.header import Header
from llmtop.engine.records.readings import Reading, SystemLoad
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import GENERATING_PHASES, SETUP_PHASES, Step, not_finite_places, of_phase
from llmtop.engine.records.sums import PassSums

SEVERAL_MODELS = (
    "Speeds and stages are one model's, but requests, load and memory cover all in the table of models. "
    "For one model alone, use llmtop profile RECORDING --served-model NAME, or its id."
)


def seconds(steps: Sequence[Step]) -> float | None:
    """Give the time of some steps together, or None if there are none."""
    return sum(step.wall_ns for step in steps) / 1e9 or None


def real_time_factor(steps: Sequence[Step]) -> float | None:
    """Give the time that some steps took for each second of sound."""
    audio_s = sum(step.audio_s or 0 for step in steps)
    return ratio(seconds(steps), audio_s) if audio_s else None


def time_to_first_token(header: Header, runs: list[list[Step]]) -> float | None:
    """Give the mean over runs of all that comes before the first token is sampled, and of sampling it."""
    clean: list[int] = []
    slowed: list[int] = []  # by tracing
    for run in runs:
        lead = list(takewhile(lambda step: step.phase != "decode", run))
        if not lead or len(lead) == len(run):
            continue
        ns = sum(step.wall_ns for step in lead) + run[len(lead)].sample_ns
        if header.engine.tracing_is_free or all(step.stage_ns is None for step in lead):
            clean.append(ns)
        else:
            slowed.append(ns)
    return statistics.fmean(clean or slowed) / 1e6 if clean or slowed else None


def overhead_share(header: Header, decode: Sequence[Step]) -> float | None:
    """Give tracing's share of a traced step: its clock reads, or where it is expensive, its excess over the others."""
    traced = [step.wall_ns for step in decode if step.stage_ns is not None]
    if header.engine.tracing_is_free:
        return ratio((header.engine.timer_ns or 0) * len(traced), sum(traced))
    untraced = [step.wall_ns for step in decode if step.stage_ns is None]
    return 1 - statistics.median(untraced) / statistics.median(traced) if traced and untraced else None


def speed_notes(header: Header, steps: dict[str, list[Step]], report: Report) -> list[str]:
    """Say what a reader must know to trust the speeds."""
    notes = [*header.engine.notes, *stepping_notes(steps)]
    if header.settings.delay:
        stage, ms = header.settings.delay
        notes.append(f"--delay adds {ms:g} ms to {stage} in every step.")
    if general := sorted({stage.label for stage in header.stages if stage.kernel == "general"}):
        notes.append(
            f"No vector kernel reads the weight type of {', '.join(general)}: these took the slow, general path."
        )
    if not header.engine.tracing_is_free:
        slowed = [
            name
            for name, some in steps.items()
            if some and all(step.stage_ns is not None for step in undisturbed(header, some))
        ]
        notes.append(
            f"Stages come from {counted(report.decode.traced_tokens, 'traced token')}, speeds from the others."
        )
        notes += [f"Every {name} step was traced, so its speed includes the cost of tracing." for name in slowed]
    if report.passes.dropped:
        outcome = "was dropped, and is" if report.passes.dropped == 1 else "were dropped, and are"
        passes = counted(report.passes.total, "pass", "passes")
        notes.append(f"{report.passes.dropped:,} of {passes} {outcome} in no figure.")
    return notes


class Analysis:
    """A report on one model, with the totals behind it.

    `steps` are that model's, and must share their settings. `stream` holds all records of the same time: the other
    models' steps, the requests, the readings and the sums of earlier passes. `is_brief` is passed to `describe_phase`.
    """

    def __init__(
        self,
        header: Header,
        steps: Sequence[Step],
        focus: str = "all",
        stream: Recording | None = None,
        *,
        model: int | None = None,
        is_brief: bool = False,
    ) -> None:
        self.header = header
        self.stream = stream or Recording(header, list(steps))
        self.measured = [step for step in steps if step.phase not in SETUP_PHASES]
        if model is None:
            model = steps[0].model if steps else self.stream.main_model()
        self.model_id = model
        earlier = [
            sums
            for sums in self.stream.earlier.passes
            if sums.model == self.model_id and sums.settings == header.settings
        ]
        names = dict.fromkeys([*(step.phase for step in self.measured), *(sums.phase for sums in earlier)])
        names |= dict.fromkeys(["prefill", "decode"])
        self.steps = {name: of_phase(self.measured, name) for name in names}
        self.earlier = {name: [sums for sums in earlier if sums.phase == name] for name in names}
        self.totals = {name: Totals(header.stages, self.steps[name], self.earlier[name]) for name in names}
        self.phases = {name: self.describe_phase(name, is_brief=is_brief) for name in names}
        self.is_polled = "steps" not in header.provides
        self.polls: list[Reading] = []  # the readings of this model, if it was polled
        if self.is_polled:
            self.polls = [reading for reading in self.stream.readings if self.is_this_model(reading.model)]
            self.phases = {"prefill": polled_prefill(self.polls), "decode": polled_decode(self.polls)}
        self.report = self.describe(steps, focus)
        self.report.notes = speed_notes(header, self.steps, self.report) + polled_notes(header, self.polls)
        diagnose(self.report, self.stream, self.measured)  # from all stages, whatever the focus
        if focus != "all" and not self.is_polled:
            self.narrow_to(focus)

    @property
    def main_phase(self) -> str:
        """The phase that stands for a token: decode, unless every generated token shared its pass with a prompt."""
        return "mixed" if "mixed" in self.phases and not self.phases["decode"].passes else "decode"

    def describe_phase(self, name: str, focus: str = "all", *, is_brief: bool = False) -> Phase:
        steps, totals = self.steps[name], self.totals[name]
        return describe_phase(self.header, steps, totals, focus, earlier=self.earlier[name], is_brief=is_brief)

    def is_this_model(self, model: int | None) -> bool:
        """Tell whether a reading's id stands for this model. One that was loaded again from its file is the same."""
        if model in (None, self.model_id):
            return True
        return self.stream.header_of(model or 0).model.path == self.header.model.path != ""

    def describe(self, steps: Sequence[Step], focus: str) -> Report:
        """Put the report's figures together. Its notes and findings are drawn from them afterwards."""
        header = self.header
        readings = self.stream.readings
        runs = by_run(self.measured)
        setup = [step for step in steps if step.phase in SETUP_PHASES]
        main = self.phases[self.main_phase]
        loads = self.system_loads()
        served = serving(self.stream)
        generated_tokens = sum(phase.generated_tokens for phase in self.phases.values())
        not_finite = not_finite_places(self.stream.steps)
        loaded = next((each for each in self.stream.models if each.id == self.model_id), None)
        if self.is_polled:
            correct_by_counters(served, readings)
            roof = polled_roofline(header, main)
        else:
            roof = roofline(header, self.phases["decode"], self.totals["decode"])
        span_counts = [step.span_count for step in self.measured]
        span_counts += [sums.most_spans for some in self.earlier.values() for sums in some]
        source = header.source
        if source.kind == "own":
            run_count = len(runs)
            ttft_ms = time_to_first_token(header, runs)
        else:
            source = replace(source, version=source.version or header.engine.version or None)
            summed = self.stream.earlier.requests.get(self.model_id)
            run_count = count_runs(self.measured) + (summed.requests if summed else 0)
            ttft_ms = served.ttft_ms.mean
        return Report(
            source=source,
            engine=header.engine.name,
            threads=header.settings.threads,
            model=header.model,
            engine_info=header.engine,
            settings=header.settings,
            machine=header.machine,
            focus=focus,
            runs=run_count,
            load_s=seconds(of_phase(setup, "load")),
            compile_s=seconds(of_phase(setup, "compile")),
            warmup_s=seconds(of_phase(setup, "warmup")),
            ttft_ms=ttft_ms,
            prefill=self.phases["prefill"],
            decode=self.phases["decode"],
            other_phases={name: phase for name, phase in self.phases.items() if name not in ("prefill", "decode")},
            phases={f"{name}_ms": ratio(phase.total_ms, run_count) for name, phase in self.phases.items()},
            stages=main.stages,
            unattributed_share=main.unattributed_share,
            overhead_share=overhead_share(header, self.steps["decode"]),
            others_load=statistics.median(load.others_load or 0 for load in loads) if loads else None,
            logical_cores=len(loads[-1].core_load) if loads else None,
            memory=memory_use(header, steps, readings),
            roofline=roof,
            text="".join(step.text for step in runs[-1]) if runs else "",
            audio_s=ratio(sum(step.audio_s or 0 for step in self.measured), len(runs)),
            rtf=real_time_factor(self.measured),
            models=model_rows(self.stream),
            passes=count_passes(self.stream),
            devices=device_rows(self.totals[self.main_phase], header.placements, self.sensed(), generated_tokens),
            serving=served,
            stepping=describe_stepping(self.measured),
            stamping=describe_stamping(self.measured),
            flags=loaded.flags if loaded else {},
            spellings=loaded.spellings if loaded else (),
            most_requests_in_a_pass=max(span_counts, default=0),
            not_finite=not_finite[0] if not_finite else None,
            not_finite_steps=len(not_finite),
        )

    def system_loads(self) -> list[SystemLoad]:
        """Gather the samples that tell how busy other processes kept the machine."""
        samples = [step.surroundings for step in self.measured]
        samples += [reading.system for reading in self.stream.readings]
        return [sample for sample in samples if sample and sample.others_load is not None]

    def sensed(self) -> list[Sample]:
        """Gather what the devices' sensors said, in this model's steps and in the readings of its process."""
        loads = [step.surroundings for step in self.measured if step.surroundings]
        samples = [Sample(counters, is_busy=True) for load in loads for counters in load.devices]
        if not self.stream.readings:
            return samples
        ends = sorted(step.at_ns for step in self.measured)
        for reading in self.stream.readings:
            if reading.devices and self.is_this_model(reading.model):
                has_steps = bisect(ends, reading.at_ns) > bisect(ends, reading.at_ns - reading.since_ns)
                is_among_steps = bool(ends) and ends[0] <= reading.at_ns <= ends[-1]
                is_among_steps = is_among_steps or any(self.earlier.values())
                has_worked = has_steps or (is_busy(reading) and (self.is_polled or is_among_steps))
                samples += [Sample(counters, has_worked) for counters in reading.devices]
        return samples

    def narrow_to(self, focus: str) -> None:
        """Keep only the rows that are in the focus."""
        for name, phase in self.phases.items():
            focused = self.describe_phase(name, focus)
            phase.stages = focused.stages
            phase.groups = focused.groups
            phase.layers = focused.layers
        self.report.stages = self.phases[self.main_phase].stages


class Stretch(NamedTuple):
    """Steps of one model that share their settings, and what to say of those that were left out."""

    header: Header
    steps: list[Step]
    notes: list[str]


def stretches_of(recording: Recording, model: int) -> list[Stretch]:
    """List a model's stretches in the order of time. One whose passes are all summed up has no steps."""
    stretches = [Stretch(header, steps, notes=[]) for header, steps in recording.stretches(model)]
    for sums in recording.earlier.passes:
        if sums.model == model and all(sums.settings != each.header.settings for each in stretches):
            header = replace(stretches[0].header, settings=sums.settings, peaks=sums.peaks)
            stretches.insert(0, Stretch(header, [], notes=[]))
    return stretches


def main_stretch(recording: Recording, model: int | None = None) -> Stretch:
    """Figures from different settings are never mixed: the stretch with the most tokens stands for a model."""
    if model is None:
        model = recording.main_model()
    stretches = stretches_of(recording, model)
    if len(stretches) == 1:
        return stretches[0]
    earlier = [sums for sums in recording.earlier.passes if sums.model == model]

    def generating_passes(stretch: Stretch) -> int:
        alike = [sums for sums in earlier if sums.settings == stretch.header.settings]
        summed = sum(sums.passes for sums in alike if sums.phase in GENERATING_PHASES)
        return summed + len([step for step in stretch.steps if step.generates])

    header, steps, _ = max(reversed(stretches), key=generating_passes)  # The latest wins a tie.
    first_steps = stretches[0].steps
    if steps is not first_steps:
        steps = [step for step in first_steps if step.phase in SETUP_PHASES] + steps
    left_out = sum(len(each.steps) for each in stretches) - len(steps)
    left_out += sum(sums.passes for sums in earlier if sums.settings != header.settings)
    others = counted(left_out, "step with others is", "steps with others are")
    note = f"The settings changed while recording. {others} left out."
    return Stretch(header, steps, [note])


def overall(recording: Recording, report: Report) -> Overall:
    """Give the speeds and the time between tokens of all main models, whatever their settings."""
    if "steps" not in recording.header.provides:
        readings = recording.readings
        return Overall(decode_tok_s=polled_decode(readings).tok_s, prefill_tok_s=polled_prefill(readings).tok_s)
    helpers = {loaded.id for loaded in recording.models if loaded.role != "main"}
    all_steps = steps_for_clients(recording)
    speeds = {}
    timed_steps = {}
    for phase in ("decode", "prefill"):
        earlier = [sums for sums in recording.earlier.passes if sums.phase == phase and sums.model not in helpers]
        timed_steps[phase], timed_earlier = timed_passes(recording.header, of_phase(all_steps, phase), earlier)
        timed: list[Step | PassSums] = [*timed_steps[phase], *timed_earlier]
        speeds[phase] = ratio(sum(each.tokens for each in timed), sum(each.wall_ns for each in timed), 1e9)
    itl_ms = report.serving.itl_ms
    if recording.header.source.kind == "own":  # Its decode passes follow each other without a gap.
        itl_ms = latency(step.wall_ns / 1e6 for step in timed_steps["decode"])
    return Overall(decode_tok_s=speeds["decode"], prefill_tok_s=speeds["prefill"], itl_ms=itl_ms)


def complete_model_rows(analysis: Analysis, focus: str) -> None:
    """Give each model of a report its requests, its speeds and its stages."""
    recording = analysis.stream
    rows = analysis.report.models
    add_requests(rows, recording)
    for row in rows:
        if analysis.is_polled and len(rows) > 1:
            row.is_described = analysis.is_this_model(row.id)
            add_polled_speeds(row, recording.readings)
            continue
        row.is_described = row.id == analysis.model_id
        if row.is_described:
            report = analysis.report
        else:
            other = main_stretch(recording, row.id)
            alone = Recording(other.header, other.steps, earlier=recording.earlier)
            report = Analysis(other.header, other.steps, focus, alone, model=row.id).report
        row.stages = report.stages
        row.prefill_tok_s = report.prefill.tok_s
        row.decode_tok_s = report.decode.tok_s


def model_to_describe(recording: Recording) -> int:
    """Give the main model. Of graphs that llmtop cannot read, it is the one that took the most time."""
    if recording.models and all(loaded.role == UNKNOWN_ROLE for loaded in recording.models):
        return max(model_rows(recording), key=lambda row: row.total_ms).id
    return recording.main_model()


def build_report(recording: Recording, focus: str = "all", slowest: int = 0) -> Report:
    """Report on a whole recording, and list its `slowest` tokens."""
    main_model = model_to_describe(recording)
    header, steps, notes = main_stretch(recording, main_model)
    analysis = Analysis(header, steps, focus, recording, model=main_model)
    report = analysis.report
    if slowest:
        report.slowest = slowest_tokens(header.stages, [step for step in steps if step.generates], slowest)
    report.notes += notes
    if report.has_several_models:
        report.notes.append(SEVERAL_MODELS)
    report.overall = overall(recording, report)
    complete_model_rows(analysis, focus)
    return report
