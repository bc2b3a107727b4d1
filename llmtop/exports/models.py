"""The parts of a report that tell a server's models apart."""

from llmtop.engine.analysis.report_format import ModelRow, Report
from llmtop.engine.analysis.totals import ratio
from llmtop.engine.analysis.verdict import has_only_unknown_graphs
from llmtop.exports.document import Table
from llmtop.tui.text import figure, number

LISTED_LOADS = 12  # An Ollama that swaps for each request has hundreds.
DESCRIBED = "◀"


def described_model(report: Report) -> str:
    """Name the model that the report describes, with its id if the name alone does not tell the load."""
    name = report.model.short_name
    namesakes = [row for row in report.models if row.short_name == name]
    described = [row for row in namesakes if row.is_described]
    if len(described) == 1 and len(namesakes) > 1:
        name += f" (id {described[0].id})"
    return name


def listed_loads(rows: list[ModelRow]) -> list[ModelRow]:
    """Choose the loads that worked most, in their first order. No model is left out for another's second load.

    A further load without any figure would only repeat a name.
    """
    by_work = sorted(rows, key=lambda row: (row.is_described, row.passes, row.requests or 0), reverse=True)
    busiest: dict[str, ModelRow] = {}  # by name
    for row in by_work:
        busiest.setdefault(row.short_name, row)
    with_figures = [row for row in by_work if row.passes or row.requests or row.prefill_tok_s or row.decode_tok_s]
    ids = list(dict.fromkeys(row.id for row in [*busiest.values(), *with_figures]))[:LISTED_LOADS]
    return [row for row in rows if row.id in ids]


def swept_flags(rows: list[ModelRow]) -> list[str]:
    """Name the flags whose values differ among the tests of llama-bench."""
    names = dict.fromkeys(name for row in rows for name in row.flags)
    return [name for name in names if len({row.flags.get(name) for row in rows}) > 1]


def graphs_table(report: Report) -> Table:
    """List the passes of graphs that llmtop cannot read, the costliest first."""
    rows = [
        [row.short_name, f"{row.passes:,}", figure(ratio(row.total_ms, row.passes)), figure(row.total_ms)]
        for row in sorted(report.models, key=lambda row: -row.total_ms)[:LISTED_LOADS]
    ]
    return Table("Graphs", ("<graph", "passes", "ms/pass", "total ms"), rows)


def models_table(report: Report) -> Table:
    """List what each load of a model did, if there are several."""
    if has_only_unknown_graphs(report):
        return graphs_table(report)
    loads = listed_loads(report.models) if len(report.models) > 1 else []
    has_roles = any(row.role != "main" for row in loads)
    has_passes = report.source.kind != "server"
    swept = swept_flags(loads) if "llama-bench" in (report.source.program or "") else []
    rows = [
        [
            row.short_name,
            f"{DESCRIBED} {row.id}" if row.is_described else str(row.id),
            " ".join(f"{name} {row.flags[name]}" for name in swept if name in row.flags),
            row.role if has_roles else "",
            number(row.requests, 0),
            f"{row.passes:,}" if has_passes else "",
            figure(row.prefill_tok_s),
            figure(row.decode_tok_s),
        ]
        for row in loads
    ]
    remarks = ["speeds in tok/s"] if any(row.prefill_tok_s or row.decode_tok_s for row in loads) else []
    remarks.append(f"{DESCRIBED} is described below")
    if any(row.role == "draft" for row in loads):
        remarks.append("a main model's time includes its draft's")
    if len(loads) < len(report.models):
        remarks.append(f"JSON has all {len(report.models):,} loads")
    columns = "<model", "id", "<setting", "<role", "requests", "passes", "prefill", "decode"
    return Table(f"Models ({'; '.join(remarks)})", columns, rows)
