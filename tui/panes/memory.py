"""The memory of the model's process: over time, and split by use."""

from rich.text import Text

from llmtop.engine.analysis.memory import split
from llmtop.engine.analysis.report_format import MemoryUse
from llmtop.tui.glyphs import buckets, gauge, graph, labelled, those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import megabytes, number

PART_GROUPS = {"weights": "mlp", "KV": "attn", "scratch": "norm", "other": "other"}  # lend their colours
LEAST_HEIGHT_FOR_GAUGES = 6
HEADROOM = 1.3  # above the graph's peak, so that steady memory does not look full


def part_gauges(moment: Moment, width: int) -> list[Text]:
    """Give a line to each use of memory. Of a server that is only polled, the unknown ones are left out."""
    palette = moment.palette
    use = moment.window.memory
    lines = []
    for name, mb in split(use).items():
        if mb is None and "steps" not in moment.window.header.provides:
            continue
        label = Text.assemble((f"{name:<8}", palette.dim), f"{megabytes(mb):>8} ")
        share = mb / use.rss_mb if mb and use.rss_mb else 0
        colour = palette.group(PART_GROUPS[name])
        lines.append(Text.assemble(label, gauge(share, width - label.cell_len, colour, palette)))
    return lines


def parts_in_a_line(use: MemoryUse, width: int, palette: Palette) -> Text:
    """Give the megabytes of the weights, of the KV cache and of all the rest."""
    parts = split(use)
    rest_mb = None if parts["other"] is None else parts["other"] + (parts["scratch"] or 0)
    shown = {"weights": parts["weights"], "KV": parts["KV"], "rest": rest_mb}
    return those_that_fit([labelled(name, number(mb, 0), palette) for name, mb in shown.items()], width, " ")


class Memory(Pane):
    """Graphs the resident memory, above what it is used for."""

    TITLE = "Memory"
    NEEDS = ("memory",)
    TERMS = ("RSS", "weights", "KV cache", "scratch", "rest")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        use = moment.window.memory
        palette = moment.palette
        self.footnote = f"peak {megabytes(use.peak_rss_mb)}"
        if height >= LEAST_HEIGHT_FOR_GAUGES:
            legend = part_gauges(moment, width)
        else:
            legend = [parts_in_a_line(use, width, palette)]
            self.footnote = f"in MB · {self.footnote}"

        label = labelled("RSS", f"{megabytes(use.rss_mb):<8}", palette)
        graph_width = width - label.cell_len
        rss = [counters.rss or 0 for counters in moment.window.counters]
        columns = [max(rss[part]) for part in buckets(len(rss), graph_width)]
        rows = graph(columns, graph_width, max(1, height - len(legend)), top=HEADROOM * max(columns, default=0))
        lines = (
            Text.assemble(label if y == 0 else " " * label.cell_len, (row, palette.shade(palette.accent, 0.6)))
            for y, row in enumerate(rows)
        )
        return [*lines, *legend]
