"""What a printed result is made of, before it is text or Markdown. Every string in it is plain text."""

from collections.abc import Sequence
from typing import NamedTuple


class Facts(NamedTuple):
    title: str
    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    title: str
    columns: Sequence[str]  # those that begin with "<" hold words and align left
    rows: Sequence[Sequence[str]]


class Lines(NamedTuple):
    title: str
    lines: Sequence[str]


class Plot(NamedTuple):
    title: str
    x_label: str
    series: dict[str, tuple[Sequence[float], Sequence[float]]]


Document = list[Facts | Table | Lines | Plot]  # a part with nothing in it is left out
