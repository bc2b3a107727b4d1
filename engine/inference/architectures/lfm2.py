"""LFM2: a gated short convolution takes attention's place in the layers that have no KV head."""

from llmtop.engine.inference.architectures.layers import gated_mlp, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope, window_size
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import apply, times
from llmtop.engine.kernels.recurrent import short_convolution


def convolution_mixer(net: Network, x: Floats) -> Floats:
    projected = net.linear("shortconv.in_proj", x, 3 * net.width)
    gate_in, gate_out, values = (projected[:, part * net.width : (part + 1) * net.width] for part in range(3))
    taps = net.floats("shortconv.conv.weight", net.width, net.file.size(".shortconv.l_cache", least=2, most=16))
    mixed = apply(net.tape, "shortconv.gate", times, values, gate_in)
    mixed = short_convolution(net.tape, "shortconv.conv", mixed, *taps, silu=False)
    return net.linear("shortconv.out_proj", apply(net.tape, "shortconv.gate", times, mixed, gate_out), net.width)


def forward(net: Network) -> Floats:
    rope = read_rope(net)
    x = net.embed()
    for _ in net.layers():
        normed = net.norm("attn_norm", x)
        if net.this_layer(".attention.head_count_kv"):
            x = net.residual(x, self_attention(net, normed, rope, norm_heads=True, window=window_size(net)))
        else:
            x = net.residual(x, convolution_mixer(net, normed))
        x = net.residual(x, gated_mlp(net, net.norm("ffn_norm", x)))
    return net.head(x, norm="token_embd_norm")
