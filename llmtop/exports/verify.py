"""The result of `verify`, as a document and as the rows of a CSV."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from llmtop.exports.document import Document, Facts, Plot, Table
from llmtop.tui.text import number, percent

if TYPE_CHECKING:
    from llmtop.engine.bench.verify_format import Verification

POSITIONS_SHOWN = 12
HARMLESS_VERDICTS = ("same", "near tie")
# Rounding activations to 8 bits can cost a sound model almost one nat at an unusual token. A mean over this many
# positions keeps one such token within the tolerance of quantized files.
POSITIONS_FOR_A_MEAN = 32


def positions_table(result: "Verification") -> Table:
    """List the worst positions: first those with another top token, and then those with the largest KL divergence."""
    ranked = sorted(result.positions, key=lambda row: (row.verdict in HARMLESS_VERDICTS, -(row.kl or 0)))
    rows = []
    for row in sorted(ranked[:POSITIONS_SHOWN], key=lambda row: row.position):
        tops = [str(row.top), str(row.other_top)]
        rows.append([str(row.position), number(row.kl, 5), *tops, number(row.largest_difference, 3), row.verdict])
    columns = ("position", "KL", "top", "other top", "largest Δ logit", "<verdict")
    return Table("The positions that differ most", columns, rows)


def error_plot(result: "Verification") -> Plot:
    """Plot the relative error of each layer, if the layers could be compared."""
    plot = Plot("Error by layer", "layer", {})
    if errors := result.error_by_layer:
        plot.series["relative error, %"] = (list(errors), [100 * error for error in errors.values()])
    return plot


def fails_by_a_short_mean(result: "Verification") -> bool:
    """Tell whether only the mean KL divergence fails, and it rests on too few positions."""
    is_short = len(result.positions) < POSITIONS_FOR_A_MEAN
    return is_short and not result.passed and all(row.verdict in HARMLESS_VERDICTS for row in result.positions)


def verdict_facts(result: "Verification") -> Facts:
    """Say how far the two sides agree, and where they first diverge."""
    tolerance = result.tolerance
    verdicts = [row.verdict for row in result.positions]
    mean_kl = f"{number(result.kl_mean, 5, 'nats')} over {len(verdicts):,} positions; tolerance {tolerance.kl:g}"
    swaps = f"{verdicts.count('near tie')} near ties (within {tolerance.tie:g}), {verdicts.count('differs')} real"
    facts = [
        ("model", result.titles[0]),
        ("against", result.titles[1]),
        ("mean KL", mean_kl),
        ("same top token", f"{percent(result.top1_agreement, 1)}; {swaps}"),
        ("result", "pass" if result.passed else "FAIL"),
    ]
    if first := result.first_divergence:
        coordinates = {"position": first.position, "layer": first.layer, "stage": first.stage}
        place = ", ".join(f"{name} {value}" for name, value in coordinates.items() if value is not None)
        facts.append(("first divergence", f"{place}: {first.detail}"))
    if fails_by_a_short_mean(result):
        facts.append(("caution", "Rounding alone can fail so few positions. Give a longer prompt, or none."))
    return Facts("Verdict", facts)


def document(result: "Verification") -> Document:
    return [verdict_facts(result), positions_table(result), error_plot(result)]


def csv_rows(result: "Verification") -> list[dict[str, Any]]:
    return [asdict(row) for row in result.positions]
