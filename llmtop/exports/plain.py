"""Text, Markdown, CSV and JSON. In each, foreign text stays text."""

import csv
import html
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from rich import box, table
from rich.console import Console, RenderableType
from rich.text import Text

from llmtop.exports.document import Chart, Code, Document, Facts, Folded, Lines, Plot, Table
from llmtop.tui.palette import DARK
from llmtop.tui.text import printable

FILE_WIDTH = 160
WIDEST_PLOT = 90
PLOT_HEIGHT = 14
WORD_STYLES = {**DARK.groups, "FAIL": "bold red", "pass": "green", "slower": "bold red", "faster": "bold green"}
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
FORMULA_STARTS = ("=", "+", "-", "@")


def plain(text: str) -> Text:
    """Make text that rich reads no markup in. A group's name or a verdict gets its colour."""
    return Text(printable(text), WORD_STYLES.get(text, ""))


def draw_plot(plot: Plot, width: int) -> str:
    from llmtop.tui.plots import line_chart  # plotext is slow to import

    lines = line_chart(plot.series, plot.x_label, min(width, WIDEST_PLOT), PLOT_HEIGHT)
    return "\n".join(line.plain.rstrip() for line in lines)


def renderable(part: Facts | Table | Lines | Plot, width: int) -> RenderableType:
    """Return what rich prints for one part of a document."""
    match part:
        case Plot():
            return Text(draw_plot(part, width))
        case Lines():
            return Text("\n".join(map(printable, part.lines)))
        case Facts():
            grid = table.Table.grid(table.Column(style="dim"), table.Column(overflow="fold"), padding=(0, 2))
            rows: Sequence[Sequence[str]] = part.pairs
        case Table():
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
            rows = part.rows
            for name in part.columns:
                grid.add_column(
                    plain(name.lstrip("<")), justify="left" if name.startswith("<") else "right", overflow="fold"
                )
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def has_content(part: Facts | Table | Lines | Code | Plot | Chart | Folded) -> bool:
    """Say whether a part has anything to show. Every kind of part holds that in its last field."""
    return bool(part[-1])


def unfolded(document: Document) -> Iterator[Facts | Table | Lines | Code | Plot]:
    """Give the parts that have something in them, with the folded ones in their place."""
    for part in document:
        if isinstance(part, Folded):
            yield from unfolded(part.parts)
        elif has_content(part):
            yield Code("", part.lines) if isinstance(part, Chart) else part


def as_text(document: Document, *, to_terminal: bool) -> str:
    """Lay out a document with colours at the terminal's width, or without them for a file."""
    console = Console() if to_terminal else Console(width=FILE_WIDTH, color_system=None)
    with console.capture() as captured:
        for part in unfolded(document):
            if part.title:
                console.print(Text(printable(part.title), "bold"))
            if isinstance(part, Code):
                console.print(Text("\n".join(map(printable, part.lines))), soft_wrap=True)
            else:
                console.print(renderable(part, console.width), "")
            console.print()
    return re.sub(r" +\n", "\n", captured.get()).replace("\n\n\n", "\n\n").rstrip("\n") + "\n"


def escape(text: str) -> str:
    """Keep Markdown from reading formatting, links or mentions into text."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def as_markdown(document: Document) -> Iterator[str]:
    """Give a document as GitHub's Markdown, piece by piece."""
    for part in filter(has_content, document):
        if isinstance(part, Chart):
            part = Code("", part.lines)
        if isinstance(part, Folded):
            if inside := "".join(as_markdown(part.parts)):
                title = html.escape(printable(part.title))
                yield f"<details>\n<summary>{title}</summary>\n\n{inside}</details>\n\n"
            continue
        if part.title:
            yield f"### {escape(part.title)}\n\n"
        match part:
            case Plot():
                yield "".join(f"    {line}\n" for line in draw_plot(part, FILE_WIDTH).splitlines())
            case Code():
                yield from (f"    {printable(line)}\n" for line in part.lines)
            case Lines():
                yield from (f"- {escape(line.strip())}\n" for line in part.lines)
            case Facts():
                yield from (f"- **{escape(name)}**: {escape(value)}\n" for name, value in part.pairs)
            case Table():
                names = [escape(name.lstrip("<")) for name in part.columns]
                alignments = [":--" if name.startswith("<") else "--:" for name in part.columns]
                rows = [[escape(cell) for cell in row] for row in part.rows]
                yield from (f"| {' | '.join(row)} |\n" for row in (names, alignments, *rows))
        yield "\n"


def csv_cell(value: object) -> object:
    """Flatten a value to one cell, in which a spreadsheet finds no formula."""
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(FORMULA_STARTS):  # a spreadsheet would run it
        return "'" + printable(value)
    return printable(value)


def as_csv(rows: list[dict[str, Any]], columns: Sequence[str] = ()) -> str:
    """The header is `columns` if they are given, and otherwise the keys of the rows."""
    text = io.StringIO()
    header = columns or list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: csv_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def as_json(value: object) -> str:
    """Write JSON in ASCII, so that no control character reaches a terminal. What is not finite becomes null."""
    return json.dumps(msgspec.json.decode(msgspec.json.encode(value)), indent=2) + "\n"
