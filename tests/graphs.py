"""Loads the graphs that scripts/store_graphs.py stored, and rewrites them as other programs would build them.

Each model has a width of 64, 4 query heads and 2 KV heads of size 32, an MLP of 96 and a vocabulary of 320.
Its matrices are Q8_0, which takes 34 bytes for 32 weights.
"""

import msgspec
from msgspec.structs import replace

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.stages import stages_of
from scripts.store_graphs import FOLDER, PASSES

TOKENS = {name: stored_pass.tokens for name, stored_pass in PASSES.items()}


def stored(name):
    return msgspec.json.decode((FOLDER / f"{name}.json").read_bytes(), type=Graph)


def stages_by_name(name, graph=None, windows=None):
    """Returns the stages of a stored graph, or of a rewritten one, by layer and name."""
    found = stages_of(graph or stored(name), TOKENS[name], windows)
    return {(stage.layer, stage.name): stage for stage in found.stages}


def without_names(graph):
    """Leaves only the weights their names, as Ollama's own engine does."""
    tensors = []
    for index, tensor in enumerate(graph.tensors):
        kind = "leaf" if tensor.op == "NONE" else "node"
        tensors.append(tensor if tensor.is_weight else replace(tensor, name=f"{kind}_{index}"))
    return Graph(tensors, graph.nodes)


def with_product_on_device(graph, weight_name, buffer, device):
    """Moves one product to a device, as the scheduler does for a large batch.

    The product's sources, its weight included, become copies on that device. Its readers get a copy on the processor.
    """
    tensors = list(graph.tensors)

    def copy_of(index, backend, **place):
        name = f"{backend}#{tensors[index].name}#0"
        tensors.append(
            replace(tensors[index], name=name, op="NONE", sources=(), view_of=None, is_weight=False, **place)
        )
        return len(tensors) - 1

    product = next(node for node in graph.nodes if tensors[tensors[node].sources[0]].name == weight_name)
    result = copy_of(product, "CPU")
    for node in graph.nodes:
        sources = tuple(result if source == product else source for source in tensors[node].sources)
        tensors[node] = replace(tensors[node], sources=sources)
    on_device = {"buffer": buffer, "is_host": False}
    sources = tuple(copy_of(source, device, **on_device) for source in tensors[product].sources)
    tensors[product] = replace(tensors[product], sources=sources, **on_device)
    return Graph(tensors, graph.nodes)
