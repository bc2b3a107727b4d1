"""llmtop bench"""

import math
import os
from itertools import product
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from engine.errors import InputError
from engine.machine import usable_cores
from engine.settings import Load
from llmtop.options import options, output_options, settled
from llmtop.output import Output
from llmtop.terminal import progress_bar, warn
from llmtop.values import PATH, ListOf, Number

if TYPE_CHECKING:
    from engine.bench.cells import Cell

OURS = ("engine", "library", "delay")  # axes that mean nothing to an outside program
SHARED = ("threads", "depth", "prompt_tokens", "flash_attention", "cache_type", "batch", "gpu_layers")
DEFAULT_RUNS = 5
DEFAULT_BUDGET = 27  # seconds, so that the whole command ends within 30
DEFAULT_LOAD = {"prompt_tokens": [128], "tokens": 64}
GATE_LOAD = {"prompt_tokens": [16], "tokens": 16}  # the verdict comes from the turns, so the runs before them are short
MAX_CELLS = 1024


def make_cells(
    models: list[str], binaries: list[str], ollama_models: list[str], given: dict[str, Any], *, is_gate: bool
) -> "list[Cell]":
    from engine.bench.cells import Cell
    from llmtop.requests import make_run_spec

    defaults: dict[str, Any] = {"threads": [usable_cores()]}
    if "audio" not in given:
        defaults |= GATE_LOAD if is_gate and not (binaries or ollama_models) else DEFAULT_LOAD
    # Outside programs alone are compared with each other, unless an engine is named too.
    if len(binaries) < 2:
        defaults["engine"] = ["llama.cpp" if "library" in given else os.environ.get("LLMTOP_ENGINE") or "numpy"]
    given = defaults | given
    axes = {name: given.pop(name, [None]) for name in (*OURS, *SHARED)}
    if max(1, len(models)) * math.prod(map(len, axes.values())) > MAX_CELLS:
        raise InputError(f"This matrix has more than {MAX_CELLS:,} cells. Shorten its lists.")
    cells = []
    for values in product(*(axes[name] for name in SHARED)):
        shared = given | dict(zip(SHARED, values, strict=True))
        for model in models:
            for engine in filter(None, axes["engine"]):
                libraries = axes["library"] if engine == "llama.cpp" or "llama.cpp" not in axes["engine"] else [None]
                for library, delay in product(libraries, axes["delay"]):
                    own = {"engine": engine, "library": library, "delay": delay}
                    cells.append(Cell(make_run_spec(model, shared | own), engine))
            cells += [Cell(make_run_spec(model, shared), "llama-bench", binary) for binary in binaries]
        cells += [Cell(make_run_spec(next(iter(models), ""), shared), "ollama", name) for name in ollama_models]
    return cells


@click.command()
@click.argument("models", nargs=-1, type=PATH, metavar="MODEL...")
@click.option(
    "-m", "--model", "named_models", multiple=True, type=PATH, metavar="MODEL", help="Another way to give a MODEL."
)
@options(*OURS, *SHARED, lists=(*OURS, *SHARED))
@options("context", "kernels", "trace_every", "tokens", "warmup", "runs", "audio", "language")
@click.option("--llama-bench", "binaries", type=ListOf(str, unique=False), metavar="PATH,...", help="Binaries to run.")
@click.option("--ollama-model", "ollama_models", type=ListOf(str), metavar="NAME,...", help="Of a running Ollama.")
@click.option("--timeout", type=Number(0.01, 1e6), default=900, metavar="SECONDS", help="For one run. Default: 900.")
@click.option("--fail-on-regression", "gate", type=Number(0, 1000), metavar="PERCENT", help="Exit 1 if B is slower.")
@click.option("--budget", type=Number(0, 1e6), metavar="SECONDS", help=f"For that gate. Default: {DEFAULT_BUDGET}.")
@click.option("--quality", is_flag=True, help="Add KL divergence and top-token agreement.")
@click.option("--reference", type=PATH, metavar="MODEL", help="For --quality. Default: the most precise file.")
@options("prompt_file", "prompt")
@output_options("text", "json", "csv", "markdown")
def bench(
    models: tuple[str, ...],
    named_models: tuple[str, ...],
    binaries: list[str] | None,
    ollama_models: list[str] | None,
    timeout: float,
    gate: float | None,
    budget: float | None,
    quality: bool,
    reference: str | None,
    **given: Any,
) -> int:
    """Compare models, engines, threads and depths in interleaved runs.

    Lists take commas, numbers take ranges such as 1-8, and --threads takes `sweep`. By default each cell runs
    5 times, with a prompt of 128 tokens and 64 tokens of decode (16 and 16 in a gate between llmtop's engines).
    -f and -p give the text for --quality.

    \b
    Examples:
      llmtop bench q8.gguf q4.gguf --threads sweep --quality
      llmtop bench model.gguf --engine numpy,llama.cpp --depth 0,2000 --flash-attn on,off
      llmtop bench model.gguf --llama-bench ./llama-bench --ollama-model smollm2
      llmtop bench model.gguf --library old/bin,new/bin --fail-on-regression 5
    """
    from engine.bench.benchmark import Method, run_benchmark
    from llmtop.exports.bench import document

    names = [*models, *named_models]
    output, given = Output(given, *names), settled(given)
    text = given.pop("prompt", None)
    runs = given.pop("runs", DEFAULT_RUNS)
    if not names and (binaries or not ollama_models):
        raise click.UsageError("Give at least one model: a GGUF file, or `demo`.", click.get_current_context())
    if not quality and (text is not None or reference):
        raise InputError("-f, -p and --reference are for --quality. Add it, or set the load with --prompt-tokens.")
    if budget is not None and gate is None:
        raise InputError("--budget is for --fail-on-regression. Add that, or leave it out.")
    if given.get("tokens") == 0:
        raise InputError("A benchmark needs tokens to decode. Give -n 1 or more.")
    cells = make_cells(names, binaries or [], ollama_models or [], given, is_gate=gate is not None)
    if gate is not None and len(cells) != 2:
        raise InputError(f"--fail-on-regression compares two cells, and this matrix has {len(cells)}. Give A and B.")
    seconds = DEFAULT_BUDGET if budget is None else budget
    threshold = None if gate is None else gate / 100
    method = Method(runs, timeout, threshold, seconds, Load(prompt=text) if quality else None, reference)
    with progress_bar() as progress:
        result = run_benchmark(cells, method, progress)
    output.emit(result, lambda: document(result, cells), lambda: [asdict(row) for row in result.results])
    for warning in result.warnings:
        warn(warning)
    if result.interrupted:
        raise KeyboardInterrupt
    if not any(row.runs for row in result.results) or (gate is not None and result.gate is None):
        warn(next((row.error for row in result.results if row.error), "Nothing was measured."))
        return 3
    return int(result.verdict == "slower")
