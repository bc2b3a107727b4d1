"""Short names for the cells of a benchmark, whose models, builds and programs are often long paths."""

from collections.abc import Sequence

from llmtop.engine.bench.axes import LIBRARY, MODEL, OLLAMA, PROGRAM, Axis, label_of
from llmtop.engine.bench.cells import Cell, varying
from llmtop.engine.records.names import short_names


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
    programs = {name for name in short_values(cells, PROGRAM) if name}
    if len(programs) < 2:  # The engine's name already tells a single program from the other cells.
        axes = [axis for axis in axes if axis is not PROGRAM]
    columns = {axis: short_values(cells, axis) for axis in axes}
    return [label_of({axis: values[row] for axis, values in columns.items()}) for row in range(len(cells))]


def rival_names(cells: Sequence[Cell]) -> list[str]:
    """Names each cell by its row in the table, and by what tells it from the others under the same load."""
    axes = [axis for axis in varying(cells) if axis.place != "load"]
    labels = short_labels(cells, axes)
    return [f"#{place} ({label})" if label else f"#{place}" for place, label in enumerate(labels, start=1)]
