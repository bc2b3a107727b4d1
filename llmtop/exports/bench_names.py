"""Short names for the cells of a benchmark, whose models, builds and programs are often long paths."""

from collections.abc import Sequence

from engine.bench.axes import LIBRARY, MODEL, OLLAMA, PROGRAM, Axis
from engine.bench.cells import Cell, varying
from engine.records.names import short_names


def short_values(cells: Sequence[Cell], axis: Axis) -> list[str]:
    """Returns each cell's value on an axis as text. A path is cut to the end that tells it from the others."""
    values = [cell.shown(axis) for cell in cells]
    if axis is MODEL:  # Ollama runs its own copy.
        values = [cell.program if cell.engine == OLLAMA else cell.request.model for cell in cells]
    if axis is PROGRAM:
        values = ["" if cell.engine == OLLAMA else cell.program for cell in cells]
    if axis not in (MODEL, LIBRARY, PROGRAM):
        return values
    paths = [value for value in values if value]
    names = dict(zip(paths, short_names(paths), strict=True))
    return [names.get(value, "") for value in values]


def short_labels(cells: Sequence[Cell], axes: Sequence[Axis]) -> list[str]:
    """Returns what `Cell.label` does for each cell, with short names in place of paths."""
    labels: list[list[str]] = [[] for _ in cells]
    for axis in axes:
        for words, value in zip(labels, short_values(cells, axis), strict=True):
            repeats_the_engine = axis is PROGRAM and any(word.endswith(f" {value}") for word in words)
            if value and not repeats_the_engine:
                words.append(f"{axis.flag} {value}" if axis.flag else value)
    return [" ".join(words) for words in labels]


def rival_names(cells: Sequence[Cell]) -> list[str]:
    """Names each cell by its row in the table, and by what tells it from the others under the same load."""
    axes = [axis for axis in varying(cells) if axis.place != "load"]
    labels = short_labels(cells, axes)
    return [f"#{place} ({label})" if label else f"#{place}" for place, label in enumerate(labels, start=1)]
