"""What the cells of the heat map measure, and how a value becomes a cell's text and colour."""

from dataclasses import dataclass

import numpy as np

from llmtop.engine.analysis.hotspots import typical_ns
from llmtop.engine.analysis.totals import Totals
from llmtop.tui.palette import Palette
from llmtop.tui.text import figure, percent

MEASURES = ("time", "GB/s", "deviation")
FULL_DEVIATION = 0.3  # A stage that is this far from the same stage in other layers gets the strongest colour.
HEIGHTS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
DEVIATION_MARKS = "▼-·+▲"
CURSOR_MARK = "◆"
LEAST_WIDTH_FOR_DIGITS = 4
ROUNDS_TO_TEN = 9.95
ROUNDS_TO_A_THOUSAND = 999.5
BRIGHT = 0.55  # On a cell that is stronger than this, digits take the background's colour to stay legible.


def measure_stages(totals: Totals, measure: str) -> np.ndarray:
    """Give each stage's median in µs a token, in GB/s, or as its deviation from the same stage in other layers."""
    ns = np.maximum(totals.median_ns, 1)
    if measure == "time":
        return np.asarray(ns / max(1, totals.tokens) / 1e3)
    if measure == "GB/s":
        return np.asarray(totals.bytes / ns)
    return np.asarray(ns / typical_ns(totals, ns) - 1)


@dataclass(frozen=True)
class HeatScale:
    """Paints values as cells. The text alone tells the value: as a number if that fits, or else as a mark."""

    measure: str
    top: float  # the value of the brightest cell, unless the measure is deviation
    cell_width: int
    palette: Palette
    has_colour: bool

    def legend(self) -> str:
        """Give the scale in the marks that the cells have, or in colours where they have numbers."""
        has_marks = self.cell_width < LEAST_WIDTH_FOR_DIGITS
        if self.measure != "deviation":
            top = self.describe(self.top)
            return f"{HEIGHTS} 0 to {top}" if has_marks else f"brightest: {top}"
        if has_marks:
            return f"−{FULL_DEVIATION:.0%} {DEVIATION_MARKS} +{FULL_DEVIATION:.0%}"
        return f"blue −{FULL_DEVIATION:.0%} to orange +{FULL_DEVIATION:.0%}"

    def describe(self, value: float) -> str:
        """Spell a value out with its unit."""
        if self.measure == "deviation":
            return f"{percent(value, 0, '+')} against other layers"
        if self.measure == "time":
            return figure(value, "µs/tok")
        return figure(value or None, "GB/s")

    def cell(self, value: float, group: str, *, is_chosen: bool) -> tuple[str, str]:
        """Give a cell's text and style."""
        digits = self.digits(value)
        if is_chosen:
            return digits or CURSOR_MARK.ljust(self.cell_width), "reverse bold"
        text = digits or self.mark(value) * self.cell_width
        if not self.has_colour:
            return text, ""
        palette = self.palette
        colour = self.colour(value, group)
        strength = self.strength(value)
        if digits:
            foreground = palette.background if strength > BRIGHT else palette.text
            background = palette.shade(colour, 0.08 + 0.92 * strength)
        else:  # The mark itself carries the colour, on a faint ground.
            foreground = palette.shade(colour, 0.45 + 0.55 * strength)
            background = palette.shade(colour, 0.2 * strength)
        return text, f"{foreground} on {background}"

    def strength(self, value: float) -> float:
        """Place a value on the scale, from 0 to 1."""
        if self.measure == "deviation":
            return min(1.0, abs(value) / FULL_DEVIATION)
        return min(1.0, value / self.top)

    def colour(self, value: float, group: str) -> str:
        """A deviation is orange or blue by its sign. Other values have the colour of their stage's group."""
        if self.measure != "deviation":
            return self.palette.group(group)
        return self.palette.warm if value > 0 else self.palette.group("attn")

    def mark(self, value: float) -> str:
        """Give the one character that stands for a value."""
        strength = self.strength(value)
        if self.measure != "deviation":
            return HEIGHTS[round(strength * (len(HEIGHTS) - 1))]
        middle = len(DEVIATION_MARKS) // 2
        distance = round(strength * middle)
        return DEVIATION_MARKS[middle + distance if value > 0 else middle - distance]

    def digits(self, value: float) -> str | None:
        """Write a value as a number that fills the cell and ends in a space, or give None if it does not fit."""
        if self.cell_width < LEAST_WIDTH_FOR_DIGITS:
            return None
        if self.measure == "deviation":
            digits = f"{100 * value:+z.0f}"
        else:
            digits = f"{value:.0f}" if value >= ROUNDS_TO_TEN else f"{value:.1f}"
        if len(digits) >= self.cell_width and value >= ROUNDS_TO_A_THOUSAND:
            digits = f"{value / 1000:.0f}k"
        if len(digits) >= self.cell_width:
            return None
        return f"{digits} ".rjust(self.cell_width)
