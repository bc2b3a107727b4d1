"""Gathers a step's time by stage, with the stages that stand for a device's splits, waits and copies."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from llmtop.engine.ggml.table import StageTable
from llmtop.engine.records.stages import DEVICE_GRAPH, Cost, Stage


def cost_of_all(stages: Sequence[Stage]) -> Cost:
    """Add the costs of some stages. A cost has one window, so only the caches with the widest one are counted."""
    windows = {stage.cost.window for stage in stages if stage.cost.bytes.per_position}
    widest = None if None in windows else max(filter(None, windows), default=None)
    costs = (stage.cost for stage in stages if stage.cost.window in (None, widest))
    return replace(sum(costs, Cost()), window=widest)


def wait_for(device: str) -> Stage:
    """Make the stage for waits that hold no node's time, as in a pass whose kernels were timed one by one."""
    return Stage("device_wait", "other", kernel="waits", device=device)


def whole_graph_on(device: str, cost: Cost) -> Stage:
    """Make the stage for all nodes on a device, whose times are not known one by one."""
    return Stage(DEVICE_GRAPH, "other", cost=cost, kernel="splits and waits", device=device)


def copy_between(source: str, target: str) -> Stage:
    """Make the stage for the copies in one direction. It counts to the device, and not to the processor."""
    return Stage(f"copy {source}→{target}", "other", kernel="copy", device=source if target == "CPU" else target)


class StageTimes:
    """Nanoseconds by stage for one step, while the table of stages may still grow."""

    def __init__(self, table: StageTable) -> None:
        self.table = table
        self.node_stages: list[np.ndarray] = []  # each is shifted by one, so that NO_STAGE is 0
        self.node_ns: list[np.ndarray] = []
        self.others: list[tuple[int, int]] = []  # a stage's index, and its nanoseconds
        self.device_graphs: dict[str, Stage] = {}  # by device, of those that ran whole splits
        self.kernel_ns: Counter[str] = Counter()  # by device, as its own clock measured
        self.is_whole = True  # the nodes of every split on the processor could be told

    def add(self, stage: Stage, ns: int) -> None:
        """Count time that belongs to no node, such as a wait or a copy."""
        if ns > 0:
            self.others.append((self.table.index_of(stage), ns))

    def to_array(self) -> np.ndarray:
        """Sum all times into one for each stage of the table, as `Step.stage_ns` holds them."""
        count = len(self.table.stages)
        stage_ns = np.zeros(count, np.int64)
        if self.node_stages:
            sums = np.bincount(np.concatenate(self.node_stages), np.concatenate(self.node_ns), count + 1)
            stage_ns = sums[1:].astype(np.int64)
        for stage, ns in self.others:
            stage_ns[stage] += ns
        for device, ns in self.kernel_ns.items():  # The kernels ran while the program called the device, and waited.
            waits = self.table.indices.get(self.device_graphs[device].key)
            if waits is not None:
                stage_ns[waits] = max(0, stage_ns[waits] - ns)
        return stage_ns
