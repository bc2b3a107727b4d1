"""llmtop diff"""

from typing import Any

import click

from llmtop.commands.reporting import EXIT_CODES
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import DEFAULT_THRESHOLD
from llmtop.options.groups import output_options
from llmtop.options.values import PATH, ListOf, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import warn
from llmtop.recordings import one_model_of, read
from llmtop.shell_words import as_argument

PERCENT: dict[str, Any] = {"type": Number(0, 1000), "metavar": "PERCENT"}


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--threshold", **PERCENT, help=f"The least change that matters. Default: {DEFAULT_THRESHOLD * 100:g}.")
@click.option("--drift", **PERCENT, help="The most that the machine drifted, beyond what the recordings measured.")
@click.option("--fail-on-regression", "gate", **PERCENT, help="That threshold; exit 1 if B is slower, 4 if undecided.")
@click.option(
    "--served-model",
    "served_models",
    type=ListOf(str, unique=False),
    metavar="NAME[,NAME]",
    help="Of recordings with several models: the name or id of one, or of one for each side.",
)
@output_options()
def diff(
    a: str,
    b: str,
    threshold: float | None,
    drift: float | None,
    gate: float | None,
    served_models: list[str] | None,
    output: Output,
) -> int:
    """What changed between two recordings, and whether it is more than noise.

    \b
    Examples:
      llmtop diff before.json after.json
      llmtop diff before.json after.json --fail-on-regression 5
      llmtop diff server-a.json server-b.json --fail-on-regression 5 --drift 2
      llmtop diff ollama.json ollama.json --served-model qwen3,gemma3
    """
    from llmtop.engine.analysis.diff import compare
    from llmtop.exports.diff import csv_rows, document, last_line

    output.refuse_to_overwrite(a, b)
    if gate is not None:
        if threshold not in (None, gate):
            raise InputError("--fail-on-regression sets the threshold too. Give only one of the two.")
        threshold = gate
    least_change = DEFAULT_THRESHOLD if threshold is None else threshold / 100
    if served_models and len(served_models) > 2:
        raise InputError("--served-model takes one name, or one for each of the two recordings.")
    first = one_model_of(read(a, warn), served_models[0] if served_models else None)
    second = one_model_of(read(b, warn), served_models[-1] if served_models else None)
    result = compare(first, second, least_change, None if drift is None else drift / 100)

    output.emit(result, lambda: document(result, is_gate=gate is not None), lambda: csv_rows(result))
    if gate is None:
        if not served_models:  # A replay's baseline is always the main model.
            suggest(output, "see them side by side", "replay", as_argument(b), "--baseline", as_argument(a))
        return 0
    if not output.is_shown:
        click.echo(last_line(result, is_gate=True), err=True)
    return EXIT_CODES[result.outcome]
