"""`bench MODEL`: makes the matrix of a comparison, and runs it."""

from msgspec.structs import replace

from llmtop.commands.bench_request import Comparison
from llmtop.engine.bench.axes import ENGINE
from llmtop.engine.bench.benchmark import Method, run_benchmark
from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import DEFAULT_BENCH_BUDGET, Load, Settings
from llmtop.requests import LLAMA_CPP_OPTIONS, chosen_engine

LEAST_ROUNDS = 5
MOST_ROUNDS = 100


def common_settings(comparison: Comparison) -> Settings:
    """Return the settings of all cells, with the engine that the listed values need."""
    settings = comparison.run.settings
    has_outside_program = bool(comparison.binaries or comparison.ollama_models)
    if has_outside_program or ENGINE.name in comparison.axes:  # --gpu-layers may be meant for that program
        return settings
    is_used = {name: any(comparison.axes.get(name, ())) for name in LLAMA_CPP_OPTIONS}
    return replace(settings, engine=chosen_engine(is_used) or settings.engine)


def cells_of(comparison: Comparison) -> list[Cell]:
    """Return the cells of the matrix, in the order of the results."""
    plan = BenchPlan(
        models=comparison.models,
        binaries=comparison.binaries,
        ollama_models=comparison.ollama_models,
        settings=common_settings(comparison),
        load=replace(comparison.run.load, prompt=None, runs=None),  # those two belong to the method
        values=comparison.axes,
        is_gate=comparison.threshold is not None,
    )
    cells = make_cells(plan)
    if plan.is_gate and len(cells) != 2:
        raise InputError(f"--fail-on-regression compares two cells, and this matrix has {len(cells)}. Give A and B.")
    return cells


def method_of(comparison: Comparison) -> Method:
    """Return how the cells are to be measured, and refuse options that contradict each other."""
    load = comparison.run.load
    is_gate = comparison.threshold is not None
    if load.tokens == 0:
        raise InputError("A benchmark needs tokens to decode. Give -n 1 or more.")
    if not comparison.quality and (load.prompt is not None or comparison.reference):
        raise InputError("-f, -p and --reference are for --quality. Add it, or set the load with --prompt-tokens.")
    if load.runs and comparison.budget is not None and not is_gate:
        raise InputError("--runs fixes the number of rounds, so --budget cannot add any. Give only one.")
    seconds = DEFAULT_BENCH_BUDGET if comparison.budget is None else comparison.budget
    may_add_rounds = seconds > 0 and (is_gate or not load.runs)
    return Method(
        experiment=Experiment(load.runs or LEAST_ROUNDS, MOST_ROUNDS if may_add_rounds else 0),
        timeout=comparison.timeout,
        threshold=comparison.threshold,
        seconds=seconds,
        quality=Load(prompt=load.prompt) if comparison.quality else None,
        reference=comparison.reference,
    )


def compare(comparison: Comparison, progress: Progress) -> tuple[Benchmark, list[Cell]]:
    """Run the benchmark. Return its result, and the cell behind each of its rows."""
    method = method_of(comparison)
    cells = cells_of(comparison)
    return run_benchmark(cells, method, progress), cells
