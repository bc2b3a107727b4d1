"""Follows the speed along one axis while the others stay fixed, and explains it from the times of the stages."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from llmtop.engine.analysis.intervals import TimeRatio
from llmtop.engine.bench.axes import SWEPT_AXES, Axis
from llmtop.engine.bench.benchmark_format import Point, Sweep
from llmtop.engine.bench.cells import Cell, by_rounds, mean, varying
from llmtop.engine.bench.interval_text import interval_text

LEAST_EFFICIENCY = 0.6  # the least parallel efficiency of a stage that still scales
LARGE_SHARE = 0.02  # of a token's time; smaller stages are not worth naming
MAX_NAMED_STAGES = 6


def median_stage_ms(cell: Cell) -> dict[str, float]:
    """Returns each stage's milliseconds for a token, as the median of the runs."""
    traced = [sample.stage_ms for sample in cell.samples if sample.stage_ms]
    if not traced:
        return {}
    return {stage: statistics.median(run.get(stage, 0) for run in traced) for stage in traced[0]}


def stage_ms_by_run(cell: Cell, stage: str) -> list[float | None]:
    """Returns one stage's milliseconds for a token in each run."""
    return [(sample.stage_ms or {}).get(stage) for sample in cell.samples]


def bounds(ratio: TimeRatio | None) -> tuple[float, float]:
    """Returns the interval of a ratio. Without one, the ratio may be anything."""
    if ratio is None or ratio.interval is None:
        return 0, math.inf
    return ratio.interval


def explain_scaling(cells: list[Cell], points: list[Point]) -> str:
    """Names the large stages that gain too little between the fewest and the most threads, beyond the noise."""
    first = points[0]
    last = points[-1]
    overall = f"From {first.value} to {last.value} threads the speed-up is {last.speedup:.2f}×"
    if last.speedup_interval is None:
        return f"{overall}. There are too few runs to tell that from noise. Raise --runs."
    low, high = last.speedup_interval
    overall += f" ({interval_text(last.speedup_interval)})."
    least_speedup = LEAST_EFFICIENCY * (last.value / first.value)
    if low <= 1 and high >= least_speedup:  # the runs fit both no gain and good scaling
        return f"{overall} The runs are too noisy to say what scales. Raise --runs."
    many_threads_ms = median_stage_ms(cells[-1])
    if not many_threads_ms:
        return overall

    large_ms = LARGE_SHARE * sum(many_threads_ms.values())
    stuck = []
    is_unclear = False
    for stage, ms in sorted(many_threads_ms.items(), key=lambda item: item[1], reverse=True):
        speedup = cells[0].experiment.ratio(stage_ms_by_run(cells[0], stage), stage_ms_by_run(cells[-1], stage))
        if ms < large_ms or speedup is None:
            continue
        stage_low, stage_high = bounds(speedup)
        if stage_high < least_speedup:
            stuck.append(f"{stage} ({speedup.ratio:.2f}×)")
        elif stage_low < least_speedup:
            is_unclear = True
    if stuck:
        return f"{overall} These stop scaling: {', '.join(stuck[:MAX_NAMED_STAGES])}."
    if is_unclear:
        return f"{overall} The stages' times are too noisy to say whether all of them scale."
    return f"{overall} Every large stage scales."


def explain_attention(cells: list[Cell], points: list[Point]) -> str:
    """Says between which depths attention begins to take longer than the multiplications by the weights."""
    last_depth_below = None
    for cell, point in zip(cells, points, strict=True):
        matmul_ms = [sample.matmul_ms for sample in cell.samples]
        share = cell.experiment.ratio(stage_ms_by_run(cell, "attn_core"), matmul_ms)
        if share is None:
            return "This program does not tell its stages."
        low, high = bounds(share)
        if high < 1:
            last_depth_below = point.value
        elif low > 1 and last_depth_below is None:
            return f"Attention outweighs the weights from depth {point.value:,}."
        elif low > 1:
            return f"Attention overtakes the weights between depth {last_depth_below:,} and {point.value:,}."
    assert share is not None
    return f"At depth {points[-1].value:,} attention takes {share.ratio:.0%} of the weights' time."


EXPLANATIONS = {"scaling": explain_scaling, "attention": explain_attention}


def point_of(cell: Cell, first: Cell, axis: Axis) -> Point:
    """Returns a cell's place in a sweep that begins with `first`. Its speed-up is paired, like the table's."""
    paired = by_rounds(cell, first)
    speedup = paired.ratio if paired else cell.speed / first.speed
    efficiency = speedup * first.count(axis) / cell.count(axis) if axis.sweep == "scaling" else None
    return Point(
        value=cell.count(axis),
        decode_tok_s=mean(sample.decode_tok_s for sample in cell.samples) or 0,
        speedup=speedup,
        efficiency=efficiency,
        rtf=mean(sample.rtf for sample in cell.samples),
        speedup_interval=paired.interval if paired and cell is not first else None,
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
