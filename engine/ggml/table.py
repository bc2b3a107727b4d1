"""Collects the stages of all the graphs that one model runs."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.stages import NO_STAGE, GraphStages, RoutedProduct, stages_of
from llmtop.engine.records.stages import DEVICE_GRAPH, Cost, Stage


class StageMap(NamedTuple):
    """Ties the nodes of one graph to their places in `StageTable.stages`."""

    stage_of_node: list[int]  # for each of `Graph.nodes`; NO_STAGE for a node that computes nothing
    routed: list[RoutedProduct]  # in the order in which they run
    cost_of_node: list[Cost]


class StageTable:
    """One model's stages, with one for each `Stage.key`.

    The table only grows at its end, as a recording's does. So a stage keeps its index, and also the cost that was
    counted from the first graph that held it.
    """

    def __init__(self, windows: Mapping[int, int] | None = None) -> None:
        """`windows` gives the positions that a token sees, for each layer with a sliding window."""
        self.windows = windows
        self.stages: list[Stage] = []
        self.indices: dict[Hashable, int] = {}  # by `Stage.key`

    def add(self, graph: Graph, tokens: int) -> StageMap:
        """Name the graph of a pass over `tokens` tokens. This walks every node, so keep the map for later passes."""
        return self.merge(stages_of(graph, tokens, self.windows))

    def merge(self, found: GraphStages) -> StageMap:
        """Add the stages of a graph that is already named, and number its nodes by this table."""
        indices = [self.index_of(stage) for stage in found.stages]
        stage_of_node = [NO_STAGE if stage == NO_STAGE else indices[stage] for stage in found.stage_of_node]
        routed = [product._replace(stage=indices[product.stage]) for product in found.routed]
        return StageMap(stage_of_node, routed, found.cost_of_node)

    def index_of(self, stage: Stage, *, goes_by_cost: bool = False) -> int:
        """Give a stage's index, and add the stage if it is new. It may be one that no graph holds, such as a copy."""
        # A device gets other nodes in a large pass than in a small one, and each such whole has its own cost.
        key = (stage.key, stage.cost) if goes_by_cost or stage.name == DEVICE_GRAPH else stage.key
        if key not in self.indices:
            self.indices[key] = len(self.stages)
            self.stages.append(stage)
        return self.indices[key]
