"""The result of `verify`, as a document and as the rows of a CSV."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from llmtop.exports.document import Document, Facts, Plot, Table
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


def csv_rows(result: "Verification") -> list[dict[str, Any]]:
    return [asdict(row) for row in result.positions]
