"""Gemma 4: Gemma 3 with larger heads in the full layers, last layers that read earlier layers' caches, an embedding
for each layer, and perhaps experts beside the MLP.
"""

from llmtop.engine.inference.architectures.layers import expert_mlp, gated_mlp, head_counts
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import (
    DEFAULT_ROPE_BASE,
    MAX_HEAD_SIZE,
    head_size,
    plain_rope,
    read_rope,
    windows,
)
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.attention import attention
from llmtop.engine.kernels.elementwise import add, add_scaled, apply, geglu, times
from llmtop.engine.kernels.kv_cache import KVCache, kv_store
from llmtop.engine.kernels.matmul import embed
from llmtop.engine.kernels.norm import rms_norm
from llmtop.engine.kernels.rope import Rope, rotate


def layer_embeddings(net: Network, x: Floats, size: int) -> Floats:
    """Give each layer's own input as [token][layer × size]: (normalized projection + scaled look-up) / sqrt(2).

    The constant factors are folded into the norm's gain and epsilon, and into the sum.
    """
    width = size * net.file.layers
    gain, tensor = net.floats("per_layer_proj_norm.weight", size)
    projected = net.linear("per_layer_model_proj", x, width)
    projected = rms_norm(net.tape, "per_layer_proj_norm", projected, gain * 0.5**0.5, net.epsilon * net.width, [tensor])
    table = net.tensor("per_layer_token_embd.weight", net.file.vocabulary_size, width)
    looked_up = embed(net.tape, "per_layer_token_embd", table)
    return apply(net.tape, "per_layer_input", add_scaled, projected, looked_up, (size / 2) ** 0.5)


def project(net: Network, x: Floats, size: int, *, has_own_cache: bool) -> list[Floats]:
    """Return the queries, and then the keys and values if the layer has a cache of its own."""
    heads, kv_heads = head_counts(net)
    rows = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
    if net.has("attn_qkv.weight"):  # llama.cpp multiplies by the whole matrix, even where only the queries are used
        projected = net.linears(x, rows, fused="attn_qkv")
        return projected if has_own_cache else projected[:1]
    q = net.linear("attn_q", x, rows["attn_q"])
    if not has_own_cache:
        return [q]
    k = net.linear("attn_k", x, rows["attn_k"])
    v = net.linear("attn_v", x, rows["attn_v"]) if net.has("attn_v.weight") else k
    return [q, k, v]


def store(net: Network, k: Floats, v: Floats, rope: Rope, size: int) -> KVCache:
    """Normalize the keys and values, rotate the keys, and add both to the layer's cache."""
    _, kv_heads = head_counts(net)
    v = rms_norm(net.tape, "attn_v_norm", v, net.ones(size), net.epsilon)
    k = rotate(net.tape, net.norm("attn_k_norm", k, size), kv_heads, rope)
    return kv_store(net.tape, k, v, kv_heads)


def self_attention(
    net: Network, x: Floats, rope: Rope, size: int, window: int | None, caches: list[KVCache], *, has_own_cache: bool
) -> Floats:
    """Attend to the layer's own cache, which joins `caches`, or else to the last one of the same kind."""
    heads, _ = head_counts(net)
    q, *keys_and_values = project(net, x, size, has_own_cache=has_own_cache)
    q = rotate(net.tape, net.norm("attn_q_norm", q, size), heads, rope)
    if has_own_cache:
        k, v = keys_and_values
        cache = store(net, k, v, rope, size)
        caches.append(cache)
    else:
        cache = caches[-2 if window else -1]  # The last two caches are a windowed layer's and a full layer's.
        fits = cache.key_size == size and heads % cache.heads == 0
        net.require(fits, f"layer {net.tape.layer} cannot share a cache")
        net.ignore("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    return net.linear("attn_output", attention(net.tape, q, cache, 1.0, window=window), net.width)


def mlp(net: Network, x: Floats) -> Floats:
    """Run the dense MLP, and add the experts' result if the layer has a router."""
    dense = gated_mlp(net, net.norm("ffn_norm", x), geglu)
    if not net.has("ffn_gate_inp.weight"):
        return dense
    gain, tensor = net.floats("ffn_gate_inp.scale", net.width)
    for_router = rms_norm(net.tape, "ffn_gate_inp_norm", x, gain * net.width**-0.5, net.epsilon, [tensor])
    routed = expert_mlp(net, net.norm("pre_ffw_norm_2", x), geglu, router_input=for_router)
    return apply(net.tape, "ffn_combine", add, net.norm("post_ffw_norm_1", dense), net.norm("post_ffw_norm_2", routed))


def forward(net: Network) -> Floats:
    file = net.file
    window_of = windows(net, period=6)
    local_size = file.size(".attention.key_length_swa", most=MAX_HEAD_SIZE)
    local_rotary_size = file.size(".rope.dimension_count_swa", local_size, most=local_size)
    global_rope = read_rope(net)
    local_rope = plain_rope(net, file.get(".rope.freq_base_swa", float, DEFAULT_ROPE_BASE), local_rotary_size)
    own_caches = file.layers - file.size(".attention.shared_kv_layers", 0, least=0, most=max(0, file.layers - 2))
    input_size = file.size(".embedding_length_per_layer_input", 0, least=0)
    caches: list[KVCache] = []
    x = net.embed(scale=net.width**0.5)
    embeddings = layer_embeddings(net, x, input_size) if input_size else x
    for layer in net.layers():
        window = window_of[layer]
        rope = local_rope if window else global_rope
        size = local_size if window else head_size(net)
        normed = net.norm("attn_norm", x)
        mixed = self_attention(net, normed, rope, size, window, caches, has_own_cache=layer < own_caches)
        x = net.residual(x, net.norm("post_attention_norm", mixed))
        x = net.residual(x, net.norm("post_ffw_norm", mlp(net, x)))
        if input_size:
            own = embeddings[:, layer * input_size : (layer + 1) * input_size]
            gated = apply(net.tape, "per_layer_input", geglu, net.linear("inp_gate", x, input_size), own)
            x = net.residual(x, net.norm("post_norm", net.linear("proj", gated, net.width)))
        if net.has("layer_output_scale.weight"):
            scale, tensor = net.floats("layer_output_scale.weight", 1)
            x = apply(net.tape, "layer_output_scale", times, x, float(scale[0]), tensors=[tensor])
    return net.capped(net.head(x))
