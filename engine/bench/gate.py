"""The A/B gate. Both sides stay loaded on the same cores and take turns, a token or a prompt each, in random order."""

import math
import statistics
import time

from llmtop.engine.analysis.intervals import TimeRatio
from llmtop.engine.bench.benchmark_format import Gate
from llmtop.engine.bench.cells import Cell, by_rounds
from llmtop.engine.bench.experiment import FIXED_ROUNDS, Experiment, in_random_order, is_decided
from llmtop.engine.bench.matrix import Bench
from llmtop.engine.bench.resident import Resident, Turn
from llmtop.engine.common.errors import EngineError, LlmtopError
from llmtop.engine.machine.facts import fastest_cores

BLOCK = 24  # pairs of turns, whose trimmed mean is one sample
TRIMMED = 3  # at each end, so that a stolen time slice moves little
BY_BLOCKS = Experiment(least_rounds=10, most_rounds=100_000)
BY_PAIRS = Experiment(least_rounds=2, most_rounds=BLOCK * BY_BLOCKS.most_rounds)  # An interval needs two samples.
LEAST_SECONDS = 3  # before the turns may stop, so that one brief disturbance does not decide
TURNS_SHARE = 0.5  # of the budget, that the turns get however long the loading and the runs take


def gate(ratio: TimeRatio, threshold: float, method: str, pairs: int) -> Gate:
    """Returns the gate's verdict on a ratio, with the figures behind it."""
    return Gate(
        verdict=ratio.verdict(threshold),
        ratio=ratio.ratio,
        interval=ratio.interval,
        smallest_detectable_change=ratio.smallest_detectable_change(threshold),
        threshold=threshold,
        method=method,
        pairs=pairs,
    )


def pin(bench: Bench) -> list[Resident]:
    """Loads both cells on the same cores for the turns. Returns none if they cannot take turns."""
    cells = bench.cells
    if any(cell.is_peer or cell.error for cell in cells):
        return []
    if sum(cell.memory_bytes for cell in cells) > bench.budget:
        return []
    threads = max(cell.request.settings.threads for cell in cells)
    cores = fastest_cores(threads)
    residents = []
    for cell in cells:
        try:
            resident = Resident(cell, bench.progress, bench.timeout, cores)
        except EngineError as error:
            cell.error = str(error)
            return []
        bench.loaded[cell] = resident
        residents.append(resident)
    return residents


def trimmed_mean(block: list[float]) -> float:
    """Returns the mean of a block without its smallest and largest values."""
    return statistics.fmean(sorted(block)[TRIMMED:-TRIMMED])


def take_turns(
    bench: Bench, sides: list[Resident], turn: Turn, threshold: float, seconds: float
) -> tuple[TimeRatio, int]:
    """Times pairs of turns until the verdict is clear or the time is up. Returns the ratio and the number of pairs."""
    start = time.monotonic()
    a, b = sides
    pairs: list[float] = []
    blocks: list[float] = []

    def is_over() -> bool:
        if len(pairs) % BLOCK or len(blocks) < BY_BLOCKS.least_rounds or time.monotonic() - start < LEAST_SECONDS:
            return False
        return is_decided(BY_BLOCKS.mean_ratio(blocks), threshold)

    for _ in BY_PAIRS.rounds(is_over, seconds):
        times = {side: side.turn(turn) for side in in_random_order(sides)}
        pairs.append(math.log(times[b] / times[a]))
        if len(pairs) % BLOCK == 0:
            blocks.append(trimmed_mean(pairs[-BLOCK:]))
            bench.progress("Taking turns", int(time.monotonic() - start), int(seconds))
    if len(blocks) < BY_BLOCKS.least_rounds:  # Only the clock ended the turns, so this is the first look.
        return FIXED_ROUNDS.mean_ratio(pairs), len(pairs)
    return BY_BLOCKS.mean_ratio(blocks), len(pairs)


def prefill_ratio(a: Cell, b: Cell) -> TimeRatio | None:
    """Returns B's time for a prompt ÷ A's, or None if the cells have no prompts of the same length to compare."""
    if a.request.load.prompt_tokens != b.request.load.prompt_tokens or a.request.load.audio:
        return None
    speeds_of_a, speeds_of_b = ([sample.prefill_tok_s for sample in cell.samples] for cell in (a, b))
    return a.experiment.ratio(speeds_of_a, speeds_of_b)


def run_gate(bench: Bench, threshold: float, seconds: float) -> tuple[Gate | None, Gate | None]:
    """Returns the verdicts on decode and on prefill. There are none if a side fails.

    They rest on turns if the sides can take turns, and else on whole runs.
    """
    deadline = time.monotonic() + seconds
    a, b = bench.cells
    sides = pin(bench)

    def is_over() -> bool:
        ratios = (by_rounds(a, b), prefill_ratio(a, b))
        return bool(sides or a.error or b.error) or all(is_decided(ratio, threshold) for ratio in ratios)

    def by_runs(ratio: TimeRatio | None) -> Gate | None:
        return gate(ratio, threshold, "alternating runs", len(a.samples)) if ratio else None

    def by_turns(turn: Turn, unit: str, its_seconds: float) -> Gate:
        ratio, pairs = take_turns(bench, sides, turn, threshold, its_seconds)
        return gate(ratio, threshold, f"alternating {unit}", pairs)

    bench.run(is_over, deadline - time.monotonic())
    if a.error or b.error:
        return None, None
    if not sides:
        return by_runs(by_rounds(a, b)), by_runs(prefill_ratio(a, b))
    deadline = max(deadline, time.monotonic() + TURNS_SHARE * seconds)
    phases = 2 if prefill_ratio(a, b) else 1
    try:
        unit = "transcriptions" if a.request.load.audio else "tokens"
        decode = by_turns(Turn(), unit, (deadline - time.monotonic()) / phases)
        prefill = by_turns(Turn(is_prompt=True), "prompts", deadline - time.monotonic()) if phases == 2 else None
    except LlmtopError:
        return None, None  # The side that failed has noted why, and the finished runs stay in the table.
    return decode, prefill
