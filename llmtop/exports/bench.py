"""A benchmark as people read it."""

from pathlib import PurePath

from engine.bench.cells import Cell
from engine.bench.results import Benchmark, Gate, Result
from engine.bench.summary import AXES, varying
from llmtop.exports.diff import interval
from llmtop.exports.document import Document, Facts, Lines, Plot, Table
from tui.text import counted, figure, megabytes, number, percent, size

SAME_WEIGHTS = {True: "", False: "; NOT the same weights", None: "; its weights could not be compared"}


def spread(mean: float | None, deviation: float | None) -> str:
    return figure(mean) + ("" if deviation is None else f" ± {figure(deviation)}")


def model_names(results: list[Result]) -> list[str]:
    names = [PurePath(row.model).name for row in results]
    return names if len(set(names)) == len({row.model for row in results}) else [row.model for row in results]


def results_table(results: list[Result], cells: list[Cell]) -> Table:
    axes = [axis for axis in varying(cells) if axis.startswith("-") and axis not in ("--engine", "--threads")]
    has_audio, rows = any(row.rtf for row in results), []
    for order, (name, row, cell) in enumerate(zip(model_names(results), results, cells, strict=True), 1):
        ratio = number(row.ratio, 2) + (f" ({interval(row.ratio_interval)})" if row.ratio_interval else "")
        rows.append(
            [
                str(order),
                name,
                row.engine,
                str(row.threads),
                *("" if (value := AXES[axis](cell)) is None else str(value) for axis in axes),
                spread(row.decode_tok_s, row.decode_deviation),
                spread(row.prefill_tok_s, row.prefill_deviation),
                *([figure(row.rtf)] if has_audio else []),
                figure(row.ttft_ms),
                megabytes(row.peak_rss_mb),
                ratio if row.runs else "failed",
            ]
        )
    columns = "#", "<model", "<engine", "threads", *(axis[2:] for axis in axes), "decode tok/s", "prefill tok/s"
    return Table(
        "Results", (*columns, *(["RTF"] if has_audio else []), "TTFT ms", "peak RSS", "<speed ÷ first (99%)"), rows
    )


def quality_table(benchmark: Benchmark) -> Table:
    rows = {
        name: [name, size(row.weight_bytes), number(row.kl_mean, 4), percent(row.top1_agreement, 1), row.types or ""]
        for name, row in zip(model_names(benchmark.results), benchmark.results, strict=True)
        if row.top1_agreement is not None
    }
    columns = "<model", "size", "mean KL", "same top token", "<types"
    return Table(f"Quality against {benchmark.quality_reference}", columns, list(rows.values()))


def sweep_parts(benchmark: Benchmark, axis: str) -> Document:
    sweeps = [sweep for sweep in benchmark.sweeps if sweep.axis == axis]
    measure = "Real-time factor" if any(row.rtf for row in benchmark.results) else "Decode tok/s"
    series = {
        sweep.label or measure: ([p.value for p in sweep.points], [p.rtf or p.decode_tok_s for p in sweep.points])
        for sweep in sweeps
    }
    rows = [
        [sweep.label, str(p.value), f"{p.speedup:.2f}×", *([percent(p.efficiency)] if axis == "threads" else [])]
        for sweep in sweeps
        for p in sweep.points
    ]
    return [
        Plot(f"{measure} by {axis}", axis, dict(series)),
        Table("", ("<", axis, "speed-up", *(["parallel efficiency"] if axis == "threads" else [])), rows),
        Lines("", [(f"{sweep.label}: " if sweep.label else "") + sweep.explanation for sweep in sweeps]),
    ]


def gate_facts(gate: Gate) -> Facts:
    return Facts(
        "Gate",
        [
            ("verdict", gate.verdict),
            ("B ÷ A", f"{gate.ratio:.3f} of the time; 99% interval {interval(gate.interval, form='.3f')}"),
            ("method", f"{counted(gate.pairs, 'pair')} of {gate.method}; threshold {gate.threshold * 100:g}%"),
            ("could detect", f"a change of {percent(gate.smallest_detectable_change, 1)} or more"),
        ],
    )


def document(benchmark: Benchmark, cells: list[Cell]) -> Document:
    results, machine = benchmark.results, benchmark.machine
    runs = counted(max(row.runs for row in results), "interleaved run")
    method = [f"Mean ± deviation of {runs} on {machine.processor}, {counted(machine.cores, 'core')}."]
    method += dict.fromkeys(
        f"{row.version}{f' ({row.program})' if row.program else ''}: {row.includes}{SAME_WEIGHTS[row.same_weights]}."
        for row in results
        if row.runs
    )
    none_stands_out = "No setting is faster than the others by more than the noise." if len(results) > 1 else ""
    advice = [] if benchmark.gate else [benchmark.recommendation or none_stands_out]
    return [
        results_table(results, cells),
        Lines("Failures", [f"#{order}: {row.error}" for order, row in enumerate(results, 1) if row.error]),
        quality_table(benchmark),
        *sweep_parts(benchmark, "threads"),
        *sweep_parts(benchmark, "depth"),
        Lines("What the figures include", method),
        *([gate_facts(benchmark.gate)] if benchmark.gate else []),
        Lines("Fastest", list(filter(None, advice))),
    ]
