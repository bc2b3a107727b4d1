"""Bars, sparklines and columns, drawn in characters."""

from collections.abc import Sequence
from itertools import pairwise

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from llmtop.tui.palette import Palette

LEVELS = " ▁▂▃▄▅▆▇█"
DOTS = " ⣀⣀⣤⣤⣶⣶⣿⣿"
EIGHTHS = " ▏▎▍▌▋▊▉"


def fit(text: str, width: int) -> str:
    """Pad a text to exactly `width` cells, or cut it with an ellipsis."""
    if width <= 0:
        return ""
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def bar(share: float | None, width: int) -> str:
    """Draw a share of `width` cells, to an eighth of a cell."""
    whole, rest = divmod(round(min(max(share or 0, 0), 1) * max(width, 0) * 8), 8)
    return fit("█" * whole + EIGHTHS[rest].strip(), width)


def gauge(share: float | None, width: int, colour: str, palette: Palette) -> Text:
    """Draw a share of `width` cells in whole cells, with dots for the rest."""
    filled = round(min(max(share or 0, 0), 1) * max(width, 0))
    return Text.assemble(("■" * filled, colour), ("·" * (width - filled), palette.faint))


def graph(values: Sequence[float], width: int, height: int = 1, top: float | None = None) -> list[str]:
    """Draw the last `width` values, as rows from the top down. The scale starts at zero; NaN leaves a gap."""
    values = [value if value > 0 else 0 for value in values[-width:]] if width > 0 else []
    top = top or max(values, default=0) or 1
    # Any value above zero gets at least an eighth of a row.
    eighths = [max(1, round(value / top * height * 8)) if value > 0 else 0 for value in values]
    levels = LEVELS if height == 1 else DOTS
    rows = []
    for row in reversed(range(height)):
        glyph_of = {level: levels[min(max(level - 8 * row, 0), 8)] for level in set(eighths)}
        rows.append("".join([glyph_of[level] for level in eighths]).rjust(width))
    return rows


def buckets(count: int, wanted: int) -> list[slice]:
    """Divide `count` items into at most `wanted` nearly equal stretches."""
    pieces = min(count, wanted)
    if pieces <= 0:
        return []
    edges = [count * piece // pieces for piece in range(pieces + 1)]
    return [slice(start, end) for start, end in pairwise(edges)]


def spread(left: Text, right: Text, width: int) -> Text:
    """Put two texts at the ends of a line. The right one is dropped if both do not fit."""
    gap = width - left.cell_len - right.cell_len
    return Text.assemble(left, " " * gap, right) if gap > 0 else left


def those_that_fit(parts: Sequence[Text], width: int, gap: str = "  ") -> Text:
    """Join parts into a line, and leave out each one that would make it too wide."""
    line = Text()
    for part in parts:
        before = gap if line else ""
        if line.cell_len + len(before) + part.cell_len <= width:
            line = Text.assemble(line, before, part)
    return line


def packed(parts: Sequence[Text], width: int, gap: str = "  ") -> list[Text]:
    """Put parts on as many lines as they need, without breaking one."""
    lines: list[Text] = []
    for part in parts:
        if lines and lines[-1].cell_len + len(gap) + part.cell_len <= width:
            lines[-1] = Text.assemble(lines[-1], gap, part)
        else:
            lines.append(part)
    return lines


def labelled(label: str, value: str, palette: Palette) -> Text:
    return Text.assemble((f"{label} ", palette.dim), value)
