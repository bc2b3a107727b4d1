"""Times a pass whose graph is split between the processor and devices.

The scheduler copies a split's inputs, lists its nodes, runs it and waits for it. So the clock at a split's first node
is its start, and the processor's splits end with their last stamp. Nothing marks the end of a device's split, so its
time includes the copy of its results to the next one. Only a pass that is stepped through tells those two apart.
"""

from typing import NamedTuple

import numpy as np

from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.graph import VIEW_OPS, Graph
from llmtop.engine.ggml.stages import NO_STAGE
from llmtop.engine.ggml.stamps import NodeOrder
from llmtop.engine.ggml.table import StageMap, StageTable
from llmtop.engine.ggml.times import StageTimes, copy_between, cost_of_all, whole_graph_on
from llmtop.engine.inference.backends.llamacpp.tracer import Integers, PassClock
from llmtop.engine.records.stages import HOST, Stage


class Split(NamedTuple):
    """Nodes that run on one device, with none of another between them."""

    device: str
    places: range  # in `Graph.nodes`; the first is no view


def find_splits(graph: Graph) -> list[Split]:
    """Cut a graph wherever the device changes."""
    flow = Flow(graph)
    devices: list[str] = []
    firsts = []
    for place, node in enumerate(graph.nodes):
        if graph.tensors[node].op in VIEW_OPS:
            continue
        if not devices or flow.device(node) != devices[-1]:
            devices.append(flow.device(node))
            firsts.append(place)
    ends = [*firsts[1:], len(graph.nodes)]
    return [Split(device, range(first, end)) for device, first, end in zip(devices, firsts, ends, strict=True)]


def copy_stage(source: str, target: str) -> Stage:
    """Make the stage of a copy, whose name has ggml's word for the processor."""
    return copy_between("CPU" if source == HOST else source, "CPU" if target == HOST else target)


class SplitGraph:
    """One graph, with what is needed to turn the clock of any of its passes into times by stage."""

    def __init__(self, graph: Graph, stage_map: StageMap, table: StageTable) -> None:
        self.table = table
        self.order = NodeOrder(graph)
        self.splits = find_splits(graph)
        self.stage_of_node = np.array(stage_map.stage_of_node, np.int64)
        stages = [table.stages[stage] for stage in set(stage_map.stage_of_node) - {NO_STAGE}]
        self.whole_graphs = {
            device: whole_graph_on(device, cost_of_all([stage for stage in stages if stage.device == device]))
            for device in {split.device for split in self.splits}
        }
        self.stamped_nodes: dict[tuple[Split, int], list[int] | None] = {}  # by the number of stamps too

    def stage_ns(self, clock: PassClock, stops: Integers | None) -> Integers:
        """Sum a pass's time by stage. `stops` has the node of each reading, if the pass was stepped through."""
        times = StageTimes(self.table)
        starts = [int(clock.listed[split.places.start]) for split in self.splits]
        ends = [*starts[1:], clock.end]
        targets = [*(split.device for split in self.splits[1:]), HOST]  # The logits go to the processor.
        for split, start, end, target in zip(self.splits, starts, ends, targets, strict=True):
            if stops is None:
                readings = clock.readings[(clock.readings > start) & (clock.readings <= end)]
                nodes = self.nodes_of_stamps(split, len(readings))
            else:
                is_inside = (stops >= split.places.start) & (stops < split.places.stop)
                readings = clock.readings[is_inside]
                nodes = stops[is_inside].tolist()
            if not nodes:
                times.add(self.whole_graphs[split.device], end - start)
                continue
            times.node_stages.append(self.stage_of_node[nodes] - NO_STAGE)
            times.node_ns.append(np.diff(readings, prepend=start))
            if target != split.device:
                times.add(copy_stage(split.device, target), end - int(readings[-1]))
        return times.to_array()

    def nodes_of_stamps(self, split: Split, stamps: int) -> list[int] | None:
        """List the node that each stamp follows. A device leaves no stamps, and those of the processor may not fit."""
        if split.device != HOST:
            return None
        if (split, stamps) not in self.stamped_nodes:
            self.stamped_nodes[split, stamps] = self.order.stamped(split.places.start, len(split.places), stamps)
        return self.stamped_nodes[split, stamps]
