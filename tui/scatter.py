"""A scatter plot on logarithmic axes, laid out in whole cells so that each label touches its own dot."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

Y_AXIS_WIDTH = 6  # a tick's number, and the axis
X_AXIS_HEIGHT = 2  # the axis, and the ticks' numbers
BRAILLE_BLANK = 0x2800
BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # [left, right][from the top down]


class Range(NamedTuple):
    """The ends of an axis. These and all coordinates are logarithms to the base 10."""

    low: float
    high: float

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> dict[int, str]:
        """Give each power of ten on the axis, with its number."""
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return {power: f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}" for power in powers}


class Cell(NamedTuple):
    """A place in the plot. Row 0 is at the top."""

    column: int
    row: int


class Scatter:
    """Takes curves first, then dots, and then labels, which cover curves and nothing else."""

    def __init__(self, x: Range, y: Range, width: int, height: int) -> None:
        self.x = x
        self.y = y
        self.columns = width - Y_AXIS_WIDTH
        self.rows = height - X_AXIS_HEIGHT
        self.marks: dict[Cell, tuple[str, str]] = {}  # a character and its style
        self.curve_bits: dict[Cell, int] = {}
        self.taken: set[Cell] = set()

    def cell(self, x: float, y: float) -> Cell:
        column = int(self.x.share(x) * self.columns)
        row = int((1 - self.y.share(y)) * self.rows)
        return Cell(min(column, self.columns - 1), min(row, self.rows - 1))

    def curve(self, y_at: Callable[[float], float], style: str) -> None:
        """Draw a function in Braille, which has two by four dots in a cell."""
        for across in range(2 * self.columns):
            x = self.x.low + (across + 0.5) / (2 * self.columns) * (self.x.high - self.x.low)
            down = math.floor((1 - self.y.share(y_at(x))) * 4 * self.rows)
            cell = Cell(across // 2, down // 4)
            self.curve_bits[cell] = self.curve_bits.get(cell, 0) | BRAILLE_BITS[across % 2][down % 4]
            self.marks[cell] = (chr(BRAILLE_BLANK + self.curve_bits[cell]), style)

    def dot(self, cell: Cell, marker: str, style: str) -> None:
        self.marks[cell] = (marker, style)
        self.taken.add(cell)

    def label(self, dot: Cell, text: str, style: str) -> bool:
        """Write on the right of a dot, or else on its left. Tell whether there was room."""
        on_the_right = Cell(dot.column + 1, dot.row)
        on_the_left = Cell(dot.column - len(text) - 1, dot.row)
        # Two blanks at the far end keep a label from seeming to belong to the next dot.
        if self.write(on_the_right, f" {text}", style, clear_after=2):
            return True
        return self.write(on_the_left, f"{text} ", style, clear_before=2)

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
        y_ticks = {self.cell(self.x.low, power).row: number for power, number in self.y.ticks().items()}
        lines = []
        for row in range(self.rows):
            axis = f"{y_ticks[row]}┤" if row in y_ticks else "│"
            line = Text.assemble((axis.rjust(Y_AXIS_WIDTH), axis_style))
            marks = [self.marks.get(Cell(column, row), (" ", "")) for column in range(self.columns)]
            for style, alike in groupby(marks, key=lambda mark: mark[1]):
                line.append("".join(character for character, _ in alike), style)
            lines.append(line)

        x_ticks = {self.cell(power, self.y.low).column: number for power, number in self.x.ticks().items()}
        axis = "└".rjust(Y_AXIS_WIDTH) + "".join("┬" if column in x_ticks else "─" for column in range(self.columns))
        numbers = ""
        for column, number in x_ticks.items():
            start = Y_AXIS_WIDTH + column - len(number) // 2
            if len(numbers) < start <= len(axis) - len(number):
                numbers = numbers.ljust(start) + number
        return [*lines, Text(axis, axis_style), Text(numbers, axis_style)]
