"""What the machine has left: room for the KV cache, page faults, and load on each core."""

from rich.text import Text

from engine.analysis.memory import projected_cache_bytes
from tui.glyphs import buckets, gauge, graph, labelled
from tui.moment import WINDOW_STEPS, Moment
from tui.panes.base import Pane
from tui.text import figure, megabytes, percent, size


class Projection(Pane):
    TITLE = "KV cache at full context"
    NEEDS = ("steps", "memory")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        header = moment.window.header
        use = moment.window.report.memory
        palette = moment.palette
        contexts = {"this context": header.settings.context, "trained context": header.model.trained_context}
        lines = [labelled(f"{'in use':<24}", f"{megabytes(use.kv_cache_mb):>8}", palette)]
        for name, context in contexts.items():
            needed = projected_cache_bytes(header, context) if context else None
            share = needed / (use.free_mb + (use.kv_cache_mb or 0)) / 1e6 if needed and use.free_mb else None
            colour = palette.warm if (share or 0) > 1 else palette.group("attn")
            label = labelled(f"{f'{name} {context or 0:,}':<24}", f"{size(needed):>8} ", palette)
            if context:
                lines.append(
                    Text.assemble(
                        label,
                        gauge(share, width - label.cell_len - 14, colour, palette),
                        f"{percent(share):>6} of free",
                    )
                )
        self.footnote = "counted from shapes"
        return [*lines, labelled(f"{'free memory':<24}", f"{megabytes(use.free_mb):>8}", palette)]


class Faults(Pane):
    TITLE = "Faults and switches"
    NEEDS = ("memory",)
    COUNTERS = (("minor", "minor_faults"), ("major", "major_faults"), ("switches", "involuntary_switches"))

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        palette = moment.palette
        samples = window.counters[-WINDOW_STEPS:]
        lines = []
        for name, counter in self.COUNTERS:
            counts = [getattr(sample, counter) for sample in samples]
            known = [count for count in counts if count is not None]
            rows = graph(
                [sum(known[part]) for part in buckets(len(known), width - 17)], width - 17, max(1, height // 3)
            )
            label = labelled(f"{name:<8}", f"{f'{sum(known):,}' if known else 'n/a':>7} ", palette)
            colour = palette.accent if name == "minor" else palette.warm
            lines += [
                Text.assemble(label if y == len(rows) - 1 else " " * 17, (row, colour)) for y, row in enumerate(rows)
            ]
        self.footnote = f"in the last {len(samples):,} {'readings' if window.stream.readings else 'steps'}"
        return lines


class Cores(Pane):
    TITLE = "Load of each core"
    NEEDS = ("memory",)
    CELL = 24

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        readings = [load for load in moment.window.system_loads if load.core_load]
        if not readings:
            return self.say("Load is read twice a second.")
        palette, loads = moment.palette, readings[-1].core_load
        across = max(1, min(-(-len(loads) // height), width // self.CELL))
        room = width // across - 10
        tall = max(1, min(4, height // len(loads)))
        self.footnote = f"others: {figure(readings[-1].others_load, 'cores')}"
        cells = []
        for core, load in enumerate(loads):
            label = labelled(f"{core:>3}", f"{percent(min(max(load, 0), 1)):>4} ", palette)
            rows = graph([r.core_load[core] for r in readings if core < len(r.core_load)], room, tall, 1.2)
            cells += [
                Text.assemble(label if y == tall - 1 else " " * 9, (row, palette.accent), " ")
                for y, row in enumerate(rows)
            ]
        return [Text().join(cells[first : first + across]) for first in range(0, len(cells), across)]
