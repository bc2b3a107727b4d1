"""A profile as people read it."""

import math
import re
from typing import Any

from msgspec.structs import asdict, replace

from llmtop.engine import __version__
from llmtop.engine.adapters import uses_ggml
from llmtop.engine.analysis.report_format import Hotspot, Phase, Report
from llmtop.engine.analysis.roofline import WORDS_OF_DISTANCE
from llmtop.engine.analysis.verdict import has_only_unknown_graphs
from llmtop.engine.analysis.wording import counted
from llmtop.engine.common.redaction import shareable
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.exports import devices, ledger, models, polled, server, symptoms
from llmtop.exports.document import Document, Facts, Folded, Lines, Table, with_text_changed
from llmtop.exports.plain import unfolded
from llmtop.exports.summary import speed_of, summary
from llmtop.tui.text import MISSING, figure, megabytes, number, parameters, percent, size, token_text

COUNTED = (
    "* counted from shapes and types; GB/s and GFLOP/s divide such counts by measured times. All else is measured."
)
COUNTED_FROM_OUTSIDE = "* counted from the shapes and types in the model file."
COUNTED_IN_BRIEF = "* counted from shapes and types, as are the bytes behind GB/s and a roof."
COUNTED_WITHOUT_STAR = "The bytes behind GB/s and a roof are counted from shapes and types."
STAR = re.compile(r"\w\*")  # as in "bytes*", and not in a masked key
FINDINGS_ON_A_SCREEN = 2
LARGEST_STAGES = 5
REST = "Full report"
CSV_COLUMNS = (*Hotspot.__struct_fields__, "phase", "model", "engine", "threads")


def shape_of(model: ModelInfo) -> str:
    """Give a model's architecture and sizes in one line."""
    sizes = {"layers": model.layers, "wide": model.width, "heads": model.heads, "KV heads": model.kv_heads}
    sizes |= {"experts": model.experts, "used": model.experts_used, "tokens": model.vocabulary}
    counts = (f"{count:,} {name}" for name, count in sizes.items() if count)
    return ", ".join(filter(None, [model.architecture, f"{parameters(model.parameters)} parameters", *counts]))


def setup(report: Report) -> Facts:
    """Describe the model, engine and machine of llmtop's own run."""
    settings = report.settings
    machine = report.machine
    flash = {True: "on", False: "off", None: "auto"}[settings.flash_attention]
    options = (
        f"context {settings.context:,}, batch {settings.batch}, {settings.cache_type} cache, flash attention {flash}"
    )
    times = {"load": report.load_s, "compile": report.compile_s, "warm-up": report.warmup_s}
    return Facts(
        "Setup",
        [
            ("name in file", report.model.name),
            ("model", shape_of(report.model)),
            ("weights", f"{size(report.model.weight_bytes)}: {report.model.mix}"),
            ("engine", f"{report.engine_info.title} {report.engine_info.version}, {counted(report.threads, 'thread')}"),
            ("settings", options),
            ("machine", f"{machine.processor}, {counted(machine.cores, 'core')}, {size(machine.memory_bytes)}"),
            ("apart", ", ".join(f"{name} {figure(seconds, 's')}" for name, seconds in times.items())),
        ],
    )


def known_settings(report: Report) -> str:
    """Only the probe measures a server's settings. From outside, all but the context stand in its flags."""
    settings = report.settings
    if not settings.context or not report.models or (report.source.kind == "server" and not uses_ggml(report.engine)):
        return ""
    if report.source.kind == "server":
        return f"context {settings.context:,} for each request"
    options = [f"context {settings.context:,}"]
    if settings.batch:
        options.append(f"micro-batch {settings.batch}")  # This is llama-server's -ub, and not its -b.
    options.append(f"{settings.cache_type} cache")
    if settings.flash_attention is not None:
        options.append(f"flash attention {'on' if settings.flash_attention else 'off'}")
    return ", ".join(options)


def server_setup(report: Report) -> Facts:
    """Describe a watched program and its main model, as far as they are known."""
    model = report.model
    machine = report.machine
    pairs = [("program", server.source_line(report)), ("flags", server.flags_line(report.flags))]
    if model.parameters:
        pairs.append(("model", shape_of(model)))
    if model.weight_bytes:
        pairs.append(("weights", f"{size(model.weight_bytes)}: {model.mix}"))
    engine = [report.engine_info.title]
    if report.threads:
        engine.append(counted(report.threads, "thread"))
    if engine != [report.source.program]:
        pairs.append(("engine", ", ".join(engine)))
    pairs.append(("settings", known_settings(report)))
    if report.source.pid:  # Without a process, the server may run on another machine than this one.
        hardware = [machine.processor, counted(machine.cores, "core")]
        if machine.memory_bytes:
            hardware.append(size(machine.memory_bytes))
        pairs.append(("machine", ", ".join(hardware)))
    return Facts(model.short_name, [pair for pair in pairs if pair[1]])


def without_gaps(part: Facts | Table) -> Facts | Table:
    """Leave out the facts that hold an unknown figure, and leave a table's unknown cells empty.

    A row or a named column in which nothing is known is left out too.
    """
    if isinstance(part, Facts):
        return Facts(part.title, [pair for pair in part.pairs if MISSING not in pair[1]])
    rows = [["" if cell == MISSING else cell for cell in row] for row in part.rows]
    rows = [row for row in rows if any(row[1:])]
    kept = [place for place, name in enumerate(part.columns) if name == "<" or any(row[place] for row in rows)]
    columns = [part.columns[place] for place in kept]
    return Table(part.title, columns, [[row[place] for place in kept] for row in rows])


def other_phase(report: Report, name: str) -> str:
    """Describe a phase that is neither prefill nor decode."""
    phase = report.other_phases[name]
    if not phase.generated_tokens:
        return f"{figure(report.phases[f'{name}_ms'], 'ms')} a run"
    tokens = f"{phase.tokens - phase.generated_tokens:,} prompt and {phase.generated_tokens:,} generated tokens"
    return f"{figure(phase.tok_s, 'tok/s')} for {tokens} that shared their passes"


def speed(report: Report) -> Facts:
    """Give each phase's speed, and the latency of a token."""
    latency = report.decode.latency_ms
    ranks = ", ".join(f"{name} {figure(getattr(latency, name))}" for name in ("min", "p50", "p95", "p99", "max"))
    few = f" ({counted(latency.samples, 'sample')}: too few for {', '.join(latency.too_few_for)})"
    pairs = [(name, other_phase(report, name)) for name in report.other_phases]
    pairs += [
        ("prefill", speed_of(report.prefill)),
        ("first token", figure(report.ttft_ms, "ms")),
        ("decode", speed_of(report.decode)),
        ("forward only", figure(report.decode.forward_tok_s, "tok/s")),
        ("latency, ms", ranks + few if latency.too_few_for else ranks),
    ]
    if report.audio_s:
        pairs += [("real-time factor", f"{figure(report.rtf)} for {figure(report.audio_s, 's')} of audio")]
        pairs += [("transcript", report.text.strip())]
    return Facts(f"Speed over {counted(report.runs, 'run')}", pairs)


def times_table(name: str, phase: Phase) -> Table:
    """List the time of each stage of a phase."""
    rows = [
        [row.name, row.group, figure(row.ms_per_token), percent(row.share, 1), f"{row.calls:,}"]
        + [figure(value) for value in (row.total_ms, row.mean_us, row.min_us, row.max_us)]
        for row in phase.stages
    ]
    rest = [["unattributed", "", "", percent(phase.unattributed_share, 1), *[""] * 5]] if rows else []
    columns = "<stage", "<group", "ms/tok", "share", "calls", "total ms", "mean µs", "min µs", "max µs"
    return Table(f"Stages of {name}", columns, rows + rest)


def rates_table(name: str, phase: Phase) -> Table:
    """List the bytes and arithmetic of each stage of a phase, and how near it comes to its roof."""
    rows = [
        [
            row.name,
            "+".join(row.types),
            size(row.bytes_per_token),
            figure(row.gb_s),
            figure(row.macs_per_token and row.macs_per_token / 1e6),
            figure(row.gflop_s),
            figure(row.ns_per_weight),
            row.bound or "n/a",
            percent(row.efficiency),
        ]
        for row in phase.stages
    ]
    columns = "<stage", "<type", "bytes*", "GB/s", "MMACs*", "GFLOP/s", "ns/wt", "<bound", "roof"
    return Table(f"Work of {name}, for each token", columns, rows)


def groups_table(report: Report) -> Table:
    """List the time of each group of stages, such as attention, in each phase."""
    rows = [
        [name, row.name, figure(row.ms_per_token), percent(row.share, 1), figure(row.gb_s), figure(row.gflop_s)]
        for name, phase in report.measured_phases().items()
        for row in phase.groups
    ]
    return Table("Groups", ("<phase", "<group", "ms/tok", "share", "GB/s", "GFLOP/s"), rows)


def layers_table(phase: Phase) -> Table:
    """List the time of each layer. The table is in two halves, side by side."""
    cells = [
        [
            str(row.layer),
            figure(row.ms_per_token),
            figure(row.gb_s),
            percent(row.deviation, 0, "+"),
            "◀" if row.outlier else "",
        ]
        for row in phase.layers
    ]
    half = math.ceil(len(cells) / 2)
    rows = [left + right for left, right in zip(cells[:half], [*cells[half:], [""] * 5], strict=False)]
    return Table("Layers of decode (◀ marks an outlier)", ("layer", "ms/tok", "GB/s", "vs median", "<") * 2, rows)


def roofline(report: Report) -> Facts:
    """Set what decode reached against this machine's measured peaks."""
    roof = report.roofline
    rates = (
        figure(roof.peak_gb_s, "GB/s"),
        figure(roof.peak_gflop_s, "GFLOP/s"),
        figure(roof.peak_integer_gop_s, "integer GOP/s"),
    )
    thresholds = ", ".join(f"{grade} ≥ {least:.0%}" for grade, least in roof.grade_thresholds.items() if least)
    pairs = [
        ("peaks", ", ".join(rates)),
        ("reached", f"{figure(roof.gb_s, 'GB/s')}, {figure(roof.gflop_s, 'GFLOP/s')}"),
        (
            "intensity*",
            f"{figure(roof.intensity, 'FLOP/byte')}; ridge {figure(roof.ridge)}; bound by {roof.bound or 'n/a'}",
        ),
        ("ceiling*", figure(roof.ceiling_tok_s, "tok/s")),
        ("efficiency", f"{percent(roof.efficiency)}, grade {roof.grade or 'n/a'} ({thresholds})"),
    ]
    pairs += [(f"{percent(share)} beyond it", WORDS_OF_DISTANCE[part]) for part, share in roof.distance.items()]
    return Facts("Roofline of decode", [*pairs, ("note", roof.note)] if roof.note else pairs)


def memory(report: Report) -> Facts:
    """Give the memory and the page faults of llmtop's own run."""
    use = report.memory
    return Facts(
        "Memory",
        [
            ("peak RSS", megabytes(use.peak_rss_mb)),
            ("weights", f"{megabytes(use.weights_mapped_mb)} mapped*, {megabytes(use.weights_resident_mb)} resident"),
            ("KV cache*", f"{megabytes(use.kv_cache_mb)} in use"),
            ("page faults", f"{number(use.minor_faults, 0)} minor, {number(use.major_faults, 0)} major"),
        ],
    )


def slowest(report: Report) -> Table:
    """List the slowest tokens, with the stage that grew most in each."""
    rows = [
        [
            str(token.run),
            str(token.position),
            token_text(token.text),
            figure(token.ms),
            figure(token.times_median),
            token.stage or "not traced",
            figure(token.stage_extra_ms),
            f"{number(token.minor_faults, 0)}/{number(token.major_faults, 0)}",
            number(token.involuntary_switches, 0),
        ]
        for token in report.slowest
    ]
    columns = "run", "pos", "<token", "ms", "× p50", "<grew", "by ms", "faults min/maj", "switches"
    return Table("Slowest tokens", columns, rows)


def assertions(report: Report) -> Table:
    """List each gate with its verdict."""
    gates = [
        [
            gate.name,
            f"{gate.comparison} {gate.expected:g} {gate.unit}",
            figure(gate.actual, gate.unit),
            "pass" if gate.passed else "FAIL",
        ]
        for gate in report.assertions
    ]
    return Table("Assertions", ("<gate", "expected", "actual", "<result"), gates)


def has_star(parts: Document) -> bool:
    """Tell whether any label, value or column of some parts is marked as counted."""
    words: list[str] = []
    for part in unfolded(parts):
        if isinstance(part, Facts):
            words += [word for pair in part.pairs for word in pair]
        elif isinstance(part, Table):
            words += part.columns
    return any(STAR.search(word) for word in words)


def counted_note(report: Report, shown: Document, footnote: str) -> list[str]:
    """Say which of the figures that are shown were counted. The footnote needs a star to explain."""
    if has_star(shown):
        return [footnote]
    has_rates = any(stage.gb_s for stage in report.stages or report.prefill.stages)
    return [COUNTED_WITHOUT_STAR] if has_rates else []


def notes(report: Report, shown: Document) -> Lines:
    """Explain the parts that are shown. The summary of llmtop's own run holds the report's notes already."""
    if report.source.kind == "own":
        lines = [f"Profiling took {percent(report.overhead_share, 2)} of a traced token."]
    else:
        lines = list(report.notes)
    if report.source.kind == "probe" and report.serving.ttft_ms.samples and not has_arrivals(report):
        lines.append("No arrival was seen, so TTFT starts at a request's first pass and leaves out any queue.")
    lines += counted_note(report, shown, COUNTED_FROM_OUTSIDE if report.source.kind == "server" else COUNTED)
    if any((row.efficiency or 0) > 1 for phase in report.measured_phases().values() for row in phase.stages):
        lines.append("A stage above 100% of its roof found its data in cache.")
    if report.focus != "all":
        lines.append(f"Only stages in the focus '{report.focus}' are listed.")
    return Lines("Notes", lines)


def has_arrivals(report: Report) -> bool:
    return any(request.waits.queue_s is not None for request in report.slowest_requests)


def stage_tables(report: Report) -> list[Table]:
    """Give the tables that divide the passes' time, decode's first."""
    tables = []
    for name, phase in reversed(report.measured_phases().items()):
        tables += [times_table(name, phase), rates_table(name, phase)]
    return [*tables, groups_table(report), layers_table(report.decode)]


def largest_stages(report: Report) -> Table:
    """List the few stages that take most of a token, or of a prompt if no token was generated."""
    stages = report.stages or report.prefill.stages
    rows = [
        [stage.name, figure(stage.ms_per_token), percent(stage.share, 1), figure(stage.gb_s), percent(stage.efficiency)]
        for stage in stages[:LARGEST_STAGES]
    ]
    title = f"Largest stages of {'a token' if report.stages else 'prefill'}"
    if report.focus != "all":
        title += f", in the focus '{report.focus}'"
    return Table(title, ("<stage", "ms/tok", "share", "GB/s", "of its roof"), rows)


def server_answer(report: Report, most_findings: int | None = None) -> Document:
    """Give what every report of a watched program begins with. With few findings, it fits one screen."""
    findings = server.findings(report.findings)
    shown = findings[:most_findings]
    return [
        Lines("", [report.verdict or ""]),
        ledger.bar(report.waits),
        *shown,
        Lines("", [finding.title for finding in findings[len(shown) :]]),
        ledger.incidents(report),
        server.headline(report),
    ]


def server_figures(report: Report) -> Document:
    """Give the setup and the main figures of a watched program."""
    if report.source.kind == "server":
        figures = [polled.speed(report), polled.traffic(report)]
    else:
        figures = [server.requests(report), server.passes(report)]
    return [
        without_gaps(models.models_table(report)),
        server_setup(report),
        *figures,
        *devices.parts(report),
        without_gaps(largest_stages(report)),
        ledger.slowest_requests(report),
        server.slowest_passes(report),
    ]


def server_details(report: Report) -> Document:
    """Give the rest of the report of a watched program."""
    tables: list[Facts | Table] = [*stage_tables(report)]
    if report.decode.stages and report.roofline.peak_gb_s:
        tables.append(roofline(report))
    return [
        symptoms.load(report),
        symptoms.process(report),
        server.parts_of_a_token(report),
        *map(without_gaps, tables),
    ]


def own_details(report: Report) -> Document:
    """Give all that the summary of llmtop's own run leaves out."""
    parts: Document = [setup(report), speed(report), *stage_tables(report), roofline(report), memory(report)]
    return [*parts, notes(report, parts)]


def document(report: Report, *, full: bool = True, fold: bool = False) -> Document:
    """Lay out a report, with its answer first and its gates last.

    The details are shown if `full` is set, folded if only `fold` is, and otherwise left out.
    """
    if report.source.kind == "own":
        answer = summary(report, full=full or fold)
        answer += [largest_stages(report), *devices.parts(report), slowest(report)]
        details = own_details(report)
        closing = Lines("", [] if full else counted_note(report, answer, COUNTED_IN_BRIEF))
    elif full or fold:
        answer = [*server_answer(report), *server_figures(report)]
        details = server_details(report)
        closing = notes(report, [*answer, *details])
    else:
        doubts = [note for note in report.notes if note in report.engine_info.notes or report.passes.dropped]
        closing = Lines("", [*doubts, "--full adds the setup, the slowest requests and every table."])
        needs_table = report.has_several_models or has_only_unknown_graphs(report)
        several = [without_gaps(models.models_table(report))] if needs_table else []
        return [*server_answer(report, FINDINGS_ON_A_SCREEN), *several, closing, assertions(report)]
    if not full:
        details = [Folded(REST, details)] if fold else []
    return [*answer, *details, closing, assertions(report)]


def bug_report(report: Report, *, full: bool = False) -> Document:
    """Lay out a page on a watched program, with no home folder and no secret, and without the server's URL."""
    report = replace(report, source=replace(report.source, url=None))
    *page, gates = document(report, full=full, fold=True)
    return with_text_changed([*page, Lines("", [f"Written by llmtop {__version__}."]), gates], shareable)


def rows(report: Report) -> list[dict[str, Any]]:
    """Give the CSV, with a row for each stage of each phase. Decode comes first."""
    return [
        asdict(row) | {"phase": name, "model": report.model.name, "engine": report.engine, "threads": report.threads}
        for name, phase in reversed(report.measured_phases().items())
        for row in phase.stages
    ]
