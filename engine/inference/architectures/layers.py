"""The blocks that most families share."""

from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import MAX_HEAD_SIZE, head_size
from llmtop.engine.kernels import elementwise, experts
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.attention import attention
from llmtop.engine.kernels.elementwise import Formula, swiglu
from llmtop.engine.kernels.kv_cache import kv_store
from llmtop.engine.kernels.rope import Rope, rotate
from llmtop.engine.kernels.tape import Route

MAX_EXPERTS = 4096


def head_counts(net: Network) -> tuple[int, int]:
    """Give the current layer's numbers of query heads and KV heads."""
    heads = net.this_layer(".attention.head_count")
    kv_heads = net.this_layer(".attention.head_count_kv", heads)
    net.require(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


def project_qkv(net: Network, x: Floats, *, query_copies: int = 1) -> list[Floats]:
    """Compute queries, keys and values. With two `query_copies`, each query head comes with a gate."""
    heads, kv_heads = head_counts(net)
    size = head_size(net)
    value_size = net.file.size(".attention.value_length", size, most=MAX_HEAD_SIZE)
    rows = {"attn_q": query_copies * heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * value_size}
    return net.linears(x, rows, fused="attn_qkv")


def attend(
    net: Network,
    q: Floats,
    k: Floats,
    v: Floats,
    rope: Rope | None,
    *,
    query_rope: Rope | None = None,
    norm_heads: bool = False,
    window: int | None = None,
    scale: float | None = None,
    has_sinks: bool = False,
) -> Floats:
    """Normalize and rotate the heads, store the keys and values, and attend to the cache.

    Queries use `rope` unless they have a `query_rope`. The default `scale` is 1 / sqrt(head size).
    """
    heads, kv_heads = head_counts(net)
    size = head_size(net)
    if norm_heads:
        q = net.norm("attn_q_norm", q, size)
        k = net.norm("attn_k_norm", k, size)
    if rope:
        q = rotate(net.tape, q, heads, query_rope or rope)
        k = rotate(net.tape, k, kv_heads, rope)
    cache = kv_store(net.tape, k, v, kv_heads)
    sinks = net.floats("attn_sinks.weight", heads)[0] if has_sinks else None
    return attention(net.tape, q, cache, scale or size**-0.5, window=window, sinks=sinks)


def self_attention(
    net: Network,
    x: Floats,
    rope: Rope | None,
    *,
    query_rope: Rope | None = None,
    norm_heads: bool = False,
    window: int | None = None,
    scale: float | None = None,
    has_sinks: bool = False,
) -> Floats:
    """Run a whole attention block: the projections, `attend` with these options, and the output projection."""
    q, k, v = project_qkv(net, x)
    mixed = attend(
        net,
        q,
        k,
        v,
        rope,
        query_rope=query_rope,
        norm_heads=norm_heads,
        window=window,
        scale=scale,
        has_sinks=has_sinks,
    )
    return net.linear("attn_output", mixed, net.width)


def gated_mlp(net: Network, x: Floats, activation: Formula = swiglu, suffix: str = "") -> Floats:
    gate = net.linear(f"ffn_gate{suffix}", x)
    up = net.linear(f"ffn_up{suffix}", x, gate.shape[1])
    active = elementwise.apply(net.tape, "ffn_act", activation, gate, up)
    return net.linear(f"ffn_down{suffix}", active, net.width)


def expert_linear(
    net: Network, name: str, x: Floats, route: Route, shape: tuple[int, int, int], parts: tuple[str, ...] = ()
) -> Floats:
    """Multiply by the chosen experts' matrices, and add their biases if the file has any."""
    out = experts.expert_matmul(net.tape, name, net.tensor(f"{name}.weight", *shape), x, route, parts)
    if not net.has(f"{name}.bias"):
        return out
    bias, tensor = net.floats(f"{name}.bias", *shape[:2])
    return experts.add_expert_bias(net.tape, name, out, bias, route, tensor)


def expert_mlp(net: Network, x: Floats, activation: Formula = swiglu, *, router_input: Floats | None = None) -> Floats:
    """Route each token to some experts, run their gated MLPs, and add up the weighted results."""
    count = net.file.size(".expert_count", most=MAX_EXPERTS)
    used = net.this_layer(".expert_used_count")
    net.require(0 < used <= count, f"{used} of {count} experts are used")
    router_logits = net.linear("ffn_gate_inp", x if router_input is None else router_input, count)
    route = experts.route(net.tape, router_logits, used)
    hidden = net.tensor("ffn_down_exps.weight", count, net.width, None).shape[2]
    names = "ffn_gate_exps", "ffn_up_exps"
    if net.has("ffn_gate_up_exps.weight"):
        both = expert_linear(net, "ffn_gate_up_exps", x, route, (count, 2 * hidden, net.width), names)
        gate, up = elementwise.unzip(net.tape, "ffn_gate_up_exps", both, hidden)
    else:
        gate, up = (expert_linear(net, name, x, route, (count, hidden, net.width)) for name in names)
    active = elementwise.apply(net.tape, "ffn_act", activation, gate, up)
    results = expert_linear(net, "ffn_down_exps", active, route, (count, net.width, hidden))
    scales = net.floats("ffn_down_exps.scale", count)[0] if net.has("ffn_down_exps.scale") else net.ones(count)
    return experts.combine(net.tape, results, route, scales)


def feed_forward(net: Network, x: Floats) -> Floats:
    """Run experts if the layer has a router, and otherwise a gated MLP."""
    return expert_mlp(net, x) if net.has("ffn_gate_inp.weight") else gated_mlp(net, x)
