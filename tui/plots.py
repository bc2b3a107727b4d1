"""Plots by plotext, as lines of text for reports. It is slow to import, so the dashboard does not use it."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import plotext
from rich.text import Text

from llmtop.tui.palette import DARK, Palette
from llmtop.tui.text import printable

Series = tuple[Sequence[float], Sequence[float]]
LEAST_WIDTH = 16
LEAST_HEIGHT = 4
CELLS_A_TICK = 12
ROWS_A_TICK = 3


def channels(colour: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(colour[1:]))


def pixel(colour: str) -> Any:
    return plotext.pixel(channels(colour))


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Give the multiples of a round step that divide a range into at most this many parts."""
    rough = (high - low) / max(1, most)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Canvas:
    """A figure of plotext, with round numbers on its axes."""

    def __init__(self, width: int, height: int, palette: Palette) -> None:
        self.width = max(width, LEAST_WIDTH)
        self.height = max(height, LEAST_HEIGHT)
        self.palette = palette
        self.figure = plotext.figure
        plotext.terminal.limit(False, False)
        self.figure.clear()
        self.figure.theme("colorless")
        self.figure.plot_size(self.width, self.height)
        self.figure.axes(False)

    def axis(self, name: str, low: float, high: float, *, whole: bool = False) -> None:
        """Set the range and the ticks of the axis "x" or "y". With `whole`, only whole numbers get a tick."""
        high = high if high > low else low + 1
        ticks = round_ticks(
            low, high, self.width // CELLS_A_TICK if name == "x" else max(2, self.height // ROWS_A_TICK)
        )
        ticks = [tick for tick in ticks if not whole or tick == round(tick)] or [low]
        labels = [f"{tick:g}" for tick in ticks]
        ruler = self.figure.ruler(name)
        ruler.lim(low, high)
        ruler.ticks(ticks, labels if name == "x" else [f"{label:>5} " for label in labels])
        ruler.pixel(plotext.pixel(channels(self.palette.dim), channels(self.palette.background)))

    def line(self, xs: Sequence[float], ys: Sequence[float], colour: str, marker: str = "braille") -> None:
        self.figure.draw(self.figure.signal(list(xs), list(ys), marker=plotext.marker(marker, pixel(colour))).lines())

    def points(self, xs: Sequence[float], ys: Sequence[float], colour: str, marker: str = "braille") -> None:
        self.figure.draw(self.figure.signal(list(xs), list(ys), marker=plotext.marker(marker, pixel(colour))))

    def lines(self) -> list[Text]:
        return [Text.from_ansi(line) for line in self.figure.build().string().splitlines()]


def line_chart(series: Mapping[str, Series], x_label: str, width: int, height: int) -> list[Text]:
    """Draw a chart to be printed. Each series has its own marker, since there may be no colour."""
    canvas = Canvas(width, height, DARK)
    markers = dict(zip(series, cycle("●○■□▲△◆◇")))
    xs = [x for its_xs, _ in series.values() for x in its_xs]
    ys = [y for _, its_ys in series.values() for y in its_ys]
    canvas.axis("x", min(xs), max(xs), whole=True)
    canvas.axis("y", 0, max(ys))
    for pair in series.values():
        canvas.line(*pair, DARK.dim)
    for name, pair in series.items():
        canvas.points(*pair, DARK.text, markers[name])
    legend = [Text(f"{marker} {printable(name)}") for name, marker in markers.items()]
    return [*canvas.lines(), Text(x_label.center(width)), *legend]
