"""Tells what a graph shows of its model and of its pass, for programs that say nothing else about them."""

import math
from collections import Counter
from typing import NamedTuple

from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.graph import Graph, Tensor
from llmtop.engine.ggml.naming import name_nodes
from llmtop.engine.records.descriptions import ModelInfo

EMBEDDINGS = "token_embd.weight"  # [width, vocabulary]


class PassInfo(NamedTuple):
    """The size of one pass, over all its sequences. What the graph does not show is None."""

    tokens: int | None
    outputs: int | None  # the rows that give logits
    # llama.cpp warms a model up with such a pass, whose costs and `experts_used` hold for no later pass.
    uses_every_expert: bool


def describe_pass(graph: Graph) -> PassInfo:
    """Count the rows that enter a pass's first layer, and those that leave its head."""
    flow = Flow(graph)
    first_rows = []
    outputs = None
    for node, named in name_nodes(flow).items():
        tensor = flow.tensors[node]
        rows = math.prod(tensor.shape[1:])
        if named.name == "output" and tensor.op == "MUL_MAT":
            outputs = rows
        elif named.weight is not None and (named.name == "token_embd" or tensor.op == "MUL_MAT"):
            first_rows.append(rows)  # A pass over an image's embeddings looks no token up, and starts with a product.
    experts, used = count_experts(flow)
    return PassInfo(
        tokens=first_rows[0] if first_rows else None,
        outputs=outputs,
        uses_every_expert=experts is not None and used == experts,
    )


def describe_model(graph: Graph, name: str, path: str = "") -> ModelInfo:
    """Describe a model by the weights that a whole pass reads. A graph tells no architecture or trained context.

    Ollama's own engine loads tied embeddings a second time as `output.weight`, and both copies then count.
    """
    flow = Flow(graph)
    weights = find_weights(flow)
    types: Counter[str] = Counter()
    for weight in weights.values():
        types[weight.type.upper()] += weight.size
    layers = [named.layer for named in name_nodes(flow).values() if named.layer is not None]
    cache_reads = [read for reads in flow.cache_reads.values() for read in reads]
    embeddings = weights.get(EMBEDDINGS)
    experts, used = count_experts(flow)
    return ModelInfo(
        name=name,
        path=path,
        parameters=sum(weight.elements for weight in weights.values()),
        weight_bytes=types.total(),
        types=dict(types.most_common()),
        layers=max(layers) + 1 if layers else None,
        width=embeddings.shape[0] if embeddings else None,
        heads=max((read.query_heads for read in cache_reads), default=None),
        kv_heads=max((read.kv_heads for read in cache_reads), default=None),
        experts=experts,
        experts_used=used,
        vocabulary=embeddings.shape[1] if embeddings else None,
    )


def find_weights(flow: Flow) -> dict[str, Tensor]:
    """Collect the weights by name, so that one that lies on two devices counts once."""
    return {
        flow.stored_name(source): flow.tensors[flow.storage(source)]
        for node in flow.nodes
        for source in flow.tensors[node].sources
        if flow.is_weight(source)
    }


def count_experts(flow: Flow) -> tuple[int, int] | tuple[None, None]:
    """Count a layer's experts, and those of them that each token uses."""
    for node in flow.nodes:
        product = flow.tensors[node]
        if product.op == "MUL_MAT_ID":
            stack = flow.tensors[product.sources[0]]
            return stack.shape[2], product.shape[1]  # of [columns, rows, experts] and [rows, experts used, tokens]
    return None, None
