"""A benchmark as people read it."""

from collections.abc import Sequence

from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.axes import ENGINE, MODEL, SWEPT_AXES, THREADS, Axis, show_gpu_layers, show_switch
from llmtop.engine.bench.benchmark_format import Benchmark, Phase, Result, is_speech
from llmtop.engine.bench.cells import Cell, axes_of, varying
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.records.names import short_names
from llmtop.exports.bench_answer import kl_in_words, kl_scale, leader_line
from llmtop.exports.bench_gate import gate_facts, gate_line, gate_summary
from llmtop.exports.bench_names import rival_names, short_labels, short_values
from llmtop.exports.charts import bars
from llmtop.exports.document import Code, Document, Facts, Lines, Plot, Table
from llmtop.tui.text import figure, megabytes, number, percent, size

SAME_WEIGHTS = {True: "", False: "; NOT the same weights", None: "; its weights could not be compared"}


def spread(mean: float | None, deviation: float | None) -> str:
    """Returns a mean with its deviation, such as `41.2 ± 0.3`."""
    if deviation is None:
        return figure(mean)
    return f"{figure(mean)} ± {figure(deviation)}"


def speed_ratio(result: Result) -> str:
    """Returns a cell's speed as a ratio to the first cell's, with its interval."""
    if not result.runs:
        return "failed"
    ratio = number(result.ratio, 2)
    return f"{ratio} ({interval_text(result.ratio_interval)})" if result.ratio_interval else ratio


def optional_columns(cells: list[Cell]) -> list[Axis]:
    """Returns the axes that need a column, besides the model, the engine and the threads, which always have one."""
    differing = varying(cells)
    candidates = [axis for axis in axes_of(cells) if axis.flag and axis not in (ENGINE, THREADS)]
    # A flag from outside the table is shown even with one value, because it is never a default.
    return [axis for axis in candidates if axis in differing or axis.place == "flags"]


def results_table(results: list[Result], cells: list[Cell]) -> Table:
    """Returns the main table, with one row for each cell."""
    axes = optional_columns(cells)
    has_rtf = is_speech(results)
    columns = ["#", "<model", f"<{ENGINE.title}", THREADS.title]
    columns += [axis.title for axis in axes]
    columns += ["decode tok/s", "prefill tok/s"]
    if has_rtf:
        columns.append("RTF")
    columns += ["TTFT ms", "peak RSS", "<speed ÷ first (99%)"]

    names = short_values(cells, MODEL)
    values = [short_values(cells, axis) for axis in axes]
    rows = []
    for index, result in enumerate(results):
        row = [str(index + 1), names[index], result.engine, str(result.threads or "auto")]
        row += [column[index] for column in values]
        row.append(spread(result.decode_tok_s, result.decode_deviation))
        row.append(spread(result.prefill_tok_s, result.prefill_deviation))
        if has_rtf:
            row.append(figure(result.rtf))
        row += [figure(result.ttft_ms), megabytes(result.peak_rss_mb), speed_ratio(result)]
        rows.append(row)
    return Table("Results", columns, rows)


def failures(results: list[Result]) -> Lines:
    """Returns the cause of each failure, by its number in the main table."""
    return Lines("Failures", [f"#{place}: {row.error}" for place, row in enumerate(results, start=1) if row.error])


def quality_parts(benchmark: Benchmark) -> Document:
    """Returns one row for each model whose answers were compared with the reference's, and the scale of its words."""
    compared = [result for result in benchmark.results if result.top1_agreement is not None]
    if not compared:
        return []
    reference, *names = short_names([benchmark.quality_reference, *(result.model for result in compared)])
    rows = {}
    for name, result in zip(names, compared, strict=True):
        change = "the reference" if name == reference else kl_in_words(result.kl_mean)
        figures = [size(result.weight_bytes), number(result.kl_mean, 4), change, percent(result.top1_agreement, 1)]
        rows[name] = [name, *figures, result.types or ""]
    columns = ["<model", "size", "mean KL", "<change", "same top token", "<types"]
    return [Table(f"Quality against {reference}", columns, list(rows.values())), Lines("", [kl_scale()])]


def depth_lines(results: list[Result]) -> Lines:
    """Says how long each of llmtop's cells took to read the tokens of its depth."""
    lines = []
    for place, row in enumerate(results, start=1):
        if row.depth_s:
            speed = figure(row.depth / row.depth_s)
            lines.append(f"#{place} read {counted(row.depth, 'token')} in {figure(row.depth_s)} s ({speed} tok/s).")
    return Lines("Reading the depth, which is in no figure above", lines)


def sweep_parts(benchmark: Benchmark, cells: list[Cell], axis: Axis) -> Document:
    """Returns the plot, the table and the explanations of the sweeps along one axis."""
    measure = "Real-time factor" if is_speech(benchmark.results) else "Decode tok/s"
    has_efficiency = axis.sweep == "scaling"
    columns = ["<", axis.title, "speed-up"]
    if has_efficiency:
        columns.append("parallel efficiency")

    measured = [cell for cell in cells if cell.speed]
    others = [other for other in varying(measured) if other != axis]
    labels = dict(zip((cell.label(others) for cell in cells), short_labels(cells, others), strict=True))

    series: dict[str, tuple[Sequence[float], Sequence[float]]] = {}
    rows = []
    explanations = []
    for sweep in benchmark.sweeps:
        if sweep.axis != axis.title:
            continue
        label = labels[sweep.label]
        values = [point.value for point in sweep.points]
        figures = [point.rtf or point.decode_tok_s for point in sweep.points]
        series[label or measure] = (values, figures)
        for point in sweep.points:
            row = [label, str(point.value), f"{point.speedup:.2f}×"]
            if has_efficiency:
                row.append(percent(point.efficiency))
            rows.append(row)
        explanations.append(f"{label}: {sweep.explanation}" if label else sweep.explanation)
    return [Plot(f"{measure} by {axis.title}", axis.title, series), Table("", columns, rows), Lines("", explanations)]


def method_lines(benchmark: Benchmark, may_stop_early: bool) -> Lines:
    """Returns how the figures were taken, with one line for each engine or program."""
    machine = benchmark.machine
    runs = counted(max(result.runs for result in benchmark.results), "interleaved run")
    lines = [f"Mean ± deviation of {runs} on {machine.processor}, {counted(machine.cores, 'core')}."]
    for result in benchmark.results:
        source = f"{result.version} ({result.program})" if result.program else result.version
        line = f"{source}: {result.includes}{SAME_WEIGHTS[result.same_weights]}."
        if result.runs and line not in lines:
            lines.append(line)
    if may_stop_early:
        lines.append("The intervals are widened, because the figures could end the rounds.")
    return Lines("What the figures include", lines)


def settings_table(results: list[Result], cells: list[Cell]) -> Table:
    """Returns the settings of each side. It is empty without an outside program, which alone has its own defaults."""
    rows = []
    if any(cell.is_peer for cell in cells):
        for place, row in enumerate(results, start=1):
            flash = None if row.flash_attn is None else show_switch(row.flash_attn)
            layers = None if row.gpu_layers is None else show_gpu_layers(row.gpu_layers)
            values = (row.threads, row.context, row.batch, flash, row.cache_type, layers)
            shown = ["?" if value is None else str(value) for value in values]
            rows.append([str(place), row.engine, *shown, row.device or ""])
    columns = ["#", "<engine", "threads", "context", "batch", "flash-attn", "cache-type", "gpu-layers", "<device"]
    return Table("Settings of each side (? is the program's own choice, which it does not report)", columns, rows)


def against_the_first(results: list[Result]) -> list[str]:
    """Puts the table's last column into words. A cell differs from the first if its interval leaves out 1."""
    measured = [(f"#{place}", result) for place, result in enumerate(results, start=1) if result.runs]
    if len(measured) < 2:
        return []
    first, _ = measured[0]
    groups: dict[str, list[str]] = {}
    for place, result in measured[1:]:
        if result.ratio_interval is None:
            heading = f"Too few runs to compare with {first}"
        elif result.ratio_interval[0] > 1:
            heading = f"Faster than {first}"
        elif result.ratio_interval[1] < 1:
            heading = f"Slower than {first}"
        else:
            heading = f"Cannot be told from {first} by these runs"
        groups.setdefault(heading, []).append(f"{place} ({number(result.ratio, 2)}×)")
    return [f"{heading}: {', '.join(places)}." for heading, places in groups.items()]


def speed_in(phase: Phase, result: Result) -> str:
    """Returns a cell's figure for one phase, with its unit."""
    if phase == "transcription":
        return f"a real-time factor of {figure(result.rtf)}"
    return f"{figure(result.decode_tok_s if phase == 'decode' else result.prefill_tok_s)} tok/s"


def leader_facts(benchmark: Benchmark, cells: list[Cell]) -> Facts:
    """Returns the leader of each phase under each load. Cells without a rival get their speeds instead."""
    loads = short_labels(cells, [axis for axis in varying(cells) if axis.place == "load"])
    names = rival_names(cells)
    pairs = []
    for leader in benchmark.leaders:
        speed = speed_in(leader.phase, benchmark.results[leader.fastest])
        pairs.append((f"{leader.phase} {loads[leader.fastest]}".strip(), leader_line(leader, names, speed)))
    if not pairs:
        phases: list[Phase] = ["transcription"] if is_speech(benchmark.results) else ["decode", "prefill"]
        for name, load, result in zip(short_values(cells, MODEL), loads, benchmark.results, strict=True):
            if result.runs:
                speeds = ", ".join(f"{phase} at {speed_in(phase, result)}" for phase in phases)
                pairs.append((f"{name} {load}".strip(), speeds))
    return Facts("", pairs)


def caveats(benchmark: Benchmark) -> Lines:
    """Warns against carrying a ranking of files over to another engine, whose kernels suit other types."""
    measured = [result for result in benchmark.results if result.runs]
    engines = {result.engine for result in measured}
    if len(engines) != 1 or len({result.model for result in measured}) < 2:
        return Lines("", [])
    (engine,) = engines
    line = f"These are the speeds of {engine}. Another engine may rank the files differently"
    return Lines("", [f"{line}: try --engine numpy,llama.cpp." if engine == "numpy" else f"{line}."])


def document(benchmark: Benchmark, cells: list[Cell]) -> Document:
    """Returns the whole report of a benchmark, answer first. The cells are in the order of its results."""
    results = benchmark.results
    gate = benchmark.gate
    parts: Document = []
    if gate:
        parts.append(gate_summary(benchmark, gate))
    else:
        parts += [leader_facts(benchmark, cells), caveats(benchmark)]
        if benchmark.recommendation:
            parts.append(Code("Fastest", [benchmark.recommendation]))
    for phase in ("decode", "prefill"):
        speeds = [getattr(row, f"{phase}_tok_s") for row in results]
        parts.append(bars(f"Speed of {phase}", "tok/s", rival_names(cells), {phase: speeds}))
    parts += [results_table(results, cells), failures(results)]
    if not gate:
        parts.append(Lines("Speed" if is_speech(results) else "Decode speed", against_the_first(results)))
    parts += [depth_lines(results), *quality_parts(benchmark)]
    for axis in SWEPT_AXES:
        parts += sweep_parts(benchmark, cells, axis)
    parts += [settings_table(results, cells), method_lines(benchmark, cells[0].experiment.may_stop_early)]
    if gate:
        parts.append(gate_facts("Gate", gate))
        if benchmark.prefill_gate:
            parts.append(gate_facts("Gate on prefill", benchmark.prefill_gate))
        parts.append(Lines("", [gate_line(benchmark, gate)]))
    return parts
