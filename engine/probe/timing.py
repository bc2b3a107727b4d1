"""Turns the clock readings of a model's passes into times by stage."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from llmtop.engine.ggml.kernels import stages_of_kernels
from llmtop.engine.ggml.stages import NO_STAGE
from llmtop.engine.ggml.table import StageMap, StageTable
from llmtop.engine.ggml.times import StageTimes, copy_between, cost_of_all, wait_for, whole_graph_on
from llmtop.engine.probe.decoding import KERNEL
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.records import Pass, Split, Transfer
from llmtop.engine.records.stages import HOST, Cost, Stage

HOST_BACKENDS = ("CPU", "BLAS")
NO_KERNELS = np.zeros(0, KERNEL)
MOST_REMEMBERED_GRAPHS = 1024
MOST_REMEMBERED_SPLITS = 20_000

# The parts of a token that lie outside the graph.
SAMPLING = Stage("sample", "sample", kernel="the program's sampler")
GRAPH_SETUP = Stage("graph_setup", "other", kernel="llama_decode, outside the graph")
DRAFTING = Stage("draft", "other", kernel="the draft model's passes")
SERVER = Stage("server", "other", kernel="the program's own work between passes")


def stepped_devices(splits: Iterable[Split]) -> set[str]:
    """Name the devices that ran some of these splits node by node."""
    return {split.backend for split in splits if split.is_stepped and split.backend not in HOST_BACKENDS}


class Timing:
    """One model's table of stages, and which stage each clock reading of its graphs belongs to."""

    def __init__(self, windows: Mapping[int, int]) -> None:
        self.table = StageTable(windows)
        self.stage_of_node: dict[int, np.ndarray] = {}  # by the graph's id
        self.maps: dict[int, StageMap] = {}  # likewise
        self.stage_of_kernel: dict[tuple[int, int, bytes], np.ndarray] = {}
        self.device_costs: dict[int, dict[str, Cost]] = {}  # by the graph's id, and then by device
        self.stage_of_stamp: dict[tuple[int, int, int, int], np.ndarray | None] = {}

    def learn(self, graph: KnownGraph) -> None:
        """Name the nodes of a new graph, and count what it gives each device to do."""
        if graph.id in self.stage_of_node:
            return
        if len(self.stage_of_node) >= MOST_REMEMBERED_GRAPHS:
            self.stage_of_node.clear()
            self.device_costs.clear()
            self.maps.clear()
        nodes = self.table.add(graph.graph, graph.tokens) if graph.graph.nodes else StageMap([], [], [])
        self.maps[graph.id] = nodes
        numbers = nodes.stage_of_node
        self.stage_of_node[graph.id] = np.array(numbers)
        stages = [self.table.stages[number] for number in set(numbers) - {NO_STAGE}]
        self.device_costs[graph.id] = {
            device: cost_of_all([stage for stage in stages if stage.device == device])
            for device in {stage.device for stage in stages} - {HOST}
        }

    def stages_of_stamps(self, graph: KnownGraph, split: Split) -> np.ndarray | None:
        """Give the stage of each of a split's stamps, or None if the stamps cannot be matched with its nodes.

        The numbers are shifted so that NO_STAGE becomes 0, as `StageTimes.node_stages` needs them.
        """
        key = graph.id, split.first_node, split.nodes, len(split.stamps)
        if key in self.stage_of_stamp:
            return self.stage_of_stamp[key]
        if len(self.stage_of_stamp) >= MOST_REMEMBERED_SPLITS:
            self.stage_of_stamp.clear()
        stages = None
        if graph.graph.nodes:
            nodes = graph.order.stamped(split.first_node, split.nodes, len(split.stamps))
            stages = None if nodes is None else self.stage_of_node[graph.id][nodes] - NO_STAGE
        self.stage_of_stamp[key] = stages
        return stages

    def add_kernels(self, times: StageTimes, graph: KnownGraph, split: Split, kernels: np.ndarray) -> None:
        """Add the kernels of a device's split. What the program waited beyond them is the stage `device_wait`."""
        key = graph.id, split.first_node, kernels["node"].tobytes() + kernels["nodes"].tobytes()
        if key not in self.stage_of_kernel:
            if len(self.stage_of_kernel) >= MOST_REMEMBERED_GRAPHS:
                self.stage_of_kernel.clear()
            spans = [(split.first_node + node, nodes) for node, nodes, _ in kernels.tolist()]
            self.stage_of_kernel[key] = stages_of_kernels(self.table, self.maps[graph.id], spans) - NO_STAGE
        times.node_stages.append(self.stage_of_kernel[key])
        times.node_ns.append(kernels["ns"])
        times.kernel_ns[split.backend] += int(kernels["ns"].sum())
        times.device_graphs[split.backend] = wait_for(split.backend)
        times.add(times.device_graphs[split.backend], split.end - split.start)

    def add_pass(self, times: StageTimes, one: Pass, graph: KnownGraph) -> None:
        """Add the time of each split: by node where the probe has stamps, and else as a whole."""
        times.is_whole = times.is_whole and bool(one.splits)
        self.learn(graph)
        # A split of views or of plain copies has no kernel, and belongs with its device's other splits.
        stamped = {split.backend for split in one.splits if split.kernels is not None and graph.graph.nodes}
        for split in one.splits:
            if split.backend in stamped:
                self.add_kernels(times, graph, split, NO_KERNELS if split.kernels is None else split.kernels)
                continue
            if split.backend not in HOST_BACKENDS and not split.is_stepped:
                cost = self.device_costs[graph.id].get(split.backend, Cost())
                times.device_graphs[split.backend] = whole_graph_on(split.backend, cost)
                times.add(times.device_graphs[split.backend], split.end - split.start)
                continue
            stages = self.stages_of_stamps(graph, split)
            if stages is None:
                times.is_whole = False
            elif len(stages):
                # A node lasts from the stamp before it, and the first one from the split's start.
                node_ns = split.stamps - split.start
                node_ns[1:] = split.stamps[1:] - split.stamps[:-1]
                times.node_stages.append(stages)
                times.node_ns.append(node_ns)


def own_times(transfers: Sequence[Transfer]) -> list[tuple[Transfer, int]]:
    """Give each transfer's time without that of the waits inside it. They come in the order in which they ended."""
    timed = []
    outermost: list[Transfer] = []
    for transfer in transfers:
        ns = transfer.end - transfer.start
        while outermost and outermost[-1].start >= transfer.start:
            inner = outermost.pop()
            ns -= inner.end - inner.start
        outermost.append(transfer)
        timed.append((transfer, ns))
    return timed


def add_transfers(times: StageTimes, transfers: Sequence[Transfer], splits: Sequence[Split]) -> list[tuple[int, int]]:
    """Add waits and copies, and give the end and the length of each that was added.

    A wait is the device's own time. So is the first copy from a device that nobody has waited for, since some backends
    only then wait for their work. A remote device is always among them, as a wait for it ends once its work is sent.
    """
    added = []
    busy: set[str] = set()  # devices that have had a split, and no wait since
    working = {split.backend for split in splits}
    upcoming = list(reversed(splits))
    latest_end = 0
    # The program also waits for devices that it gave nothing, and under -sm tensor for each part of a joint one.
    for transfer, ns in own_times([each for each in transfers if each.target or each.source in working]):
        while upcoming and upcoming[-1].start <= transfer.start:
            split = upcoming.pop()
            latest_end = split.end
            if not split.is_stepped:
                busy.add(split.backend)
        if transfer.end <= latest_end:  # It lies inside a split, whose time holds it already.
            continue
        is_wait = not transfer.target or (transfer.source in busy and transfer.source not in HOST_BACKENDS)
        if is_wait:
            if transfer.target or not transfer.source.startswith("RPC"):
                busy.discard(transfer.source)
            times.add(times.device_graphs.get(transfer.source) or wait_for(transfer.source), ns)
        else:
            times.add(copy_between(transfer.source, transfer.target), ns)
        added.append((transfer.end, ns))
    return added


def add_unseen_copies(times: StageTimes, splits: Sequence[Split], transfers: Sequence[Transfer]) -> None:
    """Add what else lies between two backends' splits. That is the copy of the later one's inputs.

    Between two GPUs, and from pinned memory, the scheduler has the backend copy directly, which no hook can see.
    """
    ends = [transfer.end for transfer in transfers]
    for before, after in pairwise(splits):
        source, target = ("CPU" if split.backend in HOST_BACKENDS else split.backend for split in (before, after))
        if source != target:
            between = transfers[bisect_right(ends, before.end) : bisect_right(ends, after.start)]
            seen_ns = sum(ns for _, ns in own_times(between))
            times.add(copy_between(source, target), after.start - before.end - seen_ns)
