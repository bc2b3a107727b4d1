"""Tokens a second, latency, and how much of the machine's bandwidth they use."""

from rich.text import Text

from engine.analysis.phases import tokens_per_second
from engine.analysis.report import real_time_factor
from engine.records.steps import Step
from tui.glyphs import gauge, graph, labelled, those_that_fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import figure, number, percent

LABEL = 14
TOKENS_A_COLUMN = 4


class Speed(Pane):
    TITLE = "Speed"
    NEEDS = ("steps",)

    def history(self, moment: Moment, width: int, height: int) -> list[Text]:
        """A column is a few tokens. A line marks each change of threads, and no column crosses one."""
        columns: list[list[Step]] = []
        marks, key = {}, None
        for entry in moment.window.speeds[-width * TOKENS_A_COLUMN :]:
            threads = entry.header.settings.threads
            if key and key[0] != threads:
                marks[len(columns)] = threads
                columns.append([])
            if key != (key := (threads, entry.step.run, entry.tokens // TOKENS_A_COLUMN)):
                columns.append([])
            columns[-1].append(entry.step)
        speeds = [tokens_per_second(column) or 0 for column in columns][-width:]
        self.top, palette = max(speeds, default=0), moment.palette
        rows = [list(row) for row in graph(speeds, width, height)]
        places = {width - len(columns) + column: n for column, n in marks.items() if column >= len(columns) - width}
        lines = []
        for y, row in enumerate(rows):
            for x, threads in places.items():
                row[x] = str(threads) if y == 0 and threads < 10 and height > 1 else "│"
            lines.append(Text("".join(row), palette.shade(palette.accent, 1 - 0.6 * y / height)))
            for x in places:
                lines[-1].stylize(f"bold {palette.warm}", x, x + 1)
        return lines

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        report, palette = moment.window.report, moment.palette
        latency, roof = report.decode.latency_ms, report.roofline
        figures = [
            labelled("p50", f"{figure(latency.p50):>4} ms", palette),
            labelled("p99", f"{figure(latency.p99):>4} ms", palette),
            labelled("prefill", figure(report.prefill.tok_s, "tok/s"), palette),
            labelled("TTFT", figure(report.ttft_ms, "ms"), palette),
        ]
        if (rtf := real_time_factor(moment.window.run)) is not None:
            figures.insert(0, labelled("RTF", f"{rtf:.3f}", palette))
        sentences = [figures] if width >= 76 or height < 4 else [figures[:-2], figures[-2:]]
        rows = self.history(moment, width - LABEL, max(1, height - 1 - len(sentences)))
        labels = [Text.assemble((f"{number(report.decode.tok_s):>6}", f"bold {palette.accent}"), " tok/s")]
        if len(rows) > 3:
            labels += [
                Text(),
                *(
                    labelled(f"{name:<3}", f"{figure(getattr(latency, name)):>5} ms", palette)
                    for name in ("min", "p95", "max")
                ),
            ]
        labels += [Text()] * len(rows)
        lines = [
            Text.assemble(label, " " * (LABEL - label.cell_len), row) for label, row in zip(labels, rows, strict=False)
        ]
        share = roof.gb_s / roof.peak_gb_s if roof.gb_s and roof.peak_gb_s and roof.efficiency else None
        reached = labelled("bandwidth", f"{number(roof.gb_s):>4} of {number(roof.peak_gb_s)} GB/s ", palette)
        meter = Text.assemble(
            reached, gauge(share, width - reached.cell_len - 5, palette.accent, palette), f"{percent(share):>5}"
        )
        self.footnote = (
            f"last {report.decode.tokens:,} tokens · graph 0 to {figure(self.top, 'tok/s')}" if self.top else ""
        )
        return [*lines, *(those_that_fit(some, width) for some in sentences), meter][:height]
