"""Qwen 2 and 2.5: Llama with rope on the halves of a head, and biases on queries, keys and values."""

from llmtop.engine.inference.architectures.layers import gated_mlp, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope
from llmtop.engine.kernels.arrays import Floats


def forward(net: Network) -> Floats:
    rope = read_rope(net)
    x = net.embed()
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope))
        x = net.residual(x, gated_mlp(net, net.norm("ffn_norm", x)))
    return net.head(x)
