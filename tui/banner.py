"""The lines that lead a server's dashboard: the verdict, and what to do about it."""

from rich.console import Console
from rich.text import Text

from llmtop.engine.analysis.verdict import STATES
from llmtop.tui.glyphs import fit
from llmtop.tui.moment import Window
from llmtop.tui.palette import Palette
from llmtop.tui.text import printable

MARK = "▌ "


def wrapped(text: str, width: int, most_lines: int, console: Console) -> list[str]:
    """Break a text into lines. If there are too many, the last one ends in an ellipsis."""
    lines = [line.plain.rstrip() for line in Text(printable(text)).wrap(console, max(1, width))]
    if len(lines) > most_lines > 0:
        lines[most_lines - 1] = fit(" ".join(lines[most_lines - 1 :]), width)
    return lines[:most_lines]


def lead(window: Window) -> tuple[str, str, bool]:
    """Give the verdict, its advice, and whether it is a warning. A server that is away has nothing else to say."""
    report = window.judged
    state = window.state
    if state in STATES and not window.final_report and (state == "gone" or not report.findings):
        return STATES[state], "", state in ("gone", "unanswering")
    if report.findings:
        return report.findings[0].summary, report.findings[0].advice, True
    return report.verdict or "", "", False


def banner(window: Window, width: int, height: int, palette: Palette, console: Console) -> list[Text]:
    """Lay out the verdict and its advice in at most `height` lines, of which the advice keeps one at least."""
    verdict, advice, is_warning = lead(window)
    colour = palette.warm if is_warning else palette.accent
    room = width - len(MARK)
    first = wrapped(verdict, room, height - 1 if advice else height, console)
    rest = wrapped(advice, room, height - len(first), console) if advice else []
    return [
        *(Text.assemble((MARK, colour), (line, f"bold {colour}")) for line in first),
        *(Text.assemble((MARK, colour), line) for line in rest),
    ]
