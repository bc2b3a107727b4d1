"""llmtop diff"""

from typing import Any

import click
from msgspec.structs import asdict

from engine.errors import InputError
from engine.settings import DEFAULT_DRIFT, DEFAULT_THRESHOLD
from llmtop.groups import output_options
from llmtop.output import Output
from llmtop.terminal import warn
from llmtop.values import PATH, Number

PERCENT: dict[str, Any] = {"type": Number(0, 1000), "metavar": "PERCENT"}


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--threshold", **PERCENT, help=f"The least change that matters. Default: {DEFAULT_THRESHOLD * 100:g}.")
@click.option("--drift", **PERCENT, default=DEFAULT_DRIFT * 100, show_default=True, help="Allowed between recordings.")
@click.option("--fail-on-regression", "gate", **PERCENT, help="That threshold; exit 1 if B or a stage is slower.")
@output_options()
def diff(a: str, b: str, threshold: float | None, drift: float, gate: float | None, output: Output) -> int:
    """What changed between two recordings, and whether it is more than noise.

    \b
    Examples:
      llmtop diff before.json after.json
      llmtop diff before.json after.json --fail-on-regression 5
    """
    from engine.analysis.diff import compare
    from llmtop.api import read
    from llmtop.exports.diff import document

    output.refuse_to_overwrite(a, b)
    if len(thresholds := {percent / 100 for percent in (threshold, gate) if percent is not None}) > 1:
        raise InputError("--fail-on-regression sets the threshold too. Give only one of the two.")
    result = compare(read(a, warn), read(b, warn), next(iter(thresholds), DEFAULT_THRESHOLD), drift / 100)
    total = {"name": "total", "ratio": result.ratio, "interval": result.interval, "verdict": result.verdict}
    output.emit(result, lambda: document(result), lambda: [*map(asdict, result.stages), total])
    return int(gate is not None and result.regressed)
