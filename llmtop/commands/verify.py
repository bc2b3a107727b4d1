"""llmtop verify"""

from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict, replace

from llmtop.exports.document import Document, Facts, Plot, Table
from llmtop.groups import model_argument, output_options, run_options
from llmtop.options import ENGINE, PROMPT
from llmtop.output import Output
from llmtop.requests import RunOptions
from llmtop.terminal import progress_bar
from llmtop.values import PATH, Number
from tui.text import number, percent

if TYPE_CHECKING:
    from engine.bench.verdict import Verification

POSITIONS_SHOWN = 12


def document(result: "Verification") -> Document:
    positions, tolerance = result.positions, result.tolerance
    worst = sorted(positions, key=lambda row: (row.verdict in ("same", "near tie"), -(row.kl or 0)))[:POSITIONS_SHOWN]
    rows = [
        [
            str(row.position),
            number(row.kl, 5),
            str(row.top),
            str(row.other_top),
            number(row.largest_difference, 3),
            row.verdict,
        ]
        for row in sorted(worst, key=lambda row: row.position)
    ]
    ties, differing = (sum(row.verdict == kind for row in positions) for kind in ("near tie", "differs"))
    facts = [
        ("model", result.model),
        ("against", result.against),
        (
            "mean KL",
            f"{number(result.kl_mean, 5, 'nats')} over {len(positions):,} positions; tolerance {tolerance.kl:g}",
        ),
        (
            "same top token",
            f"{percent(result.top1_agreement, 1)}; {ties} near ties (within {tolerance.tie:g}), {differing} real",
        ),
        ("result", "pass" if result.passed else "FAIL"),
    ]
    if first := result.first_divergence:
        place = [
            f"{name} {value}" for name in ("position", "layer", "stage") if (value := getattr(first, name)) is not None
        ]
        facts.append(("first divergence", f"{', '.join(place)}: {first.detail}"))
    errors = result.error_by_layer
    return [
        Table(
            "The positions that differ most",
            ("position", "KL", "top", "other top", "largest Δ logit", "<verdict"),
            rows,
        ),
        Plot(
            "Error by layer",
            "layer",
            {"relative error, %": ([*errors], [100 * e for e in errors.values()])} if errors else {},
        ),
        Facts("Verdict", facts),
    ]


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
    from engine.bench.verify import verify as compare
    from engine.child import isolated

    output.refuse_to_overwrite(model, against)
    tolerances = {"kl": kl, "tie": tie, "activation": activation}
    overrides = {name: value for name, value in tolerances.items() if value is not None}
    # verify never uses a chat template, so --raw asks for what it does anyway.
    spec = run.with_load(replace(run.load, raw=False)).spec(model)
    with progress_bar() as progress:
        result = isolated(compare, spec, against, overrides, progress=progress)
    output.emit(result, lambda: document(result), lambda: [asdict(row) for row in result.positions])
    return 0 if result.passed else 1
