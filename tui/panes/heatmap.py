"""Layer × stage, coloured by time, by GB/s, or by deviation from the same stage in other layers."""

from dataclasses import dataclass

import numpy as np
from rich.text import Text
from textual.message import Message

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.hotspots import gather
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.records.stages import DEVICE_GRAPH, Stage
from llmtop.tui.glyphs import fit, spread
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane, clamp, next_after, scrolled_to
from llmtop.tui.panes.heat_scale import MEASURES, HeatScale, measure_stages
from llmtop.tui.text import printable

NO_LAYER = -1  # the column of the stages that run once a step, such as the head
WIDE_PANE = 100
NAME_WIDTH = 13
WIDE_NAME_WIDTH = 24
WIDEST_CELL = 6
LEAST_WIDTH_FOR_A_LAYER_NUMBER = 3
LAYERS_A_TICK = 5  # on the ruler, where the cells are too narrow for a number each
RULER_ROWS = 1
CAPTION_ROWS = 1

Row = dict[int, int]  # the numbers of the stages that share a label, by their layers


@dataclass
class CellChosen(Message):
    """Tells the view which stage the cursor is on, and whether to open or close its detail."""

    identity: tuple[str, int | None, str]
    opened: bool | None  # None leaves the detail as it is


def select_rows(moment: Moment) -> list[Row]:
    """Give a row for each label in the focus. Those that belong to no layer come last."""
    stages = moment.totals.stages

    def has_a_cell(stage: Stage) -> bool:
        return in_focus(stage, moment.focus) and stage.name != DEVICE_GRAPH

    def layer_of(number: int) -> int:
        layer = stages[number].layer
        return NO_LAYER if layer is None else layer

    by_label = gather(moment.totals, lambda stage: stage.label, has_a_cell)
    rows = [{layer_of(number): number for number in numbers} for numbers in by_label.values()]
    return sorted(rows, key=lambda row: NO_LAYER in row)


def layers_of(rows: list[Row]) -> list[int]:
    """Give the layer of each column, with `NO_LAYER` last."""
    layers = {layer for row in rows for layer in row}
    return sorted(layers, key=lambda layer: (layer == NO_LAYER, layer))


def any_stage(row: Row, totals: Totals) -> Stage:
    """Give one of a row's stages, for the label and the group that they share."""
    return totals.stages[next(iter(row.values()))]


def slowest_row(rows: list[Row], totals: Totals) -> int:
    """Find the row whose stage takes longest in the first layer."""
    times = [totals.median_ns[row[0]] if 0 in row else 0 for row in rows]
    return int(np.argmax(times))


def slowest_layer(rows: list[Row], totals: Totals) -> int | None:
    """Find the layer whose shown stages together take longest."""
    layers = [layer for layer in layers_of(rows) if layer != NO_LAYER]
    times = {layer: sum(totals.median_ns[row[layer]] for row in rows if layer in row) for layer in layers}
    return max(layers, key=times.__getitem__, default=None)


def top_of_scale(rows: list[Row], values: np.ndarray) -> float:
    """Give the largest value in the layers. If the head counted, it would take the whole scale."""
    in_layers = [values[number] for row in rows for layer, number in row.items() if layer != NO_LAYER]
    return float(max(in_layers or values.tolist())) or 1


class Heatmap(Pane):
    """Shows a row for each stage and a column for each layer, with a cursor on one cell."""

    TITLE = "Layers"
    NEEDS = ("steps", "stages")
    TERMS = ("median", "deviation", "GB/s", "output", "sample")

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.measure = MEASURES[0]
        self.rows: list[Row] = []
        self.column_layers: list[int] = []
        self.x, self.y = 0, 0  # the cursor's column and row
        self.first_x, self.first_y = 0, 0  # the first column and row on screen
        self.name_width = 1
        self.cell_width = 1
        self.announced: object = None  # the identity in the last `CellChosen`

    @property
    def chosen_number(self) -> int:
        """The number of the stage under the cursor."""
        return self.rows[self.y][self.column_layers[self.x]]

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals = moment.totals
        self.rows = select_rows(moment)
        self.column_layers = layers_of(self.rows)
        if moment.how_to_step and self.column_layers in ([], [NO_LAYER]):
            self.rows = []
            self.heading = self.TITLE
            self.footnote = moment.scope
            return self.say(f"A device's layers are timed as a whole. {moment.how_to_step}")
        self.set_captions(moment)
        if not self.rows:
            return self.say(f"No stage of {moment.focus} ran." if totals.steps else moment.nothing_traced)

        self.lay_out(totals, width)
        if self.announced is None:
            self.y = slowest_row(self.rows, totals)
        self.settle_cursor()
        self.announce(opened=None)
        xs, ys = self.scroll_to_cursor(width, height)

        values = measure_stages(totals, self.measure)
        top = top_of_scale(self.rows, values)
        scale = HeatScale(self.measure, top, self.cell_width, moment.palette, has_colour=not self.app.no_color)
        return [
            Text(self.ruler(xs)[:width].rstrip(), moment.palette.dim),
            *(self.paint_row(y, xs, totals, values, scale) for y in ys),
            self.paint_caption(totals, values, scale, width),
        ]

    def set_captions(self, moment: Moment) -> None:
        self.heading = f"Layers by {self.measure}"
        self.footnote = f"medians · {moment.scope}"
        if (layer := slowest_layer(self.rows, moment.totals)) is not None:
            self.footnote = f"layer {layer} is slowest · {self.footnote}"
        if moment.how_to_step:
            self.heading += ", on the processor only"
            self.footnote = f"{moment.how_to_step} {moment.scope}"

    def lay_out(self, totals: Totals, width: int) -> None:
        """Share the width between the names and the cells."""
        longest_label = max(len(any_stage(row, totals).label) for row in self.rows)
        self.name_width = min(longest_label + 1, NAME_WIDTH if width < WIDE_PANE else WIDE_NAME_WIDTH)
        self.cell_width = clamp((width - self.name_width) // len(self.column_layers), 1, WIDEST_CELL)

    def scroll_to_cursor(self, width: int, height: int) -> tuple[range, range]:
        """Bring the cursor into sight, and give the columns and the rows that are then on screen."""
        across = max(1, (width - self.name_width) // self.cell_width)
        down = max(1, height - RULER_ROWS - CAPTION_ROWS)
        self.first_x = scrolled_to(self.first_x, self.x, len(self.column_layers), across)
        self.first_y = scrolled_to(self.first_y, self.y, len(self.rows), down)
        xs = range(self.first_x, len(self.column_layers))[:across]
        ys = range(self.first_y, len(self.rows))[:down]
        return xs, ys

    def ruler(self, xs: range) -> str:
        """Number the layers above their columns."""
        every = 1 if self.cell_width >= LEAST_WIDTH_FOR_A_LAYER_NUMBER else LAYERS_A_TICK
        ruler = "layer".ljust(self.name_width)
        for x in xs[::every]:
            tick = "–" if self.column_layers[x] == NO_LAYER else str(self.column_layers[x])
            ruler += fit(tick.rjust(self.cell_width - 1), every * self.cell_width)
        return ruler

    def paint_row(self, y: int, xs: range, totals: Totals, values: np.ndarray, scale: HeatScale) -> Text:
        row = self.rows[y]
        stage = any_stage(row, totals)
        name = fit(printable(stage.label), self.name_width - 1) + " "
        name_style = scale.palette.group(stage.group) + (" bold" if y == self.y else "")
        line = Text.assemble((name, name_style))
        for x in xs:
            number = row.get(self.column_layers[x])
            if number is None:
                line.append(" " * self.cell_width)
            else:
                line.append(*scale.cell(values[number], stage.group, is_chosen=(x, y) == (self.x, self.y)))
        return line

    def paint_caption(self, totals: Totals, values: np.ndarray, scale: HeatScale, width: int) -> Text:
        """Spell out the cell under the cursor, beside the legend."""
        stage = totals.stages[self.chosen_number]
        where = "" if stage.layer is None else f", layer {stage.layer}"
        chosen = Text(f"▸ {printable(stage.label)}{where}: {scale.describe(values[self.chosen_number])}")
        return spread(chosen, Text(scale.legend(), scale.palette.dim), width)

    def filled_columns(self) -> list[int]:
        """List the columns in which the cursor's row has a cell."""
        return [x for x, layer in enumerate(self.column_layers) if layer in self.rows[self.y]]

    def go_to_nearest(self, columns: list[int]) -> None:
        """Put the cursor in the nearest of these columns, if there is one."""
        self.x = min(columns, key=lambda x: abs(x - self.x), default=self.x)

    def settle_cursor(self) -> None:
        """Put the cursor on the nearest cell of its row."""
        self.y = clamp(self.y, 0, len(self.rows) - 1)
        self.go_to_nearest(self.filled_columns())

    def announce(self, *, opened: bool | None) -> None:
        """Post a `CellChosen` if the cursor is on another stage, or if the detail should open or close."""
        if not self.moment or not self.rows:
            return
        identity = self.moment.totals.stages[self.chosen_number].identity
        if identity != self.announced or opened is not None:
            self.announced = identity
            self.post_message(CellChosen(identity, opened))

    def move(self, across: int, down: int) -> None:
        if not self.rows:
            return
        if across > 0:
            self.go_to_nearest([x for x in self.filled_columns() if x > self.x])
        elif across < 0:
            self.go_to_nearest([x for x in self.filled_columns() if x < self.x])
        self.y += down
        self.settle_cursor()

    def drill(self) -> None:
        self.announce(opened=True)

    def back(self) -> None:
        self.announce(opened=False)

    def cycle(self) -> None:
        self.measure = next_after(self.measure, MEASURES)

    def pick(self, x: int, y: int) -> None:
        if not self.rows or y < RULER_ROWS:
            return
        before = self.x, self.y
        self.x = self.first_x + (x - self.name_width) // self.cell_width
        self.y = self.first_y + y - RULER_ROWS
        self.settle_cursor()
        if before == (self.x, self.y):  # A second click opens the cell.
            self.drill()
