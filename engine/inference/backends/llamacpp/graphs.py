"""Names the graphs that llama.cpp runs, and tells which stage each reading of the clock belongs to."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.stages import NO_STAGE, stages_of
from llmtop.engine.ggml.stamps import NodeOrder
from llmtop.engine.ggml.table import StageMap, StageTable
from llmtop.engine.inference.architectures import record_forward
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.inference.backends.llamacpp.nodes import read_graph
from llmtop.engine.inference.backends.llamacpp.splits import SplitGraph
from llmtop.engine.inference.backends.llamacpp.tracer import LAST_ERRAND, Integers, Tracer
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.tape import Tape, TapeSetup
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.windows import sliding_windows
from llmtop.engine.records.stages import Stage

NS_PER_MS = 1_000_000
COUNTED_FROM_GRAPH = ("attn_core", "kv_store")  # llama.cpp has cache types that the numpy engine lacks.


class Twins:
    """The numpy engine's stages for a model. There are none if it cannot run that model."""

    def __init__(self, file: ModelFile) -> None:
        self.stages: dict[Hashable, Stage] = {stage.identity: stage for stage in numpy_stages(file)}
        self.windows = sliding_windows(file)

    def match(self, stages: list[Stage]) -> list[Stage]:
        """Give the stages of one graph the costs and parts of their twins."""
        devices_of_stage = Counter(stage.identity for stage in stages)
        matched = []
        for stage in stages:
            twin = self.stages.get(stage.identity)
            # A twin's cost is that of the whole stage, so it does not fit a stage that is split between devices.
            if twin is None or devices_of_stage[stage.identity] > 1:
                matched.append(stage)
            elif stage.name in COUNTED_FROM_GRAPH:
                matched.append(replace(stage, parts=twin.parts))
            else:
                matched.append(replace(stage, parts=twin.parts, cost=twin.cost))
        return matched


def numpy_stages(file: ModelFile) -> list[Stage]:
    """Write down the numpy engine's forward pass without running it, and list its stages."""
    tape = Tape(TapeSetup(host_target(), threads=1, context=1, vector=False), rows=1)
    try:
        record_forward(file, tape)
    except InputError:
        return []
    return tape.stages()


def plan_errands(places: list[int], stage_map: StageMap, delays: dict[int, int]) -> Integers:
    """List the errands of a graph, as rows of `Errand`. `places` has the node that each reading follows."""
    routed = {product.node for product in stage_map.routed}
    rows = [
        (reading, place, delays.get(place, 0))
        for reading, place in enumerate(places)
        if place in routed or place in delays
    ]
    return np.array([*rows, LAST_ERRAND], np.int64)


def spread_delay(
    delay: tuple[str, float], places: list[int], stage_map: StageMap, stages: list[Stage]
) -> dict[int, int]:
    """Give the nanoseconds to waste after the last node of the delayed stage, in each layer that has the stage."""
    label, milliseconds = delay
    last_nodes = {stage_map.stage_of_node[place]: place for place in places}
    last_nodes.pop(NO_STAGE, None)
    delayed = [place for stage, place in last_nodes.items() if stages[stage].label == label]
    if not delayed:
        choices = ", ".join(dict.fromkeys(stages[stage].label for stage in last_nodes))
        raise InputError(f"--delay found no stage '{label}'. Choose from: {choices}.")
    return dict.fromkeys(delayed, round(milliseconds * NS_PER_MS / len(delayed)))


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
