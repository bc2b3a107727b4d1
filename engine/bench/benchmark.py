"""One whole benchmark: the matrix, the gate and the quality figures. An interruption keeps what is finished."""

import statistics
import time
from typing import NamedTuple

from engine.bench import paired, summary
from engine.bench.cells import Cell
from engine.bench.matrix import PEERS, Bench, describe
from engine.bench.results import Benchmark, Gate
from engine.bench.verdict import Verification
from engine.child import isolated
from engine.errors import InputError, LlmtopError
from engine.machine import this_machine
from engine.progress import Progress
from engine.settings import Load, Settings

BUSY_CORES = 0.4


class Method(NamedTuple):
    runs: int
    timeout: float
    threshold: float | None  # makes it a gate
    seconds: float  # for the whole gate
    quality: Load | None  # the text to compare on
    reference: str | None


def run_gate(bench: Bench, method: Method, threshold: float) -> Gate | None:
    deadline = time.monotonic() + method.seconds
    sides = paired.pin(bench)
    bench.run(method.runs)
    if any(cell.error for cell in bench.cells):
        return None
    if sides:
        turn = "transcriptions" if bench.cells[0].request.load.audio else "tokens"
        seconds = max(deadline - time.monotonic(), method.seconds / 2)  # a slow load must not use up the turns' time
        ratio, pairs = paired.take_turns(bench, sides, threshold, seconds)
        return paired.gate(ratio, threshold, f"alternating {turn}", pairs)
    rounds = paired.by_rounds(*bench.cells)
    return paired.gate(rounds, threshold, "alternating runs", method.runs) if rounds else None


def measure_quality(
    cells: list[Cell], load: Load, reference: str | None, progress: Progress, warnings: list[str]
) -> tuple[str | None, dict[str, Verification]]:
    from engine.bench.verify import verify

    by_model = {
        cell.request.model: cell
        for cell in reversed(cells)
        if cell.model and not cell.error and cell.engine not in PEERS
    }
    sizes = {
        name: cell.model.weight_bytes / max(1, cell.model.parameters) for name, cell in by_model.items() if cell.model
    }
    reference = reference or max(sizes, key=sizes.__getitem__, default=None)
    results = {}
    for name, cell in by_model.items():
        own = cell.request.settings
        request = cell.request._replace(load=load, settings=Settings(engine=own.engine, library=own.library))
        try:
            results[name] = isolated(verify, request, reference, {}, False, progress=progress)
        except LlmtopError as error:
            warnings.append(f"No quality figures for {name}: {error}")
    return reference, results


def run_benchmark(cells: list[Cell], method: Method, progress: Progress) -> Benchmark:
    bench = Bench(cells, progress, method.timeout)
    outcome = Benchmark(results=[], machine=this_machine())
    quality = dict[str, Verification]()
    try:
        describe(cells, progress)
        if all(cell.error for cell in cells):
            raise InputError(cells[0].error or "")
        if method.threshold is None:
            bench.run(method.runs)
        else:
            outcome.gate = run_gate(bench, method, method.threshold)
            outcome.verdict = outcome.gate.verdict if outcome.gate else None
        bench.close()
        if method.quality:
            outcome.quality_reference, quality = measure_quality(
                cells, method.quality, method.reference, progress, outcome.warnings
            )
    except KeyboardInterrupt:
        outcome.interrupted = True
    finally:
        bench.close()
    baseline = next((cell for cell in cells if cell.samples), cells[0])
    outcome.results = [summary.result_of(cell, baseline) for cell in cells]
    for result in outcome.results:
        result.error = result.error or (None if result.runs else "Interrupted before its first run.")
        if compared := quality.get(result.model):
            result.kl_mean = compared.kl_mean
            result.top1_agreement = compared.top1_agreement
    if bench.idle_loads and (others := statistics.median(bench.idle_loads)) > BUSY_CORES:
        outcome.warnings.append(f"The machine was busy: other processes used {others:.1f} cores between the runs.")
    outcome.sweeps = list(summary.sweeps(cells))
    outcome.recommendation = summary.recommend(cells)
    return outcome
