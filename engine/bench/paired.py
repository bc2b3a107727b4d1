"""The A/B gate. Both sides stay loaded on the same cores and take turns, a token each, in random order."""

import math
import random
import statistics
import time
from collections.abc import Iterable

from llmtop.engine.analysis.intervals import TimeRatio, margin_of_mean
from llmtop.engine.bench.benchmark_format import Gate
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.matrix import Bench
from llmtop.engine.bench.resident import Resident
from llmtop.engine.common.errors import EngineError
from llmtop.engine.machine.facts import fastest_cores

BLOCK = 24  # pairs of turns, whose trimmed mean is one sample
TRIMMED = 3  # at each end, so that a stolen time slice moves little
LEAST_PAIRS = 2  # an interval needs two samples
LEAST_BLOCKS = 10  # before the turns may stop early; with fewer, each pair is a sample
LEAST_SECONDS = 3  # likewise, so that one brief disturbance does not decide
SPARE_MARGINS = 1.5  # more than one, because stopping at the first good look would make the interval too narrow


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


def from_logarithms(samples: list[float], looks: int = 1) -> TimeRatio:
    """Returns the geometric mean of some ratios, with its margin, from their logarithms."""
    return TimeRatio(math.exp(statistics.fmean(samples)), margin_of_mean(samples, looks))


def time_pair(sides: list[Resident]) -> float:
    """Gives each side one turn, in random order, and returns the logarithm of B's time ÷ A's."""
    a, b = sides
    times = {side: side.turn() for side in random.sample(sides, len(sides))}
    return math.log(times[b] / times[a])


def trimmed_mean(block: list[float]) -> float:
    """Returns the mean of a block without its smallest and largest values."""
    return statistics.fmean(sorted(block)[TRIMMED:-TRIMMED])


def is_decided(ratio: TimeRatio, threshold: float) -> bool:
    """Says whether the interval lies wholly on one side of the threshold, with room to spare."""
    change = abs(math.log(ratio.ratio))
    distance_to_threshold = abs(change - math.log1p(threshold))
    return distance_to_threshold > SPARE_MARGINS * ratio.margin


def take_turns(bench: Bench, sides: list[Resident], threshold: float, seconds: float) -> tuple[TimeRatio, int]:
    """Times pairs of turns until the verdict is clear or the time is up. Returns the ratio and the number of pairs."""
    start = time.monotonic()
    pairs: list[float] = []
    blocks: list[float] = []
    while True:
        spent = time.monotonic() - start
        if spent >= seconds and len(pairs) >= LEAST_PAIRS:
            break
        pairs.append(time_pair(sides))
        if len(pairs) % BLOCK == 0:
            blocks.append(trimmed_mean(pairs[-BLOCK:]))
            bench.progress("Taking turns", int(spent), int(seconds))
            may_stop = len(blocks) >= LEAST_BLOCKS and spent >= LEAST_SECONDS
            if may_stop and is_decided(from_logarithms(blocks), threshold):
                break
    samples = blocks if len(blocks) >= LEAST_BLOCKS else pairs
    return from_logarithms(samples), len(pairs)


def log_ratios(above: Iterable[float | None], below: Iterable[float | None]) -> list[float]:
    """Returns the logarithm of the ratio of two figures, for each round that has both."""
    return [math.log(top / bottom) for top, bottom in zip(above, below, strict=False) if top and bottom]


def paired_ratio(above: Iterable[float | None], below: Iterable[float | None], looks: int = 1) -> TimeRatio | None:
    """Returns the ratio of two figures that were taken in the same rounds, or None if no round has both."""
    logarithms = log_ratios(above, below)
    return from_logarithms(logarithms, looks) if logarithms else None


def by_rounds(a: Cell, b: Cell) -> TimeRatio | None:
    """Returns B's time ÷ A's with each round as one pair, or None if no round has both."""
    return paired_ratio((sample.speed for sample in a.samples), (sample.speed for sample in b.samples), a.looks)


def prefill_gate(a: Cell, b: Cell, threshold: float) -> Gate | None:
    """Returns the verdict on prefill, or None if the cells have no prompts of the same length to compare."""
    if a.request.load.prompt_tokens != b.request.load.prompt_tokens or a.request.load.audio:
        return None
    ratio = paired_ratio((sample.prefill_tok_s for sample in a.samples), (sample.prefill_tok_s for sample in b.samples))
    return gate(ratio, threshold, "alternating runs", len(a.samples)) if ratio else None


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
