"""Bars, sparklines and columns, drawn in characters."""

from collections.abc import Sequence
from itertools import pairwise

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from tui.palette import Palette

LEVELS = " ▁▂▃▄▅▆▇█"
DOTS = " ⣀⣀⣤⣤⣶⣶⣿⣿"
EIGHTHS = " ▏▎▍▌▋▊▉"


def fit(text: str, width: int) -> str:
    """Exactly `width` cells."""
    if width <= 0:
        return ""
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def bar(share: float | None, width: int) -> str:
    whole, rest = divmod(round(min(max(share or 0, 0), 1) * max(width, 0) * 8), 8)
    return fit("█" * whole + EIGHTHS[rest].strip(), width)


def gauge(share: float | None, width: int, colour: str, palette: Palette) -> Text:
    filled = round(min(max(share or 0, 0), 1) * max(width, 0))
    return Text.assemble(("■" * filled, colour), ("·" * (width - filled), palette.faint))


def graph(values: Sequence[float], width: int, height: int = 1, top: float | None = None) -> list[str]:
    """Rows from the top down, for the last `width` values. The scale starts at zero; NaN leaves a gap."""
    values = [value if value > 0 else 0 for value in values[-width:]] if width > 0 else []
    top = top or max(values, default=0) or 1
    eighths = [max(value > 0, round(value / top * height * 8)) for value in values]
    levels = LEVELS if height == 1 else DOTS
    rows = ("".join(levels[min(max(level - 8 * row, 0), 8)] for level in eighths) for row in reversed(range(height)))
    return [row.rjust(width) for row in rows]


def buckets(count: int, wanted: int) -> list[slice]:
    """`count` items in at most `wanted` nearly equal stretches."""
    pieces = min(count, wanted)
    return (
        [slice(*ends) for ends in pairwise(count * piece // pieces for piece in range(pieces + 1))]
        if pieces > 0
        else []
    )


def spread(left: Text, right: Text, width: int) -> Text:
    """`right` is dropped if both do not fit."""
    gap = width - left.cell_len - right.cell_len
    return Text.assemble(left, " " * gap, right) if gap > 0 else left


def those_that_fit(parts: Sequence[Text], width: int, gap: str = "  ") -> Text:
    line = Text()
    for part in parts:
        if line.cell_len + part.cell_len + len(gap) * bool(line) <= width:
            line = Text.assemble(line, gap * bool(line), part)
    return line


def labelled(label: str, value: str, palette: Palette) -> Text:
    return Text.assemble((f"{label} ", palette.dim), value)
