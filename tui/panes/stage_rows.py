"""The rows of the stage table at each depth: groups, then stages, then layers."""

from collections.abc import Callable, Container
from typing import NamedTuple

from engine.analysis.focus import in_focus
from engine.analysis.hotspots import gather, hotspot
from engine.analysis.results import Hotspot
from engine.records.stages import DEVICE_GRAPH, HOST, Stage
from tui.moment import Moment

Path = tuple[str, ...]  # a group, then a stage's label, then a layer
OUTSIDE_THE_GRAPH = ("server", "graph_setup", "draft")


class Row(NamedTuple):
    path: Path
    figures: Hotspot
    members: list[int]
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


def path_of(stage: Stage, labels_on_host: Container[str]) -> Path:
    """Place a stage in the table. One that also ran on the processor has a row apart, since that one has a roof."""
    if stage.name == DEVICE_GRAPH:
        return stage.device, stage.label, "once a step"
    if stage.kernel == "copy":
        return "copies", stage.label, "once a step"
    group = stage.name if is_outside_the_graph(stage) else stage.group
    label = f"{stage.label} (device)" if stage.device != HOST and stage.label in labels_on_host else stage.label
    return group, label, "once a step" if stage.layer is None else f"layer {stage.layer}"


def rows_under(moment: Moment, parent: Path, depth: int) -> list[Row]:
    totals = moment.totals
    peaks = moment.window.header.peaks
    on_host = gather(totals, lambda stage: stage.label, lambda stage: stage.device == HOST)

    def chosen(stage: Stage) -> bool:
        return in_focus(stage, moment.focus) and path_of(stage, on_host)[: len(parent)] == parent

    members = gather(totals, lambda stage: path_of(stage, on_host)[:depth], chosen)
    return [Row(path, hotspot(totals, path[-1], some, peaks), some) for path, some in members.items()]


def table_rows(moment: Moment, parent: Path, order: str, room: int) -> list[Row]:
    """At the top, each group with as many of the largest stages as there is room for. A focus skips the groups."""
    if parent or moment.focus != "all":
        return sorted(rows_under(moment, parent, max(2, len(parent) + 1)), key=ORDERS[order])
    groups = rows_under(moment, (), 1)
    stages = rows_under(moment, (), 2)
    sizes = {group.path: len(group.members) for group in groups}
    stages = sorted((row for row in stages if len(row.members) < sizes[row.path[:1]]), key=ORDERS["time"])
    shown = sorted(stages[: max(0, room - len(groups))], key=ORDERS[order])
    return [
        row
        for group in sorted(groups, key=ORDERS[order])
        for row in (group, *(stage._replace(indented=True) for stage in shown if stage.path[:1] == group.path))
    ]
