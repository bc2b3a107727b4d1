"""What the machine has left: room for the KV cache, page faults, and load on each core."""

import math

from rich.text import Text

from llmtop.engine.analysis.memory import projected_cache_bytes
from llmtop.tui.glyphs import buckets, gauge, graph, labelled
from llmtop.tui.moment import WINDOW_STEPS, Moment
from llmtop.tui.panes.base import Pane, clamp
from llmtop.tui.text import figure, megabytes, percent, size

CONTEXT_NAME_WIDTH = 24
FREE_SHARE_WIDTH = 14
COUNTER_LABEL_WIDTH = 17
CORE_LABEL_WIDTH = 9
LEAST_CORE_WIDTH = 24
MOST_ROWS_A_CORE = 4
TOP_LOAD = 1.2  # of a core's graph, which leaves a gap between a busy core and the one above it


def with_label(label: Text, label_width: int, rows: list[str], colour: str) -> list[Text]:
    """Put a label before the bottom row of a graph, and indent the other rows."""
    margins: list[Text | str] = [*[" " * label_width] * (len(rows) - 1), label]
    return [Text.assemble(margin, (row, colour)) for margin, row in zip(margins, rows, strict=True)]


class Projection(Pane):
    """Shows whether the KV cache of a full context would fit in the memory that is free."""

    TITLE = "KV cache at full context"
    NEEDS = ("steps", "memory")
    TERMS = ("KV cache", "free memory")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        header = moment.window.header
        use = moment.window.report.memory
        palette = moment.palette

        def label_of(name: str, amount: str) -> Text:
            return labelled(name.ljust(CONTEXT_NAME_WIDTH), f"{amount:>8}", palette)

        contexts = {"this context": header.settings.context, "trained context": header.model.trained_context}
        present = "in use" if header.source.kind == "own" else "allocated"  # The probe sees a server's whole buffers.
        lines = [label_of(present, megabytes(use.kv_cache_mb))]
        for name, context in contexts.items():
            if not context:
                continue
            needed = projected_cache_bytes(header, context)
            share = None
            if needed and use.free_mb:
                available_mb = use.free_mb + (use.kv_cache_mb or 0)  # The full cache would replace the present one.
                share = needed / available_mb / 1e6
            colour = palette.warm if (share or 0) > 1 else palette.group("attn")
            label = label_of(f"{name} {context:,}", size(needed)) + " "
            of_free = f"{percent(share):>6} of free"
            meter = gauge(share, width - label.cell_len - FREE_SHARE_WIDTH, colour, palette)
            lines.append(Text.assemble(label, meter, of_free))
        self.footnote = "counted from shapes"
        return [*lines, label_of("free memory", megabytes(use.free_mb))]


class Faults(Pane):
    """Graphs the page faults, and the times that the system took a core away."""

    TITLE = "Faults and switches"
    NEEDS = ("memory",)
    TERMS = ("faults", "switches")
    IS_QUICK = True
    COUNTERS = (("minor", "minor_faults"), ("major", "major_faults"), ("switches", "involuntary_switches"))

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        palette = moment.palette
        samples = window.counters[-WINDOW_STEPS:]
        graph_width = width - COUNTER_LABEL_WIDTH
        graph_height = max(1, height // len(self.COUNTERS))
        lines = []
        for name, counter in self.COUNTERS:
            counts = [getattr(sample, counter) for sample in samples]
            known = [count for count in counts if count is not None]
            columns = [sum(known[part]) for part in buckets(len(known), graph_width)]
            total = f"{sum(known):,}" if known else "n/a"
            label = labelled(f"{name:<8}", f"{total:>7} ", palette)
            colour = palette.accent if name == "minor" else palette.warm
            lines += with_label(label, COUNTER_LABEL_WIDTH, graph(columns, graph_width, graph_height), colour)
        self.footnote = f"in the last {len(samples):,} {'readings' if window.stream.readings else 'steps'}"
        return lines


class Cores(Pane):
    """Graphs each core's load. Cores stand side by side if there are more of them than rows."""

    TITLE = "Load of each core"
    NEEDS = ("memory",)
    TERMS = ("core load", "others")
    IS_QUICK = True

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        readings = [load for load in moment.window.system_loads if load.core_load]
        if not readings:
            return self.say("Load is read twice a second.")
        palette = moment.palette
        loads = readings[-1].core_load
        self.footnote = f"others: {figure(readings[-1].others_load, 'cores')}"
        across = clamp(math.ceil(len(loads) / height), 1, width // LEAST_CORE_WIDTH)
        graph_width = width // across - CORE_LABEL_WIDTH - 1  # A space follows each graph.
        graph_height = clamp(height // len(loads), 1, MOST_ROWS_A_CORE)
        cells = []
        for core, load in enumerate(loads):
            label = labelled(f"{core:>3}", f"{percent(min(max(load, 0), 1)):>4} ", palette)
            history = [reading.core_load[core] for reading in readings if core < len(reading.core_load)]
            rows = graph(history, graph_width, graph_height, TOP_LOAD)
            cells += [line + " " for line in with_label(label, CORE_LABEL_WIDTH, rows, palette.accent)]
        return [Text().join(cells[first : first + across]) for first in range(0, len(cells), across)]
