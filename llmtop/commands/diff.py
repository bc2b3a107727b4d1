"""llmtop diff"""

from typing import Any

import click
from msgspec.structs import asdict

from engine.errors import InputError
from engine.settings import DEFAULT_DRIFT, DEFAULT_THRESHOLD
from llmtop.groups import output_options
from llmtop.next_command import as_argument, suggest
from llmtop.output import Output
from llmtop.recordings import read
from llmtop.terminal import warn
from llmtop.values import PATH, Number

PERCENT: dict[str, Any] = {"type": Number(0, 1000), "metavar": "PERCENT"}


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--threshold", **PERCENT, help=f"The least change that matters. Default: {DEFAULT_THRESHOLD * 100:g}.")
@click.option("--drift", **PERCENT, default=DEFAULT_DRIFT * 100, show_default=True, help="Allowed between recordings.")
@click.option("--fail-on-regression", "gate", **PERCENT, help="That threshold; exit 1 on a slower phase or stage.")
@output_options()
def diff(a: str, b: str, threshold: float | None, drift: float, gate: float | None, output: Output) -> int:
    """What changed between two recordings, and whether it is more than noise.

    \b
    Examples:
      llmtop diff before.json after.json
      llmtop diff before.json after.json --fail-on-regression 5 --drift 0
    """
    from engine.analysis.diff import compare
    from llmtop.exports.diff import document, last_line

    output.refuse_to_overwrite(a, b)
    if gate is not None:
        if threshold not in (None, gate):
            raise InputError("--fail-on-regression sets the threshold too. Give only one of the two.")
        threshold = gate
    least_change = DEFAULT_THRESHOLD if threshold is None else threshold / 100
    result = compare(read(a, warn), read(b, warn), least_change, drift / 100)

    def rows() -> list[dict[str, Any]]:
        total, *others = result.phase_changes
        table = [asdict(stage) for stage in result.stages]
        for phase in (*others, total):
            name = "total" if phase is total else f"total ({phase.name})"
            figures = {"ratio": phase.ratio, "interval": phase.interval, "verdict": phase.verdict}
            table.append({"name": name, "phase": phase.name, **figures})
        return table

    output.emit(result, lambda: document(result, is_gate=gate is not None), rows)
    if gate is None:
        suggest(output, "see them side by side", "replay", as_argument(b), "--baseline", as_argument(a))
        return 0
    if not output.is_shown:
        click.echo(last_line(result, is_gate=True), err=True)
    return 1 if result.regressed else 0
