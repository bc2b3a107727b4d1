"""Qwen 3, dense or with experts: Qwen 2 with a norm on each query and key head."""

from llmtop.engine.inference.architectures.layers import feed_forward, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope
from llmtop.engine.kernels.arrays import Floats


def forward(net: Network) -> Floats:
    rope = read_rope(net)
    x = net.embed()
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope, norm_heads=True))
        x = net.residual(x, feed_forward(net, net.norm("ffn_norm", x)))
    return net.head(x)
