"""Makes stages of named nodes. Where the numpy engine knows the model, both engines count a stage alike."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from engine.architectures import record_forward
from engine.backends.llamacpp.naming import PRODUCTS, Named, cache_of
from engine.backends.llamacpp.nodes import Node
from engine.errors import InputError
from engine.kernels.codegen.target import host_target
from engine.kernels.tape import Plan, Tape
from engine.model.file import ModelFile
from engine.records.stages import Amount, Cost, Stage, TensorInfo, group_of

COUNTED_FROM_NODES = ("attn_core", "kv_store")  # llama.cpp has cache types that the numpy engine lacks


def numpy_stages(file: ModelFile) -> dict[Hashable, Stage]:
    tape = Tape(Plan(host_target(), threads=1, context=1, vector=False), rows=1)
    try:
        record_forward(file, tape)
    except InputError:
        return {}
    return {stage.identity: stage for stage in tape.stages()}


def attention_cost(node: Node) -> Cost:
    """Caches are views of [size, positions, heads]; without flash attention, values are [positions, size, heads]."""
    cost, is_flash = Cost(), node.op == "FLASH_ATTN_EXT"
    heads = node.sources[0].lengths[2] if is_flash else node.lengths[2]
    for cache in (source for source in node.sources if cache_of(source) in ("k", "v") and source.lengths[2]):
        size = cache.lengths[1 if cache_of(cache) == "v" and not is_flash else 0]
        cost += Cost(
            Amount(per_position=round(size * cache.lengths[2] * cache.element_bytes)),
            Amount(per_position=2 * size * heads),
        )
    return cost


def node_cost(node: Node, named: Named, tokens: int) -> Cost:
    weight = named.weight
    if named.name == "attn_core":
        return attention_cost(node)
    if named.name == "kv_store":
        return Cost(Amount(per_token=round(node.sources[0].elements // tokens * node.element_bytes)))
    if weight and node.op in PRODUCTS:
        used, experts = (node.lengths[1], weight.shape[0]) if node.op == "MUL_MAT_ID" else (1, 1)
        flops = 2 * weight.weights * used // experts
        return Cost(
            Amount(weight.data.nbytes * used // experts), Amount(flops) if named.name == "output" else Amount(0, flops)
        )
    if weight and node.op == "GET_ROWS":
        return Cost(Amount(per_token=weight.data.shape[1]), Amount(per_token=weight.shape[-1]))
    return Cost(Amount(per_token=8 * node.elements // tokens), Amount(per_token=node.elements // tokens))


def make_stage(members: Sequence[tuple[Node, Named]], tokens: int, known: dict[Hashable, Stage]) -> Stage:
    nodes = [node for node, _ in members]
    layer, name, _ = members[0][1]
    weights = dict.fromkeys(named.weight for _, named in members if named.weight)
    stage = Stage(
        name,
        group_of(name),
        layer,
        matmul=any(named.weight and node.op in PRODUCTS for node, named in members),
        tensors=tuple(TensorInfo(weight.name, weight.shape, weight.type) for weight in weights),
        cost=sum((node_cost(node, named, tokens) for node, named in members), Cost()),
        kernel=" ".join(dict.fromkeys(node.op.lower() for node in nodes)),
        device=next((node.device for node in nodes if node.device != "cpu"), "cpu"),
    )
    if not (twin := known.get(stage.identity)):
        return stage
    cost = replace(stage.cost, window=twin.cost.window) if name in COUNTED_FROM_NODES else twin.cost
    return replace(stage, cost=cost, parts=twin.parts)
