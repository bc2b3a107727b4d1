"""Plans what the abort callback does besides reading the clock: noting experts, and wasting the time of `--delay`."""

import numpy as np

from engine.errors import InputError
from engine.ggml.stages import NO_STAGE
from engine.ggml.table import StageMap
from engine.inference.backends.llamacpp.tracer import LAST_ERRAND, Integers
from engine.records.stages import Stage

NS_PER_MS = 1_000_000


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
