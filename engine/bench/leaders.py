"""Finds the fastest cell in each phase, and whether its lead is more than noise."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from llmtop.engine.analysis.intervals import TimeRatio, student_t
from llmtop.engine.bench.benchmark_format import Leader, Phase
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.experiment import LEAST_GAIN, Experiment, log_ratios
from llmtop.engine.bench.recommendation import load_of

Speeds = Sequence[float | None]  # of one cell, by round

ROUND_COUNTS = (3, 5, 8, 10, 15, 20, 30, 40, 60, 80, 100, 150, 200, 300, 500)  # that may be suggested
SPARE_MARGIN = 4 / 3  # With the bare margin, a repeat would decide every other time. This makes it four times in five.


def rounds_to_decide(logarithms: list[float]) -> int | None:
    """Estimates the rounds that would decide a comparison if its gap and noise stayed. None means too many to say."""
    if len(logarithms) < 2:
        return None
    gap = math.exp(statistics.fmean(logarithms))
    noise = statistics.stdev(logarithms)
    for rounds in ROUND_COUNTS:
        margin = SPARE_MARGIN * student_t(rounds - 1) * noise / math.sqrt(rounds)
        if rounds > len(logarithms) and TimeRatio(gap, margin).verdict(LEAST_GAIN) != "inconclusive":
            return rounds
    return None


def find_leader(phase: Phase, speeds: Mapping[int, Speeds], experiment: Experiment) -> Leader | None:
    """Compares the fastest of some cells with each other one. The keys are the cells' places in the results."""
    measured = {place: [speed for speed in rounds if speed] for place, rounds in speeds.items()}
    means = {place: statistics.geometric_mean(rounds) for place, rounds in measured.items() if rounds}
    if len(means) < 2:
        return None
    fastest, *others = sorted(means, key=lambda place: means[place], reverse=True)
    gaps = {place: log_ratios(speeds[fastest], speeds[place]) for place in others}
    if not all(gaps.values()):  # Two cells have no round in common.
        return None
    leads = {place: experiment.mean_ratio(gaps[place]) for place in others}
    verdicts = {place: lead.verdict(LEAST_GAIN) for place, lead in leads.items()}
    undecided = [place for place in others if verdicts[place] not in ("slower", "no change")]
    estimates = [rounds_to_decide(gaps[place]) for place in undecided]
    runner_up = others[0]
    return Leader(
        phase=phase,
        fastest=fastest,
        runner_up=runner_up,
        lead=leads[runner_up].ratio,
        lead_interval=leads[runner_up].interval,
        tied=[place for place in others if verdicts[place] == "no change"],
        undecided=undecided,
        rounds_needed=None if None in estimates else max(filter(None, estimates), default=None),
    )


def rivals_by_load(cells: Sequence[Cell]) -> Iterator[dict[int, Cell]]:
    """Yields the cells that did the same work, by their places, from the lightest load to the heaviest."""
    for load in sorted({tuple(load_of(cell)) for cell in cells}):
        yield {place: cell for place, cell in enumerate(cells) if tuple(load_of(cell)) == load and not cell.error}


def leaders(cells: Sequence[Cell]) -> list[Leader]:
    """Returns the leaders of decode and of prefill under each load. Speech has one, for the whole transcription."""
    found = []
    for rivals in rivals_by_load(cells):
        experiment = cells[0].experiment
        speeds = {place: [sample.speed for sample in cell.samples] for place, cell in rivals.items()}
        if cells[0].request.load.audio:
            found.append(find_leader("transcription", speeds, experiment))
            continue
        prefill = {place: [sample.prefill_tok_s for sample in cell.samples] for place, cell in rivals.items()}
        found += [find_leader("decode", speeds, experiment), find_leader("prefill", prefill, experiment)]
    return [leader for leader in found if leader]
