"""llmtop micro matmul and llmtop micro attention"""

from typing import Any

import click
from msgspec.structs import asdict

from llmtop.engine.common.settings import MAX_RUNS
from llmtop.engine.machine.facts import default_threads
from llmtop.options.groups import model_argument, output_options, run_options
from llmtop.options.values import Whole
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

RUNS: dict[str, Any] = {"type": Whole(1, MAX_RUNS), "metavar": "N", "show_default": True}


@click.group()
def micro() -> None:
    """Time the numpy engine's kernels alone."""


@micro.command()
@model_argument
@run_options("threads", "kernels", "skip_memory_check")
@click.option("-r", "--runs", **RUNS, default=21, help="Each time is the median of N calls.")
@output_options()
def matmul(model: str, run: RunOptions, runs: int, output: Output) -> None:
    """A model's matrix products for one token, with the weights in cache and out of it.

    \b
    Example:
      llmtop micro matmul model.gguf -t 4
    """
    from llmtop.engine.bench.micro_matmul import time_products
    from llmtop.engine.common.child import isolated
    from llmtop.exports.micro import matmul_document

    output.refuse_to_overwrite(model)
    with progress_bar() as progress:
        result = isolated(time_products, run.spec(model), runs, progress=progress)
    output.emit(result, lambda: matmul_document(result, model, runs), lambda: [asdict(row) for row in result.results])
    suggest(output, "time every stage of a real run", "profile", as_argument(model))


@micro.command()
@run_options("threads")
@click.option("-r", "--runs", **RUNS, default=5, help="Each time is the least of N calls.")
@click.option("--sweeps/--no-sweeps", default=True, help="Also sweep length, head size and tile.")
@output_options()
def attention(run: RunOptions, runs: int, sweeps: bool, output: Output) -> None:
    """Naive attention on BLAS against the tiled kernel that --flash-attn on runs.

    \b
    Example:
      llmtop micro attention --no-sweeps
    """
    from llmtop.engine.bench.micro_attention import time_attention
    from llmtop.engine.common.child import isolated
    from llmtop.exports.micro import attention_document

    threads = run.settings.threads or default_threads()
    with progress_bar() as progress:
        result = isolated(time_attention, threads, runs, sweeps, progress=progress)

    output.emit(result, lambda: attention_document(result, runs), lambda: [asdict(row) for row in result.results])
    suggest(output, "compare them in a model", "bench", "demo", "--flash-attn", "on,off", "--depth", "2k")
