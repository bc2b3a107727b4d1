"""What a printed result is made of, before it is text or Markdown. Every string in it is plain text."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Facts(NamedTuple):
    """Labels and their values, one pair to a line."""

    title: str
    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    """Rows of cells under a header."""

    title: str
    columns: Sequence[str]  # those that begin with "<" hold words and align left
    rows: Sequence[Sequence[str]]


class Lines(NamedTuple):
    """Sentences, which Markdown shows as a list."""

    title: str
    lines: Sequence[str]


class Code(NamedTuple):
    """Lines that are meant to be pasted, so they are never wrapped or escaped."""

    title: str
    lines: Sequence[str]


class Plot(NamedTuple):
    """A line chart. Each series has a name, its x values and its y values."""

    title: str
    x_label: str
    series: dict[str, tuple[Sequence[float], Sequence[float]]]


class Chart(NamedTuple):
    """A figure that Plotly draws on a web page. Other formats show its lines of text, if it has any."""

    title: str
    traces: Sequence[dict[str, Any]]
    layout: dict[str, Any]
    lines: Sequence[str] = ()


class Folded(NamedTuple):
    """Parts that Markdown hides behind their title until the reader opens them."""

    title: str
    parts: "Document"


Document = list[Facts | Table | Lines | Code | Plot | Chart | Folded]  # a part with nothing in it is left out


def with_text_changed(document: Document, change: Callable[[str], str]) -> Document:
    """Pass each title, value, cell and line through a function."""
    changed: Document = []
    for part in document:
        title = change(part.title)
        match part:
            case Facts():
                changed.append(Facts(title, [(name, change(value)) for name, value in part.pairs]))
            case Table():
                changed.append(Table(title, part.columns, [[change(cell) for cell in row] for row in part.rows]))
            case Lines() | Code():
                changed.append(type(part)(title, [change(line) for line in part.lines]))
            case Folded():
                changed.append(Folded(title, with_text_changed(part.parts, change)))
            case Plot() | Chart():
                changed.append(part._replace(title=title))
    return changed
