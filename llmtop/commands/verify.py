"""llmtop verify"""

from typing import TYPE_CHECKING

import click

from llmtop.engine.common.settings import ENGINES
from llmtop.exports.verify import csv_rows, document
from llmtop.operations.recordings import names_a_recording
from llmtop.operations.reporting import GATE_FAILED
from llmtop.operations.verifying import compare_outputs
from llmtop.options.groups import model_argument, output_options, run_options
from llmtop.options.table import ENGINE, PROMPT
from llmtop.options.values import PATH, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import engine_flags, suggest
from llmtop.output.terminal import progress_bar
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.engine.bench.verify_format import Verification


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
@click.option(
    "--max-kl", "kl", type=Number(0), metavar="NATS", help="The mean KL that passes. Default: by weight type."
)
@click.option("--tie", type=Number(0), metavar="LOGITS", help="Top tokens this close may swap.")
@click.option("--max-error", "activation", type=Number(0), metavar="SHARE", help="A stage's error that is still noise.")
@output_options()
def verify(
    model: str,
    against: str,
    run: RunOptions,
    kl: float | None,
    tie: float | None,
    activation: float | None,
    output: Output,
) -> int:
    """Compare with another engine or file, and find where they diverge.

    \b
    Examples:
      llmtop verify model.gguf --against llama.cpp
      llmtop verify suspect.gguf --against good.gguf -f sample.txt
      llmtop verify model.gguf --against my-engine-logits.json
    """
    output.refuse_to_overwrite(model, against)
    with progress_bar() as progress:
        result = compare_outputs(model, against, run, {"kl": kl, "tie": tie, "activation": activation}, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    suggest_next(result, model, against, run, output)
    return 0 if result.passed else GATE_FAILED
