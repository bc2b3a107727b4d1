"""A diff as people read it."""

import re
from typing import Any

from msgspec.structs import asdict

from llmtop.engine.analysis.diff.diff_format import Diff, Difference, PhaseChange, StageChange, WaitChange
from llmtop.engine.analysis.diff.phases import is_cleared
from llmtop.engine.analysis.diff.stages import added_ms
from llmtop.engine.analysis.wording import counted, in_seconds
from llmtop.engine.records.names import short_names
from llmtop.engine.records.waits import PARTS
from llmtop.exports.charts import bars, stacked_waits
from llmtop.exports.document import Chart, Document, Facts, Lines, Table
from llmtop.tui.text import figure, number, percent

MAX_BLAMED = 3  # names in the answer for a phase, and on the last line
LEAST_LISTED_SHARE = 0.02  # of a step; a smaller stage is in the table only if it changed
LEAST_PART_CHANGE = 0.05  # of the wait, for a part to be named as a reason
CHANGED = ("slower", "faster")
PHASE_VERDICTS = {
    "slower": "B is slower.",
    "faster": "B is faster.",
    "no change": "There is no change.",
    "inconclusive": "Noise and drift hide whether it changed.",
}
WORDS = {"None": "not set", "True": "on", "False": "off"}
DELAY = re.compile(r"\('(?P<stage>.*)', (?P<ms>[\d.e+-]+)\)")  # as the JSON has it: ('ffn_up', 2.0)
PATH_START = ("/", "~", "./", "../")


def interval(ends: tuple[float, float] | None, scale: float = 1, form: str = ".2f") -> str:
    """Return an interval as text, such as `0.98 to 1.04`."""
    return "n/a" if ends is None else f"{ends[0] * scale:{form}} to {ends[1] * scale:{form}}"


def stage_name(stage: StageChange) -> str:
    """Return a stage's name, with its phase unless that is decode."""
    return stage.name if stage.phase == "decode" else f"{stage.name} ({stage.phase})"


def in_words(value: str) -> str:
    """Return a setting's value as a user would write it."""
    if delay := DELAY.fullmatch(value):
        return f"{delay['stage']}={float(delay['ms']):g}"
    return WORDS.get(value, value)


def difference_row(row: Difference) -> list[str]:
    """Return a setting and its two values. Paths keep only what tells them apart."""
    values = [row.a, row.b]
    shown = [
        short if value.startswith(PATH_START) else in_words(value)
        for value, short in zip(values, short_names(values), strict=True)
    ]
    return [row.name, *shown]


def differences_table(diff: Diff) -> Table:
    """Return what differs in the setup. The names inside the files matter only if the models are called alike."""
    if diff.models[0] == diff.models[1]:
        rows = [difference_row(row) for row in diff.differences]
    else:
        rows = [["model", *diff.models]]
        rows += [difference_row(row) for row in diff.differences if row.name != "model.name"]
    return Table("What differs", ("<setting", "<A", "<B"), rows)


def stage_sentence(stage: StageChange) -> str:
    """Say how the time of one stage changed."""
    if stage.a_ms is None:
        return f"{stage.name} is new, with {figure(stage.b_ms, 'ms')}."
    if stage.b_ms is None:
        return f"{stage.name} is gone, and took {figure(stage.a_ms, 'ms')}."
    return f"{stage.name} goes from {figure(stage.a_ms)} to {figure(stage.b_ms, 'ms')}."


def phase_answer(phase: PhaseChange, stages: list[StageChange]) -> str:
    """Give a phase's verdict, and then the changed stages that gained or lost the most time."""
    changed = [stage for stage in stages if stage.phase == phase.name and stage.verdict in CHANGED]
    if phase.verdict in CHANGED:  # A reason points the same way as its verdict.
        changed = [stage for stage in changed if (added_ms(stage) > 0) == (phase.verdict == "slower")]
    changed.sort(key=lambda stage: -abs(added_ms(stage)))
    sentences = [PHASE_VERDICTS[phase.verdict], f"It takes {phase.ratio:.2f}× the time of A."]
    return " ".join(sentences + [stage_sentence(stage) for stage in changed[:MAX_BLAMED]])


def wait_answer(phase: PhaseChange, wait: WaitChange) -> list[tuple[str, str]]:
    """Say how the wait of a request changed, which parts did that, and which findings went or came."""
    sentences = [PHASE_VERDICTS[phase.verdict]]
    sentences.append(f"A request waits {in_seconds(wait.b.total_s)} in place of {in_seconds(wait.a.total_s)}")
    times = f"{phase.ratio:.2f}× the time of A"
    sentences[-1] += f", {times}." if wait.is_same_traffic else f". For the same work that is {times}."
    before, after = wait.a.by_part(), wait.b.by_part()
    sign = 1 if phase.ratio > 1 else -1
    moved = {part: sign * (after.get(part, 0) - before.get(part, 0)) for part in before | after}
    reasons = [part for part in moved if moved[part] >= LEAST_PART_CHANGE * max(wait.a.total_s, wait.b.total_s)]
    for part in sorted(reasons, key=lambda part: -moved[part])[:MAX_BLAMED] if phase.verdict in CHANGED else ():
        sentences.append(f"{part} goes from {in_seconds(before.get(part, 0))} to {in_seconds(after.get(part, 0))}.")
    pairs = [
        ("wait", " ".join(sentences)),
        ("went", ", ".join(wait.findings_that_went)),
        ("came", ", ".join(wait.findings_that_came)),
        ("traffic", "" if wait.is_same_traffic else "It differs. A had {}. B had {}.".format(*wait.traffic)),
    ]
    return [pair for pair in pairs if pair[1]]


def waits_table(wait: WaitChange | None) -> Table:
    """List each part of the ledger that either side has."""
    before, after = (wait.a.by_part(), wait.b.by_part()) if wait else ({}, {})
    rows = [
        [part, *(f"{side.get(part, 0):.2f}" for side in (before, after))] for part in PARTS if part in before | after
    ]
    return Table("The wait of a request", ("<part", "A s", "B s"), rows)


def answer(diff: Diff) -> Facts:
    """Return one entry for each phase, which says what changed. Times mean little if logits are not finite."""
    if diff.not_finite:
        return Facts("", [("warning", f"Logits are not finite in {' and '.join(diff.not_finite)}.")])
    pairs: list[tuple[str, str]] = []
    for phase in diff.phase_changes:
        if phase.name == "wait" and diff.wait:
            pairs = [*wait_answer(phase, diff.wait), *pairs]
        elif phase.verdict in CHANGED or not diff.wait:  # Beside the wait, a phase is named only as a reason.
            pairs.append((phase.name, phase_answer(phase, diff.stages)))
    return Facts("", pairs)


def listed_stages(diff: Diff) -> list[StageChange]:
    """Return the stages that changed or are large, phase by phase."""
    places = {phase.name: place for place, phase in enumerate(diff.phase_changes)}
    listed = [
        stage
        for stage in diff.stages
        if stage.verdict in CHANGED or max(stage.a_share, stage.b_share) >= LEAST_LISTED_SHARE
    ]
    return sorted(listed, key=lambda stage: places.get(stage.phase, len(places)))


def unlisted_note(diff: Diff) -> list[str]:
    """Return a line that says how many stages the table leaves out, if it does."""
    unlisted = len(diff.stages) - len(listed_stages(diff))
    if not unlisted:
        return []
    return [f"JSON and CSV also hold {counted(unlisted, 'stage')} of under {LEAST_LISTED_SHARE:.0%} of a step."]


def stages_table(diff: Diff) -> Table:
    """Return one row for each listed stage. A stage that kept its share may still have changed with its phase."""
    rows = [
        [
            stage_name(stage),
            figure(stage.a_ms),
            figure(stage.b_ms),
            number(stage.ratio, 2),
            interval(stage.interval),
            interval(stage.share_interval, 100, "+.1f"),
            "same share" if stage.verdict == "no change" else stage.verdict,
        ]
        for stage in listed_stages(diff)
    ]
    columns = ("<stage", "A ms", "B ms", "B ÷ A", "99% interval", "share, points", "<verdict")
    return Table("Stages of the median step, judged by their change in share", columns, rows)


def phases_table(diff: Diff) -> Table:
    """Return one row for each phase that both recordings have."""
    rows = [[phase.name, f"{phase.ratio:.3f}", interval(phase.interval), phase.verdict] for phase in diff.phase_changes]
    allowance = round(diff.drift * 100, 1)
    title = f"Verdict, with a threshold of {diff.threshold * 100:g}% and a drift allowance of {allowance:g}%"
    return Table(title, ("<phase", "time, B ÷ A", "99% interval", "<verdict"), rows)


def drift_note(diff: Diff) -> list[str]:
    """Return a line on the measured drift, which is why a phase's ratio differs from that of its speeds."""
    if diff.measured_drift is None:
        return []
    return [
        f"The machine took {diff.measured_drift:.3f}× as long for fixed work in B. Phases are judged relative to it."
    ]


def advice(diff: Diff) -> list[str]:
    """Return how to get a decision, if there is none."""
    if diff.outcome != "undecided":
        return []
    if not diff.is_drift_known:
        remedy = "record both sides with llmtop profile --runs 20, give the most that the machine drifts as --drift"
    elif diff.unmatched_phases:
        remedy = "record both sides under the same load"
    elif diff.drift >= diff.threshold:
        remedy = "record on a steadier machine" if diff.measured_drift else "lower --drift"
    else:
        remedy = "record more runs"
    return [f"To decide, {remedy}, or run both sides in turns: llmtop bench A B --fail-on-regression 5"]


def open_question(diff: Diff) -> str:
    """Say why a slowdown is not ruled out."""
    if not diff.is_drift_known:
        return "the machine's drift was not measured, and --drift was not given"
    doubts = [
        f"{phase.name} may be up to {phase.most_ratio - 1:.1%} slower"
        if phase.most_ratio
        else f"{phase.name} has too few runs"
        for phase in diff.phase_changes
        if phase.name != "wait" and not is_cleared(phase, diff.threshold)
    ]
    doubts += [f"only one side has {name}" for name in diff.unmatched_phases]
    return ", and ".join(doubts)


def last_line(diff: Diff, *, is_gate: bool) -> str:
    """Say whether B passed, failed or is undecided, and how large a slowdown of a whole phase had to be to show."""
    blamed = [phase.name for phase in diff.phase_changes if phase.verdict == "slower"]
    blamed += [stage_name(stage) for stage in diff.stages if stage.verdict == "slower"]
    names = ", ".join(blamed[:MAX_BLAMED])
    if len(blamed) > MAX_BLAMED:
        names += f" and {len(blamed) - MAX_BLAMED} more"
    if diff.not_finite:
        cause = f"logits are not finite in {' and '.join(diff.not_finite)}."
        return f"Gate failed: {cause}" if is_gate else f"Times mean little here: {cause}"
    if diff.regressed:
        outcome = f"Gate failed: B is slower in {names}." if is_gate else f"B is slower in {names}."
    elif diff.outcome == "undecided":
        outcome = f"{'Gate undecided' if is_gate else 'Undecided'}: {open_question(diff)}."
    else:
        outcome = "Gate passed." if is_gate else "No slowdown was found."
    limits = ", ".join(f"{phase.name} {percent(phase.smallest_detectable_change)}" for phase in diff.phase_changes)
    return f"{outcome} Smallest detectable slowdown: {limits}."


def charts(diff: Diff) -> list[Chart]:
    """Draw both sides' waits and stages, for a web page."""
    stages = listed_stages(diff)
    times = {"A": [stage.a_ms for stage in stages], "B": [stage.b_ms for stage in stages]}
    waits = {"A": diff.wait.a.by_part(), "B": diff.wait.b.by_part()} if diff.wait else {}
    return [stacked_waits("", waits), bars("Stages of the median step", "ms", [*map(stage_name, stages)], times)]


def document(diff: Diff, *, is_gate: bool = False) -> Document:
    """Return the whole report of a diff."""
    is_answered = not is_gate and diff.phases.get("wait") in CHANGED  # Then the gate's question is not the reader's.
    figures = []
    for row in diff.figures:
        figures.append([row.name, figure(row.a), figure(row.b), number(row.b / row.a if row.a and row.b else None, 2)])
    return [
        answer(diff),
        *charts(diff),
        waits_table(diff.wait),
        differences_table(diff),
        Table(f"Totals: A on {diff.engines[0]}, B on {diff.engines[1]}", ("<figure", "A", "B", "B ÷ A"), figures),
        stages_table(diff),
        phases_table(diff),
        Lines("", [*unlisted_note(diff), *drift_note(diff), *diff.notes, *([] if is_answered else advice(diff))]),
        Lines("", [] if is_answered else [last_line(diff, is_gate=is_gate)]),
    ]


def csv_rows(diff: Diff) -> list[dict[str, Any]]:
    """Return a row for each stage, and then one for each phase. The main phase comes last, as the total."""
    main_phase, *other_phases = diff.phase_changes
    rows = [asdict(stage) for stage in diff.stages]
    for phase in (*other_phases, main_phase):
        name = "total" if phase is main_phase else f"total ({phase.name})"
        figures = {"ratio": phase.ratio, "interval": phase.interval, "verdict": phase.verdict}
        rows.append({"name": name, "phase": phase.name, **figures})
    return rows
