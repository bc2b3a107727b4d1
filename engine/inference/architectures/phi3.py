"""Phi-3 and Phi-4: fused matrices, and longrope. Like llama.cpp, it leaves the file's sliding window unused."""

from llmtop.engine.inference.architectures.layers import self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import apply, swiglu


def fused_mlp(net: Network, x: Floats) -> Floats:
    hidden = net.tensor("ffn_down.weight", net.width, None).shape[1]
    gate, up = net.linears(x, {"ffn_gate": hidden, "ffn_up": hidden}, fused="ffn_up")
    return net.linear("ffn_down", apply(net.tape, "ffn_act", swiglu, gate, up), net.width)


def forward(net: Network) -> Floats:
    rope = read_rope(net)
    x = net.embed()
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope))
        x = net.residual(x, fused_mlp(net, net.norm("ffn_norm", x)))
    return net.head(x)
