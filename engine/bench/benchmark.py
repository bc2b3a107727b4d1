"""One whole benchmark: the matrix, the gate and the quality figures. An interruption keeps what is finished."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from llmtop.engine.bench.benchmark_format import Benchmark, Result
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.gate import run_gate
from llmtop.engine.bench.leaders import leaders
from llmtop.engine.bench.matrix import Bench, describe
from llmtop.engine.bench.ollama import borrowed_models
from llmtop.engine.bench.recommendation import recommend
from llmtop.engine.bench.summary import result_of
from llmtop.engine.bench.sweeps import sweeps
from llmtop.engine.bench.verify_format import Verification
from llmtop.engine.common.child import isolated
from llmtop.engine.common.errors import InputError, LlmtopError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Load, Settings
from llmtop.engine.machine.facts import this_machine

BUSY_CORES = 0.4  # when other processes use more than this, the figures get a warning


class Method(NamedTuple):
    """How the cells of a benchmark are to be measured."""

    experiment: Experiment
    timeout: float  # seconds for loading, for one run, or for one turn
    threshold: float | None  # the slowdown that fails the gate, as a fraction; None for no gate
    seconds: float  # after which no round is added
    quality: Load | None  # the text on which the models' answers are compared; None for no comparison
    reference: str | None  # the model that they are compared with; None for the most precise one


def bytes_per_weight(cell: Cell) -> float:
    """Returns how precisely a cell's model file stores its weights."""
    assert cell.model is not None
    return cell.model.weight_bytes / max(1, cell.model.parameters)


def measure_quality(
    cells: list[Cell], load: Load, reference: str | None, progress: Progress, warnings: list[str]
) -> tuple[str | None, dict[str, Verification]]:
    """Compares each model's answers with a reference model's. Returns that reference, and the results by model."""
    from llmtop.engine.bench.verify import verify

    usable = [cell for cell in cells if cell.model and not cell.error and not cell.is_peer]
    first_cells = {cell.request.model: cell for cell in reversed(usable)}  # Each model keeps its earliest cell.
    if not reference:
        reference = max(first_cells, key=lambda model: bytes_per_weight(first_cells[model]), default=None)
    tolerance_overrides: dict[str, float] = {}
    find_cause = False  # Files of unlike precision are expected to differ.
    results = {}
    for model, cell in first_cells.items():
        settings = Settings(engine=cell.request.settings.engine, library=cell.request.settings.library)
        request = cell.request._replace(load=load, settings=settings)
        try:
            results[model] = isolated(verify, request, reference, tolerance_overrides, find_cause, progress=progress)
        except LlmtopError as error:
            warnings.append(f"No quality figures for {model}: {error}")
    return reference, results


def collect_results(cells: list[Cell], quality: Mapping[str, Verification]) -> list[Result]:
    """Returns a row for each cell. The first cell that was measured is the baseline of the ratios."""
    baseline = next((cell for cell in cells if cell.samples), cells[0])
    results = [result_of(cell, baseline) for cell in cells]
    for result in results:
        if not result.runs and not result.error:
            result.error = "Interrupted before its first run."
        if compared := quality.get(result.model):
            result.kl_mean = compared.kl_mean
            result.top1_agreement = compared.top1_agreement
    return results


def run_benchmark(cells: list[Cell], method: Method, progress: Progress) -> Benchmark:
    """Measures the cells, and returns their figures with the conclusions that follow from them."""
    bench = Bench(cells, method.experiment, progress, method.timeout)
    outcome = Benchmark(results=[], machine=this_machine())
    quality: dict[str, Verification] = {}
    try:
        describe(cells, progress)
        if all(cell.error for cell in cells):
            raise InputError(cells[0].error or "")
        with borrowed_models(cells, method.timeout, outcome.warnings):
            if method.threshold is None:
                bench.run(lambda: not any(leader.undecided for leader in leaders(cells)), method.seconds)
            else:
                outcome.judge(*run_gate(bench, method.threshold, method.seconds))
        bench.close()  # the comparison of quality needs the memory
        if method.quality:
            outcome.quality_reference, quality = measure_quality(
                cells, method.quality, method.reference, progress, outcome.warnings
            )
    except KeyboardInterrupt:
        outcome.interrupted = True
    finally:
        bench.close()

    outcome.results = collect_results(cells, quality)
    outcome.sweeps = list(sweeps(cells))
    if method.threshold is None:  # a gate has its own, finer verdict
        outcome.leaders = leaders(cells)
    outcome.recommendation = recommend(cells)
    busy_cores = statistics.median(bench.idle_loads) if bench.idle_loads else 0
    if busy_cores > BUSY_CORES:
        outcome.warnings.append(f"The machine was busy: other processes used {busy_cores:.1f} cores between the runs.")
    return outcome
