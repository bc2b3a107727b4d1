"""Turns the graph of a pass into stages with their costs."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.ggml.costs import CostCounter
from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.graph import PRODUCT_OPS, Graph
from llmtop.engine.ggml.naming import Named, name_nodes
from llmtop.engine.records.stages import Cost, Stage, TensorInfo, group_of

NO_STAGE = -1


class RoutedProduct(NamedTuple):
    """A product with a stack of experts, whose traffic depends on how many of them a pass uses."""

    node: int  # its place in `Graph.nodes`
    stage: int
    expert_bytes: int  # of one expert


class GraphStages(NamedTuple):
    """The stages of one graph. A stage's number is its place in `stages`."""

    stages: list[Stage]  # in the order in which they start; one for each identity and device
    stage_of_node: list[int]  # for each of `Graph.nodes`; NO_STAGE for a node that computes nothing
    routed: list[RoutedProduct]  # in the order in which they run
    cost_of_node: list[Cost]


def stages_of(graph: Graph, tokens: int, windows: Mapping[int, int] | None = None) -> GraphStages:
    """Name and count the stages of a pass over `tokens` tokens, which is at least 1.

    `windows` gives the positions that a token sees, for each layer with a sliding window. A graph does not tell them.

    Views, the nodes of a branch that is not taken, and nodes with an empty result compute nothing. A pass that gives
    no logits thus has no node in the head's stage. That stage is listed all the same, with its true cost.
    """
    flow = Flow(graph)
    names = name_nodes(flow)
    counter = CostCounter(flow, names, tokens)

    members: dict[tuple[int | None, str, str], list[int]] = {}
    for node, named in names.items():
        members.setdefault((named.layer, named.name, flow.device(node)), []).append(node)
    costs = {node: counter.cost(node) for nodes in members.values() for node in nodes}
    stages = [make_stage(nodes, names, flow, costs, windows or {}) for nodes in members.values()]
    numbers = {node: number for number, nodes in enumerate(members.values()) for node in nodes}

    stage_of_node = []
    routed = []
    for place, node in enumerate(graph.nodes):
        tensor = graph.tensors[node]
        computes = node in numbers and tensor.elements > 0
        stage_of_node.append(numbers[node] if computes else NO_STAGE)
        if computes and tensor.op == "MUL_MAT_ID":
            experts = graph.tensors[tensor.sources[0]]  # [columns, rows, experts]
            routed.append(RoutedProduct(place, numbers[node], expert_bytes=experts.size // experts.shape[2]))
    return GraphStages(stages, stage_of_node, routed, [costs.get(node, Cost()) for node in graph.nodes])


def make_stage(
    nodes: list[int], names: Mapping[int, Named], flow: Flow, costs: Mapping[int, Cost], windows: Mapping[int, int]
) -> Stage:
    """Make one stage of the nodes that share a name, a layer and a device."""
    layer, name, _ = names[nodes[0]]
    cost = sum((costs[node] for node in nodes), Cost())
    if name == "attn_core" and layer is not None and layer in windows:
        cost = replace(cost, window=windows[layer])

    ops = []
    weights = []
    is_matmul = False
    for node in nodes:
        op = flow.tensors[node].op
        ops.append(op.lower())
        if (weight := names[node].weight) is not None:
            weights.append(describe_weight(flow, weight))
            is_matmul = is_matmul or op in PRODUCT_OPS
    return Stage(
        name=name,
        group=group_of(name),
        layer=layer,
        matmul=is_matmul,
        tensors=tuple(dict.fromkeys(weights)),
        cost=cost,
        kernel=" ".join(dict.fromkeys(ops)),
        device=flow.device(nodes[0]),
    )


def describe_weight(flow: Flow, weight: int) -> TensorInfo:
    """Describe a weight as its GGUF file does: the row's length comes last, and the type is in capitals."""
    tensor = flow.tensors[flow.storage(weight)]
    shape = list(reversed(tensor.shape))
    while len(shape) > 1 and shape[0] == 1:
        del shape[0]
    return TensorInfo(flow.stored_name(weight), tuple(shape), tensor.type.upper())
