"""Names the stage of each graph node, as the numpy engine would.

Node names repeat and some are like `node_21`, so the operation and the weight that it reads count first.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from engine.backends.llamacpp.nodes import Node
from engine.model.header import Tensor

WEIGHT = re.compile(r"(?:blk\.(\d+)\.)?(.+?)(?:\.(?:weight|bias|scale))?")
LAYER = re.compile(r"(?:-|^cache_[kvrs]_l)(\d+)")
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
NORMS = ("RMS_NORM", "NORM")
RENAMED = {"attn_sinks": "attn_core", "ssm_a": "ssm_delta", "ssm_dt": "ssm_delta"}
BY_OP = {"ROPE": "rope", "FLASH_ATTN_EXT": "attn_core", "GATED_DELTA_NET": "ssm_delta", "SSM_SCAN": "ssm_scan"}
ACTIVATIONS = ("SWIGLU", "GEGLU", "REGLU", "SWIGLU_OAI", "GEGLU_ERF", "SILU", "GELU", "GELU_ERF", "RELU")
# A node with no weight and no telling operation belongs to what follows the stage before it.
FOLLOWERS = {
    "ffn_gate_inp": "ffn_route",
    "ffn_route": "ffn_route",
    "ffn_down_exps": "ffn_combine",
    "ffn_down_shexp": "ffn_combine",
    "ffn_gate_inp_shexp": "ffn_combine",
    "ffn_combine": "ffn_combine",
    "ffn_act": "ffn_act",
    "rope": "attn_core",
    "attn_core": "attn_core",
    "attn_gating": "attn_gating",
    "shortconv.in_proj": "shortconv.gate",
    "shortconv.conv": "shortconv.gate",
    "shortconv.gate": "shortconv.gate",
    "ssm_conv1d": "ssm_conv1d",
    "ssm_norm": "ssm_gating",
    "attn_gate": "ssm_gating",
    "ssm_gating": "ssm_gating",
    "ssm_alpha": "ssm_delta",
    "ssm_beta": "ssm_delta",
    "ssm_delta": "ssm_delta",
    "per_layer_token_embd": "per_layer_input",
    "per_layer_proj_norm": "per_layer_input",
    "inp_gate": "per_layer_input",
    "per_layer_input": "per_layer_input",
    "token_embd": "token_embd",
    "output": "output_scale",
    "output_scale": "output_scale",
}


class Named(NamedTuple):
    layer: int | None
    name: str
    weight: Tensor | None


def cache_of(node: Node) -> str:
    """k or v for a KV cache, r or s for recurrent state."""
    names = (each.stored_name for each in (node, *node.sources))
    return next((name[6] for name in names if re.match(r"cache_[kvrs]_l", name)), "")


def by_weight(node: Node, weight: Tensor) -> Named:
    match = WEIGHT.fullmatch(weight.name)
    assert match is not None
    name = "output" if match[2] == "token_embd" and node.op in PRODUCTS else RENAMED.get(match[2], match[2])
    return Named(int(match[1]) if match[1] else None, name, weight)


def by_place(node: Node, before: str) -> str:
    cache = cache_of(node)
    if node.op in BY_OP:
        return BY_OP[node.op]
    if cache in ("k", "v"):
        return "attn_core" if node.op in PRODUCTS else "kv_store"
    if cache or node.name.startswith("conv_"):
        return "ssm_state"
    if node.op == "SOFT_MAX" and not before.startswith("ffn"):
        return "attn_core"
    if (
        node.op == "ADD"
        and before != "ffn_route"
        and not before.startswith("per_layer")
        and not is_inner_sum(node, before)
    ):
        return "residual"
    if node.op in ACTIVATIONS and before.startswith(("ffn_gate", "ffn_up")) and before != "ffn_gate_inp":
        return "ffn_act"
    if node.op == "SIGMOID" and node.name.startswith("gate"):
        return "attn_gating"
    if node.op in NORMS and before.startswith("ssm"):
        return "ssm_delta"
    if node.op in NORMS:
        return "attn_v_norm" if node.name.startswith("Vcur") else "norm"
    if node.name.startswith("ffn_moe_") and before not in FOLLOWERS:
        return "ffn_route"
    return "select_rows" if node.op == "GET_ROWS" and before != "ffn_route" else FOLLOWERS.get(before, "other")


def is_inner_sum(node: Node, before: str) -> bool:
    """The sums over experts, as opposed to the residual that follows them."""
    is_residual = node.name.startswith(("l_out", "ffn_inp", "post_moe", "post_ffn"))
    return before == "ffn_combine" and not is_residual and not any(s.name.startswith("ffn_inp") for s in node.sources)


def name_nodes(nodes: list[Node], weights: Mapping[str, Tensor]) -> list[Named]:
    named: list[Named] = []
    last = Named(None, "", None)
    for node in nodes:
        weight = next((weights[s.stored_name] for s in node.sources if s.stored_name in weights), None)
        if weight and node.op != "ROPE":
            last = by_weight(node, weight)
        else:
            number = next(filter(None, (LAYER.search(name) for name in (node.stored_name, node.name))), None)
            name = by_place(node, last.name)
            last = Named(int(number[1]) if number and last.name[:6] != "output" else last.layer, name, None)
        named.append(last)
    places = {node.address: place for place, node in enumerate(nodes)}
    for node, name_of_node in zip(nodes, list(named), strict=True):  # a norm is named by the gain that multiplies it
        if name_of_node.weight and node.op == "MUL":
            for source in (source for source in node.sources if source.op in NORMS and source.address in places):
                named[places[source.address]] = name_of_node
    return named
