"""Tokens a second, latency, and how much of the machine's bandwidth they use."""

from rich.text import Text

from llmtop.engine.analysis.phases import tokens_per_second
from llmtop.engine.analysis.report import real_time_factor
from llmtop.engine.analysis.report_format import Phase, Report
from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import gauge, graph, labelled, those_that_fit
from llmtop.tui.moment import Moment, Window
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import figure, number, percent

LABEL_WIDTH = 14
SHARE_WIDTH = 5
TOKENS_A_COLUMN = 4
LEAST_WIDTH_FOR_ONE_LINE = 76  # of figures under the graph
LEAST_HEIGHT_FOR_TWO_LINES = 4
LEAST_ROWS_FOR_LATENCIES = 4  # beside the graph


def speed_columns(window: Window, width: int) -> tuple[list[float], dict[int, int]]:
    """Give the tok/s of each column of the graph, and the new number of threads at each x where that changed.

    A column is a few tokens of one run. A change of threads has an empty column to itself.
    """
    columns: list[list[Step]] = []
    threads_by_column = {}
    last_threads = None
    last_key = None
    for entry in window.speeds[-width * TOKENS_A_COLUMN :]:
        threads = entry.header.settings.threads
        if columns and threads != last_threads:
            threads_by_column[len(columns)] = threads
            columns.append([])
        key = (threads, entry.step.run, entry.tokens // TOKENS_A_COLUMN)
        if key != last_key:
            columns.append([])
        columns[-1].append(entry.step)
        last_threads = threads
        last_key = key
    speeds = [tokens_per_second(column) or 0 for column in columns][-width:]
    shift = width - len(columns)  # The newest column is at the right edge.
    threads_by_x = {column + shift: threads for column, threads in threads_by_column.items() if column + shift >= 0}
    return speeds, threads_by_x


def speed_graph(
    speeds: list[float], threads_by_x: dict[int, int], width: int, height: int, palette: Palette
) -> list[Text]:
    """Draw the speeds. A line marks each change of threads, and is headed by their number if that is one digit."""
    lines = []
    for y, row in enumerate(graph(speeds, width, height)):
        cells = list(row)
        is_head = y == 0 and height > 1
        for x, threads in threads_by_x.items():
            cells[x] = str(threads) if is_head and threads < 10 else "│"
        line = Text("".join(cells), palette.shade(palette.accent, 1 - 0.6 * y / height))
        for x in threads_by_x:
            line.stylize(f"bold {palette.warm}", x, x + 1)
        lines.append(line)
    return lines


def graph_labels(decode: Phase, rows: int, palette: Palette) -> list[Text]:
    """Give what stands to the left of each row of the graph: the speed, and the latencies if there is room."""
    labels = [Text.assemble((f"{number(decode.tok_s):>6}", f"bold {palette.accent}"), " tok/s")]
    if rows >= LEAST_ROWS_FOR_LATENCIES:
        latency = decode.latency_ms
        labels.append(Text())
        for name, ms in (("min", latency.min), ("p95", latency.p95), ("max", latency.max)):
            labels.append(labelled(name, f"{figure(ms):>5} ms", palette))
    return (labels + [Text()] * rows)[:rows]


def figure_lines(window: Window, width: int, height: int, palette: Palette) -> list[Text]:
    """Give the figures of decode and of prefill, on one line or on a line each."""
    report = window.report
    latency = window.decode.latency_ms
    decode = [
        labelled("p50", f"{figure(latency.p50):>4} ms", palette),
        labelled("p99", f"{figure(latency.p99):>4} ms", palette),
    ]
    if (rtf := real_time_factor(window.run)) is not None:
        decode.insert(0, labelled("RTF", f"{rtf:.3f}", palette))
    prefill = [
        labelled("prefill", figure(report.prefill.tok_s, "tok/s"), palette),
        labelled("TTFT", figure(report.ttft_ms, "ms"), palette),
    ]
    if width >= LEAST_WIDTH_FOR_ONE_LINE or height < LEAST_HEIGHT_FOR_TWO_LINES:
        return [those_that_fit(decode + prefill, width)]
    return [those_that_fit(decode, width), those_that_fit(prefill, width)]


def bandwidth_meter(report: Report, width: int, palette: Palette) -> Text:
    roof = report.roofline
    share = roof.gb_s / roof.peak_gb_s if roof.gb_s and roof.peak_gb_s and roof.efficiency else None
    label = labelled("bandwidth", f"{number(roof.gb_s):>4} of {number(roof.peak_gb_s)} GB/s ", palette)
    meter = gauge(share, width - label.cell_len - SHARE_WIDTH, palette.accent, palette)
    return Text.assemble(label, meter, percent(share).rjust(SHARE_WIDTH))


class Speed(Pane):
    """Graphs the decode speed, above the latencies and the share of the bandwidth that is used."""

    TITLE = "Speed"
    NEEDS = ("steps",)
    TERMS = ("tok/s", "p50, p95, p99", "prefill", "TTFT", "bandwidth", "RTF")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        palette = moment.palette
        below = [*figure_lines(window, width, height, palette), bandwidth_meter(window.report, width, palette)]

        graph_width = width - LABEL_WIDTH
        graph_height = max(1, height - len(below))
        speeds, threads_by_x = speed_columns(window, graph_width)
        rows = speed_graph(speeds, threads_by_x, graph_width, graph_height, palette)
        lines = [
            Text.assemble(label, " " * (LABEL_WIDTH - label.cell_len), row)
            for label, row in zip(graph_labels(window.decode, graph_height, palette), rows, strict=True)
        ]
        top = max(speeds, default=0)
        self.footnote = f"last {window.decode.tokens:,} tokens · graph 0 to {figure(top, 'tok/s')}" if top else ""
        return [*lines, *below][:height]
