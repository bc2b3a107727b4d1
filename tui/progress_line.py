"""The line that shows slow work, in the dashboard and on the command line."""

from rich.cells import cell_len
from rich.text import Text

from llmtop.tui.glyphs import fit, gauge
from llmtop.tui.pace import Pace
from llmtop.tui.palette import Palette
from llmtop.tui.text import printable

LONGEST_GAUGE = 30  # cells
SHORTEST_GAUGE = 6  # A shorter one would tell too little, and is left out.
SPACES_AROUND_GAUGE = 2
ROOM_FOR_FIGURES = len("99% · 1.20 GB of 4.92 GB · about 9 min 59 s left")  # kept free, so the gauge keeps its length


def progress_line(what: str, done: int, total: int, pace: Pace, width: int, palette: Palette) -> Text:
    """Give the work's name, a gauge and the figures. On a narrow line the gauge is dropped, then the name cut."""
    name = f"{printable(what)}…" if what else ""
    figures = pace.figures(done, total)
    if not figures:
        return Text(fit(name, width).rstrip())
    room_for_name = max(0, width - len(f" {figures}"))
    name = fit(name, room_for_name).rstrip()
    line = Text(f"{name} " if name else "")
    figures_width = max(len(figures), ROOM_FOR_FIGURES)
    room_for_gauge = width - cell_len(name) - figures_width - SPACES_AROUND_GAUGE
    gauge_width = min(LONGEST_GAUGE, room_for_gauge)
    if total and gauge_width >= SHORTEST_GAUGE:
        line += gauge(done / total, gauge_width, palette.accent, palette)
        line += " "
    line += figures
    line.truncate(width)
    return line
