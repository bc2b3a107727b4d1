"""The rows of the stage table at each depth: groups, then stages, then layers."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.hotspots import gather, hotspot, labels_on_host, row_name
from llmtop.engine.analysis.report_format import Hotspot
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.stages import DEVICE_GRAPH, Stage
from llmtop.tui.moment import Moment

Path = tuple[str, ...]  # a group, then a stage's label, then a layer
# A row's depth is the length of its path.
GROUP_DEPTH = 1
STAGE_DEPTH = 2
LAYER_DEPTH = 3
OUTSIDE_THE_GRAPH = ("server", "graph_setup", "draft")


class Row(NamedTuple):
    """A line of the table, whose figures are the sum of some stages."""

    path: Path
    figures: Hotspot
    members: list[int]  # the numbers of those stages
    indented: bool = False


ORDERS: dict[str, Callable[[Row], float]] = {
    "time": lambda row: -row.figures.share,
    "GB/s": lambda row: -(row.figures.gb_s or 0),
    "model order": lambda row: row.members[0],
}


def is_outside_the_graph(stage: Stage) -> bool:
    """Tell whether a stage is a server's work around the graph, which has a row of its own as sampling does."""
    return stage.layer is None and stage.name in OUTSIDE_THE_GRAPH


def colour_group(stage: Stage) -> str:
    """Name the group whose colour a stage has."""
    return "outside" if is_outside_the_graph(stage) else stage.group


def path_of(stage: Stage, on_host: set[str]) -> Path:
    """Place a stage in the table, given the labels of the stages that ran on the processor."""
    if stage.name == DEVICE_GRAPH:
        return stage.device, stage.label, "once a step"
    if stage.kernel == "copy":
        return "copies", stage.label, "once a step"
    group = stage.name if is_outside_the_graph(stage) else stage.group
    label = row_name(stage, on_host)
    return group, label, "once a step" if stage.layer is None else f"layer {stage.layer}"


def stages_by_path(moment: Moment) -> dict[Path, list[int]]:
    """Give the numbers of the stages in the focus that ran, by their full paths."""
    on_host = labels_on_host(moment.totals)
    return gather(moment.totals, lambda stage: path_of(stage, on_host), lambda stage: in_focus(stage, moment.focus))


def rows_under(moment: Moment, by_path: dict[Path, list[int]], parent: Path, depth: int) -> list[Row]:
    """Sum the stages below a parent into one row for each path of that depth."""
    members: dict[Path, list[int]] = defaultdict(list)
    for path, numbers in by_path.items():
        if path[: len(parent)] == parent:
            members[path[:depth]] += numbers
    totals = moment.totals
    peaks = moment.window.header.peaks
    rows = []
    for path, numbers in members.items():
        numbers.sort()
        rows.append(Row(path, hotspot(totals, path[-1], numbers, peaks), numbers))
    return rows


def by_its_median(row: Row, totals: Totals) -> Row:
    """Give a layer the figures of its median token, so that one stall does not decide its rank."""
    figures = row.figures
    median_ns = float(totals.median_ns[row.members].sum())
    slowdown = median_ns / float(totals.ns[row.members].sum())
    figures = replace(
        figures,
        ms_per_token=ratio(median_ns, totals.tokens, 1e-6),
        share=median_ns / totals.wall_ns,
        gb_s=ratio(figures.gb_s, slowdown),
        gflop_s=ratio(figures.gflop_s, slowdown),
        efficiency=ratio(figures.efficiency, slowdown),
    )
    return row._replace(figures=figures)


def table_rows(moment: Moment, parent: Path, order: str, room: int) -> list[Row]:
    """Give the rows below a parent, in the chosen order. A focus skips the groups."""
    by_path = stages_by_path(moment)
    if len(parent) == STAGE_DEPTH:
        layers = [by_its_median(row, moment.totals) for row in rows_under(moment, by_path, parent, LAYER_DEPTH)]
        return sorted(layers, key=ORDERS[order])
    if parent or moment.focus != "all":
        return sorted(rows_under(moment, by_path, parent, STAGE_DEPTH), key=ORDERS[order])
    return groups_and_largest_stages(moment, by_path, order, room)


def groups_and_largest_stages(moment: Moment, by_path: dict[Path, list[int]], order: str, room: int) -> list[Row]:
    """Give the top of the table: each group, and under it those of the largest stages that there is room for."""
    groups = rows_under(moment, by_path, (), GROUP_DEPTH)
    stages = rows_under(moment, by_path, (), STAGE_DEPTH)
    group_sizes = {group.path: len(group.members) for group in groups}
    # A stage that is all of its group would only repeat the group's row.
    stages = [stage for stage in stages if len(stage.members) < group_sizes[stage.path[:GROUP_DEPTH]]]
    spare_rows = max(0, room - len(groups))
    largest = sorted(stages, key=ORDERS["time"])[:spare_rows]
    largest.sort(key=ORDERS[order])
    rows = []
    for group in sorted(groups, key=ORDERS[order]):
        rows.append(group)
        rows += [stage._replace(indented=True) for stage in largest if stage.path[:GROUP_DEPTH] == group.path]
    return rows
