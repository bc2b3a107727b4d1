"""Finds the settings that a benchmark has shown to be faster by more than the noise."""

from llmtop.engine.bench.axes import ENGINE, LOAD_AXES, MODEL, Axis
from llmtop.engine.bench.cells import Cell, by_rounds, varying
from llmtop.engine.bench.experiment import LEAST_GAIN
from llmtop.engine.common.quoting import command_line


def load_of(cell: Cell) -> list[int]:
    """Returns the size of a cell's load, for sorting: the depth first, and then the length of the prompt."""
    return [cell.count(axis) for axis in LOAD_AXES]


def clearly_beats(best: Cell, other: Cell) -> bool:
    """Says whether the other cell is slower by more than the noise, and by enough to matter."""
    ratio = by_rounds(best, other)
    return ratio is not None and ratio.verdict(LEAST_GAIN) == "slower"


def settled_axes(best: Cell, rivals: list[Cell]) -> list[Axis]:
    """Returns the axes on which every cell that differs from the best one is clearly slower."""
    close_rivals = [cell for cell in rivals if not clearly_beats(best, cell)]
    return [axis for axis in varying(rivals) if all(cell.shown(axis) == best.shown(axis) for cell in close_rivals)]


def arguments(cell: Cell, axes: list[Axis]) -> list[str]:
    """Returns the flags that choose a cell's values on some axes, apart from those that go without saying."""
    words = []
    for axis in axes:
        value = cell.shown(axis)
        if axis.flag and value not in ("", axis.implied):
            words += [axis.flag, value]
    return words


def recommend_peer(best: Cell, rivals: list[Cell], axes: list[Axis]) -> str | None:
    """Names an outside program and the flags that made it fast, if every other program is clearly slower."""
    others = [cell for cell in rivals if (cell.engine, cell.program) != (best.engine, best.program)]
    if not all(clearly_beats(best, cell) for cell in others):
        return None
    flags = arguments(best, [axis for axis in axes if axis is not ENGINE and best.was_given(axis)])
    condition = f" with {command_line(flags)}" if flags else ""
    return f"{best.engine} ({best.program}) decodes fastest{condition}."


def recommend(cells: list[Cell]) -> str | None:
    """Returns the command that was fastest under the heaviest load, or None if no setting stands out."""
    measured = [cell for cell in cells if cell.speed]
    heaviest = max(map(load_of, measured), default=None)
    rivals = [cell for cell in measured if load_of(cell) == heaviest]
    if len(rivals) < 2:
        return None
    best = max(rivals, key=lambda cell: cell.speed)
    axes = settled_axes(best, rivals)
    if not axes:
        return None

    if best.is_peer:
        return recommend_peer(best, rivals, axes)
    flags = arguments(best, axes)
    if not flags and MODEL not in axes:
        return None
    return command_line(["llmtop", best.request.model, *flags])
