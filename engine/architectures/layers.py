"""The blocks that most families share."""

from engine.architectures.network import Network
from engine.architectures.positions import head_size
from engine.kernels import elementwise
from engine.kernels.arrays import Floats
from engine.kernels.attention import attention
from engine.kernels.kv_cache import kv_store
from engine.kernels.rope import Rope, rotate


def head_counts(net: Network) -> tuple[int, int]:
    heads = net.this_layer(".attention.head_count")
    kv_heads = net.this_layer(".attention.head_count_kv", heads)
    net.require(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


def self_attention(
    net: Network,
    x: Floats,
    rope: Rope,
    *,
    norm_heads: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> Floats:
    (heads, kv_heads), size = head_counts(net), head_size(net)
    q = net.linear("attn_q", x, heads * size)
    k = net.linear("attn_k", x, kv_heads * size)
    v = net.linear("attn_v", x, kv_heads * net.file.size(".attention.value_length", size, most=4096))
    if norm_heads:
        q, k = net.norm("attn_q_norm", q, size), net.norm("attn_k_norm", k, size)
    q, k = rotate(net.tape, q, heads, rope), rotate(net.tape, k, kv_heads, rope)
    cache = kv_store(net.tape, k, v, kv_heads)
    mixed = attention(net.tape, q, cache, scale or size**-0.5, window=window)
    return net.linear("attn_output", mixed, net.width)


def gated_mlp(net: Network, x: Floats, activation: elementwise.Formula = elementwise.swiglu) -> Floats:
    gate = net.linear("ffn_gate", x)
    up = net.linear("ffn_up", x, gate.shape[1])
    return net.linear("ffn_down", elementwise.apply(net.tape, "ffn_act", activation, gate, up), net.width)
