"""Layer × stage, coloured by time, by GB/s, or by deviation from the same stage in other layers."""

from dataclasses import dataclass

import numpy as np
from rich.text import Text
from textual.message import Message

from engine.analysis.focus import in_focus
from engine.analysis.hotspots import gather, typical_ns
from engine.records.stages import DEVICE_GRAPH, Stage
from tui.glyphs import fit, spread
from tui.moment import Moment
from tui.panes.base import Pane, scrolled_to
from tui.text import figure, percent, printable

MEASURES = ("time", "GB/s", "deviation")
FULL_DEVIATION = 0.3
HEIGHTS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
DEVIATION_MARKS = "▼-·+▲"
LEAST_WIDTH_FOR_DIGITS = 4
ONCE = -1  # the column of stages that belong to no layer


@dataclass
class CellChosen(Message):
    identity: tuple[str, int | None, str]
    opened: bool | None  # None leaves the detail as it is


class Heatmap(Pane):
    TITLE = "Layers"
    NEEDS = ("steps", "stages")

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.measure = MEASURES[0]
        self.x = self.y = self.first_x = self.first_y = 0
        self.cell_width = self.name_width = 1
        self.grid: list[list[int | None]] = []  # stage numbers
        self.announced: object = None

    def values(self, moment: Moment) -> np.ndarray:
        totals = moment.totals
        ns = np.maximum(totals.median_ns, 1)
        if self.measure == "time":
            return np.asarray(ns / max(1, totals.tokens) / 1e3)
        if self.measure == "GB/s":
            return np.asarray(totals.bytes / ns)
        return np.asarray(ns / typical_ns(totals, ns) - 1)

    def legend(self, top: float) -> str:
        """Give the scale in the marks that the cells have, or in colours where they have numbers."""
        has_marks = self.cell_width < LEAST_WIDTH_FOR_DIGITS
        if self.measure != "deviation":
            return f"{HEIGHTS} 0 to {self.reading(top)}" if has_marks else f"brightest: {self.reading(top)}"
        if has_marks:
            return f"−{FULL_DEVIATION:.0%} {DEVIATION_MARKS} +{FULL_DEVIATION:.0%}"
        return f"blue −{FULL_DEVIATION:.0%} to orange +{FULL_DEVIATION:.0%}"

    def reading(self, value: float) -> str:
        if self.measure == "deviation":
            return f"{percent(value, 0, '+')} against other layers"
        return figure(value, "µs/tok") if self.measure == "time" else figure(value or None, "GB/s")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals, palette = moment.totals, moment.palette

        def has_a_cell(stage: Stage) -> bool:
            return in_focus(stage, moment.focus) and stage.name != DEVICE_GRAPH

        members = gather(totals, lambda stage: stage.label, has_a_cell)
        self.heading = f"Layers by {self.measure}"
        self.footnote = f"medians · {moment.scope}"
        self.grid = []
        if moment.how_to_step:
            self.heading += ", on the processor only"
            self.footnote = f"{moment.how_to_step} {moment.scope}"
            if all(totals.stages[number].layer is None for some in members.values() for number in some):
                self.heading = self.TITLE
                self.footnote = moment.scope
                return self.say(f"A device's layers are timed as a whole. {moment.how_to_step}")
        if not members:
            return self.say(f"No stage of {moment.focus} ran." if totals.steps else moment.nothing_traced)
        cells = [{ONCE if (n := totals.stages[m].layer) is None else n: m for m in some} for some in members.values()]
        cells.sort(key=lambda row: ONCE in row)
        layers = sorted({layer for row in cells for layer in row}, key=lambda layer: (layer == ONCE, layer))
        self.grid = [[row.get(layer) for layer in layers] for row in cells]
        self.name_width = min(max(map(len, members)) + 1, 13 if width < 100 else 24)
        self.cell_width = max(1, min(6, (width - self.name_width) // len(layers)))
        across = max(1, (width - self.name_width) // self.cell_width)
        down = max(1, height - 2)
        if self.announced is None:  # begin on the layers' slowest stage
            self.y = max(range(len(cells)), key=lambda y: totals.median_ns[cells[y].get(0, [])].sum())
        self.settle()
        self.first_x = scrolled_to(self.first_x, self.x, len(layers), across)
        self.first_y = scrolled_to(self.first_y, self.y, len(cells), down)
        values = self.values(moment)
        every = 1 if self.cell_width > 2 else 5
        # The head would take the whole scale, so the layers set it.
        top = max([values[m] for row in cells for n, m in row.items() if n != ONCE] or values.tolist()) or 1
        shown = layers[self.first_x :][:across]
        ruler = "".join(
            fit(("–" if n == ONCE else str(n)).rjust(self.cell_width - 1), every * self.cell_width)
            for n in shown[::every]
        )
        lines = [Text(f"{'layer':<{self.name_width}}{ruler}"[:width].rstrip(), palette.dim)]
        for y, row in list(enumerate(self.grid))[self.first_y :][:down]:
            stage = totals.stages[next(number for number in row if number is not None)]
            line = Text.assemble(
                (
                    fit(printable(stage.label), self.name_width - 1) + " ",
                    palette.group(stage.group) + (" bold" if y == self.y else ""),
                )
            )
            for x, number in list(enumerate(row))[self.first_x :][:across]:
                if number is None:
                    line.append(" " * self.cell_width)
                else:
                    line.append(*self.cell(moment, values[number], top, stage.group, (x, y) == (self.x, self.y)))
            lines.append(line)
        chosen = self.grid[self.y][self.x] or 0
        stage = totals.stages[chosen]
        where = "" if stage.layer is None else f", layer {stage.layer}"
        self.announce(None)
        return [
            *lines,
            spread(
                Text(f"▸ {printable(stage.label)}{where}: {self.reading(values[chosen])}"),
                Text(self.legend(top), palette.dim),
                width,
            ),
        ]

    def cell(self, moment: Moment, value: float, top: float, group: str, chosen: bool) -> tuple[str, str]:
        """Give a cell's text and style. The text alone tells the value: as a number if it fits, or else as a mark."""
        palette = moment.palette
        room = self.cell_width
        if self.measure == "deviation":
            colour = palette.warm if value > 0 else palette.group("attn")
            strength = min(1.0, abs(value) / FULL_DEVIATION)
            digits = f"{100 * value:+z.0f}"
            middle = len(DEVIATION_MARKS) // 2
            steps = round(strength * middle)
            mark = DEVIATION_MARKS[middle + steps if value > 0 else middle - steps]
        else:
            colour = palette.group(group)
            strength = min(1.0, value / top)
            digits = f"{value:.0f}" if value >= 9.95 else f"{value:.1f}"
            mark = HEIGHTS[round(strength * (len(HEIGHTS) - 1))]
        if len(digits) >= room and value >= 999.5:
            digits = f"{value / 1000:.0f}k"
        has_digits = room >= LEAST_WIDTH_FOR_DIGITS and len(digits) < room
        text = f"{digits} ".rjust(room) if has_digits else mark * room
        if chosen:
            return text if has_digits else "◆".ljust(room), "reverse bold"
        if self.app.no_color:
            return text, ""
        if not has_digits:
            return text, f"{palette.shade(colour, 0.45 + 0.55 * strength)} on {palette.shade(colour, 0.2 * strength)}"
        foreground = palette.background if strength > 0.55 else palette.text
        return text, f"{foreground} on {palette.shade(colour, 0.08 + 0.92 * strength)}"

    def settle(self) -> None:
        """Put the cursor on the nearest cell of its row."""
        self.y = min(max(self.y, 0), len(self.grid) - 1)
        self.x = min(
            (x for x, number in enumerate(self.grid[self.y]) if number is not None), key=lambda x: abs(x - self.x)
        )

    def announce(self, opened: bool | None) -> None:
        if self.moment and self.grid:
            identity = self.moment.totals.stages[self.grid[self.y][self.x] or 0].identity
            if identity != self.announced or opened is not None:
                self.announced = identity
                self.post_message(CellChosen(identity, opened))

    def move(self, across: int, down: int) -> None:
        if self.grid:
            filled = [
                x for x, number in enumerate(self.grid[self.y]) if number is not None and (x - self.x) * across > 0
            ]
            self.x = min(filled, key=lambda x: abs(x - self.x), default=self.x)
            self.y += down
            self.settle()

    def drill(self) -> None:
        self.announce(True)

    def back(self) -> None:
        self.announce(False)

    def cycle(self) -> None:
        self.measure = MEASURES[(MEASURES.index(self.measure) + 1) % len(MEASURES)]

    def pick(self, x: int, y: int) -> None:
        before = self.x, self.y
        if self.grid and y:
            self.x = self.first_x + (x - self.name_width) // self.cell_width
            self.y = self.first_y + y - 1
            self.settle()
            if before == (self.x, self.y):
                self.drill()
