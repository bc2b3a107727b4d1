"""llmtop verify"""

from typing import TYPE_CHECKING, NamedTuple

import click
from msgspec.structs import replace

from llmtop.commands.reporting import GATE_FAILED
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import ENGINES
from llmtop.exports.verify import csv_rows, document
from llmtop.options.groups import group, model_argument, output_options, run_options
from llmtop.options.table import ENGINE, PROMPT, Option
from llmtop.options.values import PATH, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import engine_flags, suggest
from llmtop.output.terminal import progress_bar
from llmtop.recordings import names_a_recording
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.engine.bench.verify_format import Verification

TOLERANCE_OPTIONS = {
    "max_kl": Option("--max-kl", Number(0), "NATS", "The mean KL that passes. Default: by weight type."),
    "tie": Option("--tie", Number(0), "LOGITS", "Top tokens this close may swap."),
    "max_error": Option("--max-error", Number(0), "SHARE", "A stage's error that is still noise."),
}


class Tolerances(NamedTuple):
    """How far the two sides may differ. None keeps the default."""

    max_kl: float | None = None
    tie: float | None = None
    max_error: float | None = None


def compare_outputs(
    model: str, against: str, run: RunOptions, tolerances: Tolerances, progress: Progress
) -> "Verification":
    """Compare in a process of its own."""
    from llmtop.engine.bench.verify import verify
    from llmtop.engine.common.child import isolated

    given = {"kl": tolerances.max_kl, "tie": tolerances.tie, "activation": tolerances.max_error}
    overrides = {name: value for name, value in given.items() if value is not None}
    # verify never uses a chat template, so --raw asks for what it does anyway.
    spec = run.with_load(replace(run.load, raw=False)).spec(model)
    return isolated(verify, spec, against, overrides, progress=progress)


def suggest_next(result: "Verification", model: str, against: str, run: RunOptions, output: Output) -> None:
    """Name the command that is likely to follow. The verdict decides, and so does what the model was compared with."""
    model = as_argument(model)
    engine = engine_flags(run.settings)
    is_another_model = against not in ("reference", *ENGINES) and not names_a_recording(against)
    if result.passed and is_another_model:
        suggest(output, "see which is faster", "bench", model, as_argument(against), *engine)
    elif result.passed:
        suggest(output, "see where its time goes", "profile", model, *engine)
    elif is_another_model:
        suggest(output, "compare their weight types", "info", model, as_argument(against))
    else:
        suggest(output, "see its likeliest tokens", "logits", model, *engine)


@click.command()
@model_argument
@click.option(
    "--against",
    type=PATH,
    default="reference",
    metavar="WHAT",
    help="llama.cpp, reference (default), OTHER.gguf or LOGITS.json.",
)
@run_options(*ENGINE, *PROMPT, "raw")
@group("tolerances", Tolerances, TOLERANCE_OPTIONS)
@output_options()
def verify(model: str, against: str, run: RunOptions, tolerances: Tolerances, output: Output) -> int:
    """Compare with another engine or file, and find where they diverge.

    \b
    Examples:
      llmtop verify model.gguf --against llama.cpp
      llmtop verify suspect.gguf --against good.gguf -f sample.txt
      llmtop verify model.gguf --against my-engine-logits.json
    """
    output.refuse_to_overwrite(model, against)
    with progress_bar() as progress:
        result = compare_outputs(model, against, run, tolerances, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    suggest_next(result, model, against, run, output)
    return 0 if result.passed else GATE_FAILED
