"""Qwen 3.5, dense or with experts: three layers in four are Gated DeltaNet, the others attention with a gate.

Its rope has sections for images. For text, each pair that belongs to a section turns with the position.
"""

from dataclasses import replace

import numpy as np

from llmtop.engine.inference.architectures.layers import attend, feed_forward, gated_mlp, project_qkv
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import head_size, read_rope
from llmtop.engine.inference.architectures.refusals import unsupported
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import add, apply, sigmoid_gate, swiglu, unzip
from llmtop.engine.kernels.recurrent import delta_rule, short_convolution
from llmtop.engine.kernels.rope import Rope


def gated_attention(net: Network, x: Floats, rope: Rope) -> Floats:
    queries_and_gates, k, v = project_qkv(net, x, query_copies=2)
    q, gate = unzip(net.tape, "attn_gating", queries_and_gates, head_size(net))
    mixed = attend(net, q, k, v, rope, norm_heads=True)
    net.require(mixed.shape == gate.shape, "keys and values differ in size")
    return net.linear("attn_output", apply(net.tape, "attn_gating", sigmoid_gate, mixed, gate), net.width)


def delta_net(net: Network, x: Floats) -> Floats:
    """Run a Gated DeltaNet block: projections, a short convolution, the delta rule, and a gated norm."""
    size = net.file.size(".ssm.state_size", most=1024)
    key_heads = net.file.size(".ssm.group_count", most=1024)
    heads = net.file.size(".ssm.time_step_rank", most=1024)  # GGUF reuses Mamba's keys.
    net.require(heads % key_heads == 0, f"{heads} value heads cannot share {key_heads} key heads")
    rows = {"attn_qkv": (2 * key_heads + heads) * size, "attn_gate": heads * size}
    qkv, gate = net.linears(x, rows, fused="attn_qkv_gate")
    beta, alpha = net.linears(x, {"ssm_beta": heads, "ssm_alpha": heads}, fused="ssm_beta_alpha")
    taps = net.floats("ssm_conv1d.weight", qkv.shape[1], net.file.size(".ssm.conv_kernel", least=2, most=16))
    qkv = short_convolution(net.tape, "ssm_conv1d", qkv, *taps, silu=True)
    rates, rate_tensor = net.floats("ssm_a", heads)
    biases, bias_tensor = net.floats("ssm_dt.bias", heads)
    mixed = delta_rule(net.tape, qkv, alpha, beta, rates, biases, size, net.epsilon, [rate_tensor, bias_tensor])
    gated = apply(net.tape, "ssm_gating", swiglu, gate, net.norm("ssm_norm", mixed, size))
    return net.linear("ssm_out", gated, net.width)


def mlp_with_shared_expert(net: Network, x: Floats) -> Floats:
    routed = feed_forward(net, x)
    if not net.has("ffn_gate_inp_shexp.weight"):
        return routed
    shared = gated_mlp(net, x, suffix="_shexp")
    gate = net.linear("ffn_gate_inp_shexp", x, 1)
    return apply(net.tape, "ffn_combine", add, routed, apply(net.tape, "ffn_combine", sigmoid_gate, shared, gate))


def text_rope(net: Network) -> Rope:
    """Read the rope for text. Pairs join the first three sections in turn, and stay still if theirs is full."""
    rope = read_rope(net)
    sections = net.file.numbers(".rope.dimension_sections", 3)
    if net.file.get(".rope.section_order", str, "tyxz") != "tyxz":
        raise unsupported(net.file, "the key rope.section_order")
    if sections is None or sections.sum() <= 0:
        return rope
    sectors = np.arange(len(rope.frequencies)) % int(sections.sum())
    has_section = sectors < 3 * sections[sectors % 3]
    return replace(rope, frequencies=np.where(has_section, rope.frequencies, 0.0))


def forward(net: Network) -> Floats:
    rope = text_rope(net)
    x = net.embed()
    for _ in net.layers():
        normed = net.norm("attn_norm", x)
        x = net.residual(x, delta_net(net, normed) if net.has("ssm_a") else gated_attention(net, normed, rope))
        x = net.residual(x, mlp_with_shared_expert(net, net.norm("post_attention_norm", x)))
    return net.head(x)
