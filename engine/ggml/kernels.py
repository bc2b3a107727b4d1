"""Tells which stage each kernel of a device belongs to. One that does the work of several is a stage of its own."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from llmtop.engine.ggml.stages import NO_STAGE
from llmtop.engine.ggml.table import StageMap, StageTable
from llmtop.engine.records.stages import Cost, Stage


def fused(parts: Sequence[Stage], cost: Cost) -> Stage:
    """Name a stage after its parts. It stands in the place of its matmul, or else of its first part."""
    lead = next((part for part in parts if part.matmul), parts[0])
    names = tuple(dict.fromkeys(part.name for part in parts))
    return replace(
        lead,
        name="+".join(names),
        parts=names if len(names) > 1 else (),
        cost=replace(cost, window=next((part.cost.window for part in parts if part.cost.window), None)),
        tensors=tuple(tensor for part in parts for tensor in part.tensors),
        kernel=" ".join(dict.fromkeys(op for part in parts for op in part.kernel.split())),
    )


def stages_of_kernels(table: StageTable, nodes: StageMap, kernels: Sequence[tuple[int, int]]) -> np.ndarray:
    """Give the stage of each kernel, which is given as its first node and its number of nodes.

    A stage of which only some nodes are fused with another's has the cost of those that are left.
    """
    keys = []
    members: dict[tuple[int, ...], set[int]] = {}
    for first, count in kernels:
        places = [place for place in range(first, first + count) if nodes.stage_of_node[place] != NO_STAGE]
        key = tuple(dict.fromkeys(nodes.stage_of_node[place] for place in places))
        members.setdefault(key, set()).update(places)
        keys.append(key)
    in_a_fusion = {stage for key in members if len(key) > 1 for stage in key}
    indices: dict[tuple[int, ...], int] = {(): NO_STAGE}
    for key, own in members.items():
        if len(key) == 1 and key[0] not in in_a_fusion:
            indices[key] = key[0]
        elif key:
            cost = sum((nodes.cost_of_node[place] for place in own), Cost())
            indices[key] = table.index_of(fused([table.stages[stage] for stage in key], cost), goes_by_cost=True)
    return np.array([indices[key] for key in keys], int)
