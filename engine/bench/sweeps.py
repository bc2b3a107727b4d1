"""Follows the speed along one axis while the others stay fixed, and explains it from the times of the stages."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from engine.bench.axes import SWEPT_AXES, Axis
from engine.bench.cells import Cell, mean, varying
from engine.bench.results import Point, Sweep

LEAST_EFFICIENCY = 0.6  # the least parallel efficiency of a stage that still scales
LARGE_SHARE = 0.02  # of a token's time; smaller stages are not worth naming
MAX_NAMED_STAGES = 6


def median_stage_ms(cell: Cell) -> dict[str, float]:
    """Returns each stage's milliseconds for a token, as the median of the runs."""
    traced = [sample.stage_ms for sample in cell.samples if sample.stage_ms]
    if not traced:
        return {}
    return {stage: statistics.median(run.get(stage, 0) for run in traced) for stage in traced[0]}


def explain_scaling(cells: list[Cell], points: list[Point]) -> str:
    """Names the large stages that gain too little between the fewest and the most threads."""
    first, last = points[0], points[-1]
    overall = f"From {first.value} to {last.value} threads the speed-up is {last.speedup:.2f}×."
    few_threads_ms = median_stage_ms(cells[0])
    many_threads_ms = median_stage_ms(cells[-1])
    if not many_threads_ms:
        return overall

    least_speedup = LEAST_EFFICIENCY * (last.value / first.value)
    large_ms = LARGE_SHARE * sum(many_threads_ms.values())
    stuck = []
    for stage, ms in sorted(many_threads_ms.items(), key=lambda item: item[1], reverse=True):
        if ms < large_ms or not few_threads_ms.get(stage):
            continue
        speedup = few_threads_ms[stage] / ms
        if speedup < least_speedup:
            stuck.append(f"{stage} ({speedup:.2f}×)")
    if stuck:
        return f"{overall} These stop scaling: {', '.join(stuck[:MAX_NAMED_STAGES])}."
    return f"{overall} Every large stage scales."


def explain_attention(cells: list[Cell], points: list[Point]) -> str:
    """Says at which depth attention begins to take longer than the multiplications by the weights."""
    attention_ms = [median_stage_ms(cell).get("attn_core", 0) for cell in cells]
    if not all(attention_ms):
        return "This program does not tell its stages."
    weights_ms = [mean(sample.matmul_ms for sample in cell.samples) or 0 for cell in cells]
    for index, point in enumerate(points):
        if attention_ms[index] <= weights_ms[index]:
            continue
        if index == 0:
            return f"Attention outweighs the weights from depth {point.value:,}."
        return f"Attention overtakes the weights between depth {points[index - 1].value:,} and {point.value:,}."
    share = attention_ms[-1] / weights_ms[-1]
    return f"At depth {points[-1].value:,} attention takes {share:.0%} of the weights' time."


EXPLANATIONS = {"scaling": explain_scaling, "attention": explain_attention}


def point_of(cell: Cell, first: Cell, axis: Axis) -> Point:
    """Returns a cell's place in a sweep that begins with `first`."""
    speedup = cell.speed / first.speed
    efficiency = speedup * first.count(axis) / cell.count(axis) if axis.sweep == "scaling" else None
    return Point(
        value=cell.count(axis),
        decode_tok_s=mean(sample.decode_tok_s for sample in cell.samples) or 0,
        speedup=speedup,
        efficiency=efficiency,
        rtf=mean(sample.rtf for sample in cell.samples),
    )


def lines_along(axis: Axis, cells: list[Cell]) -> dict[str, list[Cell]]:
    """Groups the cells that differ on this axis alone, by a label of what they share, in rising order."""
    others = [other for other in varying(cells) if other != axis]
    groups = defaultdict[str, dict[int, Cell]](dict)
    for cell in cells:
        groups[cell.label(others)][cell.count(axis)] = cell
    return {label: [group[value] for value in sorted(group)] for label, group in groups.items()}


def sweeps(cells: list[Cell]) -> Iterator[Sweep]:
    """Yields a sweep for each line of two or more measured cells along an axis that is swept."""
    measured = [cell for cell in cells if cell.speed]
    for axis in SWEPT_AXES:
        assert axis.sweep is not None
        explain = EXPLANATIONS[axis.sweep]
        for label, line in lines_along(axis, measured).items():
            if len(line) > 1:
                points = [point_of(cell, line[0], axis) for cell in line]
                yield Sweep(axis=axis.title, label=label, points=points, explanation=explain(line, points))
