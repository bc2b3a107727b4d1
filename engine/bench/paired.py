"""The A/B gate. Both sides stay loaded on the same cores and take turns, a token each, in random order."""

import math
import random
import statistics
import time

from engine.analysis.intervals import TimeRatio, margin_of_mean
from engine.bench.cells import Cell
from engine.bench.matrix import PEERS, Bench
from engine.bench.resident import Resident
from engine.bench.results import Gate
from engine.machine import physical_cores

BLOCK = 24  # pairs of turns, whose trimmed mean is one sample
TRIMMED = 3  # at each end, so that a stolen time slice moves little
LEAST_BLOCKS = 10
LEAST_SECONDS = 3


def pin(bench: Bench) -> list[Resident]:
    """Loads both cells for the turns, unless one is an outside program or they do not fit together."""
    cells = bench.cells
    if (
        any(cell.engine in PEERS or cell.error for cell in cells)
        or sum(cell.memory_bytes for cell in cells) > bench.budget
    ):
        return []
    cores = physical_cores()[: max(cell.request.settings.threads for cell in cells)]
    residents = []
    for cell in cells:
        residents.append(resident := Resident(cell, bench.progress, bench.timeout, cores))
        bench.loaded[cell] = resident
    return residents


def from_logarithms(samples: list[float]) -> TimeRatio:
    return TimeRatio(math.exp(statistics.fmean(samples)), margin_of_mean(samples))


def take_turns(bench: Bench, sides: list[Resident], threshold: float, seconds: float) -> tuple[TimeRatio, int]:
    """Until the budget is spent, or the interval lies wholly on one side of the threshold with room to spare."""
    start = time.monotonic()
    pairs = list[float]()
    blocks = list[float]()
    while (spent := time.monotonic() - start) < seconds or len(pairs) < 2:
        times = {side: side.turn() for side in random.sample(sides, 2)}
        pairs.append(math.log(times[sides[1]] / times[sides[0]]))
        if len(pairs) % BLOCK == 0:
            blocks.append(statistics.fmean(sorted(pairs[-BLOCK:])[TRIMMED:-TRIMMED]))
            bench.progress("Taking turns", int(spent), int(seconds))
            if len(blocks) >= LEAST_BLOCKS and spent >= LEAST_SECONDS:
                ratio = from_logarithms(blocks)
                if abs(abs(math.log(ratio.ratio)) - math.log1p(threshold)) > 1.5 * ratio.margin:
                    break
    return from_logarithms(blocks if len(blocks) >= LEAST_BLOCKS else pairs), len(pairs)


def by_rounds(a: Cell, b: Cell) -> TimeRatio | None:
    """Each round is a pair."""
    rounds = zip(a.samples, b.samples, strict=False)
    logs = [math.log(x.speed / y.speed) for x, y in rounds if x.speed and y.speed]
    return from_logarithms(logs) if logs else None


def gate(ratio: TimeRatio, threshold: float, method: str, pairs: int) -> Gate:
    return Gate(
        ratio.verdict(threshold),
        ratio.ratio,
        ratio.interval,
        ratio.smallest_detectable_change(threshold),
        threshold,
        method,
        pairs,
    )
