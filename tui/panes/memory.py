"""The memory of the model's process: over time, and split by use."""

from rich.text import Text

from engine.analysis.memory import split
from tui.glyphs import buckets, gauge, graph, labelled, those_that_fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import megabytes, number

PART_GROUPS = {"weights": "mlp", "KV": "attn", "scratch": "norm", "other": "other"}  # lend their colours


class Memory(Pane):
    TITLE = "Memory"
    NEEDS = ("memory",)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        use = moment.window.memory
        palette = moment.palette
        rss = [counters.rss or 0 for counters in moment.window.counters]
        parts = split(use)
        label = labelled("RSS", f"{megabytes(use.rss_mb):<8}", palette)
        if height >= 6:
            legend = [
                Text.assemble(
                    (f"{name:<8}", palette.dim),
                    f"{megabytes(mb):>8} ",
                    gauge(
                        mb / use.rss_mb if mb and use.rss_mb else 0,
                        width - 17,
                        palette.group(PART_GROUPS[name]),
                        palette,
                    ),
                )
                for name, mb in parts.items()
                if mb is not None or "steps" in moment.window.header.provides
            ]
        else:
            words = {name: labelled(name, number(mb, 0), palette) for name, mb in parts.items()}
            rest_mb = None if parts["other"] is None else parts["other"] + (parts["scratch"] or 0)
            rest = labelled("rest", number(rest_mb, 0), palette)
            legend = [those_that_fit([words["weights"], words["KV"], rest], width, " ")]
        columns = [max(rss[part]) for part in buckets(len(rss), width - label.cell_len)]
        rows = graph(columns, width - label.cell_len, max(1, height - len(legend)), 1.3 * max(columns, default=0))
        self.footnote = ("in MB · " if height < 6 else "") + f"peak {megabytes(use.peak_rss_mb)}"
        lines = (
            Text.assemble(" " * label.cell_len if y else label, (row, palette.shade(palette.accent, 0.6)))
            for y, row in enumerate(rows)
        )
        return [*lines, *legend]
