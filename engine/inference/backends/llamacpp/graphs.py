"""Names the graphs that llama.cpp runs, and tells which stage each reading of the clock belongs to."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from engine.ggml.graph import Graph
from engine.ggml.stages import NO_STAGE, stages_of
from engine.ggml.stamps import NodeOrder
from engine.ggml.table import StageMap, StageTable
from engine.inference.backends.llamacpp.errands import plan_errands, spread_delay
from engine.inference.backends.llamacpp.library import Library
from engine.inference.backends.llamacpp.nodes import read_graph
from engine.inference.backends.llamacpp.splits import SplitGraph
from engine.inference.backends.llamacpp.tracer import Integers, Tracer
from engine.inference.backends.llamacpp.twins import Twins
from engine.model.file import ModelFile


class NamedGraph(NamedTuple):
    """What is known about a graph once it has run."""

    stage_map: StageMap
    stage_of_reading: Integers  # NO_STAGE throughout if the readings fit no known order of the nodes
    errands: Integers | None  # for stamping a later pass of this graph; None if the readings fit no known order


class Graphs:
    """The graphs that one model has run. Each is read and named only once, after its first pass."""

    def __init__(self, library: Library, file: ModelFile, table: StageTable, delay: tuple[str, float] | None) -> None:
        self.library = library
        self.table = table
        self.delay = delay
        self.twins = Twins(file)
        self.known: dict[Hashable, NamedGraph] = {}
        self.known_splits: dict[Hashable, SplitGraph] = {}

    def of_last_pass(self, tracer: Tracer, tokens: int, readings: int, *, stamped: bool) -> NamedGraph:
        key = tracer.nodes().tobytes(), tokens > 1, readings, stamped
        if key not in self.known:
            self.known[key] = self.name(tracer, tokens, readings, stamped=stamped)
        return self.known[key]

    def split_of_last_pass(self, tracer: Tracer, tokens: int) -> SplitGraph:
        """Give the graph of a model that is on a device. The size of a batch can move nodes between devices."""
        key = tracer.nodes().tobytes(), tokens
        if key not in self.known_splits:
            graph = read_graph(self.library, tracer.nodes().tolist())
            self.known_splits[key] = SplitGraph(graph, self.add_stages(graph, tokens), self.table)
        return self.known_splits[key]

    def add_stages(self, graph: Graph, tokens: int) -> StageMap:
        found = stages_of(graph, tokens, self.twins.windows)
        return self.table.merge(found._replace(stages=self.twins.match(found.stages)))

    def name(self, tracer: Tracer, tokens: int, readings: int, *, stamped: bool) -> NamedGraph:
        """Name the graph that has just run, and add its new stages to the table."""
        graph = read_graph(self.library, tracer.nodes().tolist())
        stage_map = self.add_stages(graph, tokens)

        places = NodeOrder(graph).stamped(0, len(graph.nodes), readings) if stamped else tracer.stops().tolist()
        if places is None:
            return NamedGraph(stage_map, np.full(readings, NO_STAGE), errands=None)
        delays = {}
        if self.delay and tokens == 1:
            delays = spread_delay(self.delay, places, stage_map, self.table.stages)
        stage_of_reading = np.array(stage_map.stage_of_node, np.int64)[places]
        return NamedGraph(stage_map, stage_of_reading, plan_errands(places, stage_map, delays))
