"""A scatter plot on logarithmic axes, laid out in whole cells so that each label touches its own dot."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

Y_AXIS_WIDTH = 6  # a tick's number, and the axis
X_AXIS_HEIGHT = 2  # the axis, and the ticks' numbers
LARGEST_WRITTEN_POWER = 3  # A tick beyond 1000 or 0.001 is written as in 1e4, to fit beside the axis.
LABEL_CLEARANCE = 2  # These blanks at a label's far end keep it from seeming to belong to the next dot.

# A Braille character has two by four dots. Its code point is that of the blank one, plus a bit for each raised dot.
DOTS_ACROSS = 2
DOTS_DOWN = 4
BRAILLE_BLANK = 0x2800
BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # [left, right][from the top down]


def tick_text(power: int) -> str:
    """Write a power of ten as a number."""
    return f"{10.0**power:g}" if abs(power) <= LARGEST_WRITTEN_POWER else f"1e{power}"


class Range(NamedTuple):
    """The ends of an axis. These and all coordinates are logarithms to the base 10."""

    low: float
    high: float

    def share(self, value: float) -> float:
        """Tell how far along the axis a value lies, from 0 at its low end to 1 at its high end."""
        return (value - self.low) / (self.high - self.low)

    def value_at(self, share: float) -> float:
        """Give the value that lies this far along the axis."""
        return self.low + share * (self.high - self.low)

    def ticks(self) -> dict[int, str]:
        """Give each power of ten on the axis, with its number."""
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return {power: tick_text(power) for power in powers}


class Cell(NamedTuple):
    """A place in the plot. Row 0 is at the top."""

    column: int
    row: int


class Mark(NamedTuple):
    """What one cell shows."""

    character: str
    style: str


BLANK = Mark(" ", "")


class Scatter:
    """A plot in the making. Add curves first, then dots, and then labels, which cover curves and nothing else."""

    def __init__(self, x: Range, y: Range, width: int, height: int) -> None:
        self.x = x
        self.y = y
        self.columns = width - Y_AXIS_WIDTH
        self.rows = height - X_AXIS_HEIGHT
        self.marks: dict[Cell, Mark] = {}
        self.curve_bits: dict[Cell, int] = {}  # the Braille dots that the curves have raised
        self.taken: set[Cell] = set()  # by a dot or a label

    def cell(self, x: float, y: float) -> Cell:
        """Find the cell that a point lies in."""
        column = int(self.x.share(x) * self.columns)
        row = int((1 - self.y.share(y)) * self.rows)
        return Cell(min(column, self.columns - 1), min(row, self.rows - 1))

    def curve(self, y_at: Callable[[float], float], style: str) -> None:
        """Draw a function in Braille, with one dot in each column of dots."""
        dot_columns = DOTS_ACROSS * self.columns
        for dot_column in range(dot_columns):
            x = self.x.value_at((dot_column + 0.5) / dot_columns)  # the middle of the dot
            dot_row = math.floor((1 - self.y.share(y_at(x))) * DOTS_DOWN * self.rows)
            column, across = divmod(dot_column, DOTS_ACROSS)
            row, down = divmod(dot_row, DOTS_DOWN)
            cell = Cell(column, row)
            self.curve_bits[cell] = self.curve_bits.get(cell, 0) | BRAILLE_BITS[across][down]
            self.marks[cell] = Mark(chr(BRAILLE_BLANK + self.curve_bits[cell]), style)

    def dot(self, cell: Cell, marker: str, style: str) -> None:
        """Put a character in a cell, where no label may cover it."""
        self.marks[cell] = Mark(marker, style)
        self.taken.add(cell)

    def label(self, dot: Cell, text: str, style: str) -> bool:
        """Write on the right of a dot, or else on its left. Tell whether there was room."""
        on_the_right = Cell(dot.column + 1, dot.row)
        on_the_left = Cell(dot.column - len(text) - 1, dot.row)
        if self.write(on_the_right, f" {text}", style, clear_after=LABEL_CLEARANCE):
            return True
        return self.write(on_the_left, f"{text} ", style, clear_before=LABEL_CLEARANCE)

    def write(self, start: Cell, text: str, style: str, clear_before: int = 0, clear_after: int = 0) -> bool:
        """Write a text if its cells, and some on either side, are free. Tell whether they were."""
        end = start.column + len(text)
        needed = {Cell(column, start.row) for column in range(start.column - clear_before, end + clear_after)}
        if start.column < 0 or end > self.columns or not needed.isdisjoint(self.taken):
            return False
        for column, character in enumerate(text, start.column):
            self.dot(Cell(column, start.row), character, style)
        return True

    def lines(self, axis_style: str) -> list[Text]:
        """Give the plot with its axes."""
        return self.rows_with_y_axis(axis_style) + self.x_axis(axis_style)

    def rows_with_y_axis(self, axis_style: str) -> list[Text]:
        """Give each row of marks, after its piece of the y axis."""
        ticks = {self.cell(self.x.low, power).row: number for power, number in self.y.ticks().items()}
        lines = []
        for row in range(self.rows):
            axis = f"{ticks[row]}┤" if row in ticks else "│"
            line = Text.assemble((axis.rjust(Y_AXIS_WIDTH), axis_style))
            marks = [self.marks.get(Cell(column, row), BLANK) for column in range(self.columns)]
            for style, alike in groupby(marks, key=lambda mark: mark.style):
                line.append("".join(mark.character for mark in alike), style)
            lines.append(line)
        return lines

    def x_axis(self, style: str) -> list[Text]:
        """Give the x axis, and a line with the numbers of its ticks. A number that has no room is left out."""
        ticks = {self.cell(power, self.y.low).column: number for power, number in self.x.ticks().items()}
        axis = "└".rjust(Y_AXIS_WIDTH) + "".join("┬" if column in ticks else "─" for column in range(self.columns))
        numbers = ""
        for column, number in ticks.items():
            start = Y_AXIS_WIDTH + column - len(number) // 2
            if start > len(numbers) and start + len(number) <= len(axis):
                numbers = numbers.ljust(start) + number
        return [Text(axis, style), Text(numbers, style)]
