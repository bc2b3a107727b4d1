"""Names the stage of each node of a graph, with the names that the numpy engine uses.

A node's own name is a poor guide: names repeat, and many are like `node_21`. So a node is named by the first of these
that applies:

1. The weight that it reads. MUL_MAT(blk.3.ffn_up.weight, x) is `ffn_up` of layer 3.
2. The first rule in `RULES` that matches it.
3. The stage of the node before it, through `FOLLOWERS`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.graph import PRODUCT_OPS

# "blk.3.attn_q.bias" has a layer and a stem. The blocks of vision and audio encoders start with "v." and "a.".
ADAPTER_ENDINGS = (".lora_a", ".lora_b")
WEIGHT_NAME = re.compile(r"(?:(?:[va]\.)?blk\.(?P<layer>\d+)\.)?(?P<stem>.+?)(?:\.(?:weight|bias|scale))?")
LAYER_IN_NAME = re.compile(r"(?:-|^cache_[kvrs]_l)(\d{1,3})(?!\d)")  # "ffn_inp-3" or "cache_k_l3"
STAGE_OF_STEM = {"attn_sinks": "attn_core", "ssm_a": "ssm_delta", "ssm_dt": "ssm_delta"}
NORM_OPS = ("RMS_NORM", "NORM")
ACTIVATION_OPS = ("SWIGLU", "GEGLU", "REGLU", "SWIGLU_OAI", "GEGLU_ERF", "SILU", "GELU", "GELU_ERF", "RELU")
RESIDUAL_NAMES = ("l_out", "ffn_inp", "post_moe", "post_ffn")
ROUTER_STAGES = {"ffn_gate_inp", "ffn_route"}


class Named(NamedTuple):
    """The stage that a node belongs to."""

    layer: int | None
    name: str
    weight: int | None = None  # the source that named it, as an index into the graph's tensors


class Clues(NamedTuple):
    """What the rules know about a node that reads no weight."""

    op: str
    name: str
    before: str  # the stage of the node that ran before it
    inputs: set[str]  # the stages that computed its sources
    in_attention: bool
    touches_kv_cache: bool
    touches_state: bool
    selects_rows: bool


class Rule(NamedTuple):
    """A node for which `matches` holds belongs to `stage`."""

    stage: str
    matches: Callable[[Clues], bool]


def is_state_traffic(node: Clues) -> bool:
    """Tell whether a node moves recurrent state, or joins it to the new tokens for a convolution."""
    joins_state = node.op == "CONCAT" and "ssm_state" in node.inputs
    return node.touches_state or joins_state or node.name.startswith("conv_")


def is_delta_rule(node: Clues) -> bool:
    """Tell whether a node is a step of a delta rule that the build spells out in plain operations."""
    if node.op == "L2_NORM":
        return node.before.startswith("ssm")
    return "ssm_delta" in node.inputs


def is_residual(node: Clues) -> bool:
    """Tell whether a node adds to the residual stream. Routers, experts and per-layer embeddings have sums too."""
    if node.op != "ADD" or node.before == "ffn_route" or node.before.startswith("per_layer"):
        return False
    if node.before == "ffn_combine":
        return "residual" in node.inputs or node.name.startswith(RESIDUAL_NAMES)
    return True


def is_activation(node: Clues) -> bool:
    """Tell whether a node is the activation of an MLP, or the product that follows it where the two are not fused."""
    if node.op == "MUL":
        return "ffn_act" in node.inputs
    follows_projection = node.before.startswith(("ffn_gate", "ffn_up")) and node.before != "ffn_gate_inp"
    return node.op in ACTIVATION_OPS and follows_projection


def is_attention_gate(node: Clues) -> bool:
    """Tell whether a node is the sigmoid that gates attention's result, or the product of the two."""
    if node.op == "MUL":
        return "attn_gating" in node.inputs
    return node.op == "SIGMOID" and (node.name.startswith("gate") or node.before == "attn_core")


def is_value_norm(node: Clues) -> bool:
    """Tell whether a node normalises attention's values."""
    return node.op in NORM_OPS and (node.name.startswith("Vcur") or "attn_v" in node.inputs)


def is_routing(node: Clues) -> bool:
    """Tell whether a node works on the router's scores alone, wherever in the layer the build runs it."""
    if node.inputs and node.inputs <= ROUTER_STAGES:
        return True
    return node.name.startswith("ffn_moe_") and node.before not in FOLLOWERS


# The first rule that matches counts. Above each stands the fragment of a graph that it is for.
RULES = (
    # ROPE(q, positions)
    Rule("rope", lambda node: node.op == "ROPE"),
    # FLASH_ATTN_EXT(q, k, v, mask), or MUL_MAT(k, q) → SOFT_MAX → MUL_MAT(v, ·). Casts of a cache count too.
    Rule("attn_core", lambda node: node.in_attention),
    # GATED_DELTA_NET(q, k, v, gate, beta, state)
    Rule("ssm_delta", lambda node: node.op == "GATED_DELTA_NET"),
    # SSM_SCAN(state, x, dt, A, B, C)
    Rule("ssm_scan", lambda node: node.op == "SSM_SCAN"),
    # MUL_MAT(cache, q) with no softmax after it, as in the indexer of sparse attention
    Rule("attn_core", lambda node: node.touches_kv_cache and node.op in PRODUCT_OPS),
    # SET_ROWS(k, slots) into the cache, or in older builds CPY(k, VIEW(cache))
    Rule("kv_store", lambda node: node.touches_kv_cache),
    # GET_ROWS(state, sequences) → CONCAT(·, x) → CPY(VIEW(·), VIEW(state))
    Rule("ssm_state", is_state_traffic),
    # L2_NORM(k) → MUL(state, ·) → SUM_ROWS → SUB(v, ·) → MUL(·, beta) → ADD(state, ·)
    Rule("ssm_delta", is_delta_rule),
    # SOFT_MAX anywhere but in a router
    Rule("attn_core", lambda node: node.op == "SOFT_MAX" and not node.before.startswith("ffn")),
    # ADD(what attention or the MLP gave, the stream)
    Rule("residual", is_residual),
    # SWIGLU(gate, up), or SILU(gate) → MUL(·, up)
    Rule("ffn_act", is_activation),
    # SIGMOID(gate) → MUL(attention, ·)
    Rule("attn_gating", is_attention_gate),
    # RMS_NORM(q) and RMS_NORM(k) between the convolution and the delta rule
    Rule("ssm_delta", lambda node: node.op in NORM_OPS and node.before.startswith("ssm")),
    # RMS_NORM(v), which has no gain
    Rule("attn_v_norm", is_value_norm),
    # RMS_NORM(x). If a gain multiplies it, `name_norms_by_gain` gives it the gain's name.
    Rule("norm", lambda node: node.op in NORM_OPS),
    # SOFT_MAX(router's scores) → ARGSORT → GET_ROWS → SUM_ROWS → DIV
    Rule("ffn_route", is_routing),
    # GET_ROWS(x, the rows that give logits)
    Rule("select_rows", lambda node: node.selects_rows),
    # MUL(what the experts gave, their shares), which the sums over the experts follow
    Rule("ffn_combine", lambda node: "ffn_down_exps" in node.inputs),
)

# The stage of a node that no rule matches, by the stage of the node before it.
FOLLOWERS = {
    "token_embd": "token_embd",
    # Attention
    "rope": "attn_core",
    "attn_core": "attn_core",
    "attn_gating": "attn_gating",
    # The MLP and its experts
    "ffn_act": "ffn_act",
    "ffn_gate_inp": "ffn_route",
    "ffn_route": "ffn_route",
    "ffn_down_exps": "ffn_combine",
    "ffn_down_shexp": "ffn_combine",
    "ffn_gate_inp_shexp": "ffn_combine",
    "ffn_combine": "ffn_combine",
    # LFM2's short convolution
    "shortconv.in_proj": "shortconv.gate",
    "shortconv.conv": "shortconv.gate",
    "shortconv.gate": "shortconv.gate",
    # DeltaNet
    "ssm_state": "ssm_state",
    "ssm_conv1d": "ssm_conv1d",
    "ssm_alpha": "ssm_delta",
    "ssm_beta": "ssm_delta",
    "ssm_delta": "ssm_delta",
    "ssm_norm": "ssm_gating",
    "attn_gate": "ssm_gating",
    "ssm_gating": "ssm_gating",
    # Gemma's per-layer embeddings
    "per_layer_token_embd": "per_layer_input",
    "per_layer_proj_norm": "per_layer_input",
    "inp_gate": "per_layer_input",
    "per_layer_input": "per_layer_input",
    # The head
    "output": "output_scale",
    "output_scale": "output_scale",
}


def name_nodes(flow: Flow) -> dict[int, Named]:
    """Name each of `flow.nodes`, in the order in which they run. The keys are indices into the graph's tensors."""
    names: dict[int, Named] = {}
    previous = Named(None, "")
    adapted = adapter_nodes(flow)
    for node in flow.nodes:
        weight = flow.weight_of(node)
        if node in adapted:  # The rules for later nodes must see the stage that the adapter adds to.
            names[node] = previous._replace(weight=None)
        elif weight is not None and flow.tensors[node].op != "ROPE":  # All layers share RoPE's table of frequencies.
            names[node] = name_by_weight(flow, node, weight)
        else:
            clues = gather_clues(flow, node, names, previous)
            names[node] = Named(layer_of(flow, node, previous), name_by_rules(clues))
        previous = names[node]
    name_norms_by_gain(flow, names)
    return names | {node: names[node]._replace(name="lora") for node in adapted}


def adapter_nodes(flow: Flow) -> set[int]:
    """Find the nodes of LoRA adapters: x → lora_a → lora_b → SCALE → ADD, beside the weight that they change."""
    nodes: set[int] = set()
    for node in flow.nodes:
        tensor = flow.tensors[node]
        reads_an_adapter = any(flow.tensors[source].name.endswith(ADAPTER_ENDINGS) for source in tensor.sources)
        before = [flow.tensors[source].op for source in tensor.sources if source in nodes] if nodes else []
        if reads_an_adapter or (tensor.op, *before) in (("SCALE", "MUL_MAT"), ("ADD", "SCALE")):
            nodes.add(node)
    return nodes


def name_by_weight(flow: Flow, node: int, weight: int) -> Named:
    """Name a node after the weight that it reads."""
    parts = WEIGHT_NAME.fullmatch(flow.stored_name(weight))
    if parts is None:  # The weight has no name.
        return Named(None, "other", weight)
    layer = int(parts["layer"]) if parts["layer"] else None
    stem = parts["stem"]
    if stem == "token_embd" and flow.tensors[node].op in PRODUCT_OPS:  # The head is tied to the embeddings.
        return Named(layer, "output", weight)
    return Named(layer, STAGE_OF_STEM.get(stem, stem), weight)


def gather_clues(flow: Flow, node: int, names: dict[int, Named], previous: Named) -> Clues:
    """Collect what the rules ask about, given the names of the nodes that ran earlier."""
    tensor = flow.tensors[node]
    producers = [flow.producer(source) for source in tensor.sources]
    return Clues(
        op=tensor.op,
        name=tensor.name,
        before=previous.name,
        inputs={names[producer].name for producer in producers if producer in names},
        in_attention=node in flow.attention,
        touches_kv_cache=flow.touches(node, flow.kv_caches),
        touches_state=flow.touches(node, flow.states),
        selects_rows=flow.selects_rows(node),
    )


def name_by_rules(node: Clues) -> str:
    """Name a node that reads no weight."""
    for rule in RULES:
        if rule.matches(node):
            return rule.stage
    return FOLLOWERS.get(node.before, "other")


def layer_of(flow: Flow, node: int, previous: Named) -> int | None:
    """A node is in the layer that its name gives, or else in that of the node before it."""
    if previous.name.startswith("output"):  # No layer follows the head.
        return previous.layer
    for name in (flow.stored_name(node), flow.tensors[node].name):
        if number := LAYER_IN_NAME.search(name):
            return int(number[1])
    return previous.layer


def name_norms_by_gain(flow: Flow, names: dict[int, Named]) -> None:
    """In RMS_NORM(x) → MUL(·, blk.3.attn_norm.weight), both nodes are `attn_norm` of layer 3."""
    for node, named in list(names.items()):
        if named.weight is None or flow.tensors[node].op != "MUL":
            continue
        for source in flow.tensors[node].sources:
            norm = flow.producer(source)
            if norm in names and flow.tensors[norm].op in NORM_OPS:
                names[norm] = named
