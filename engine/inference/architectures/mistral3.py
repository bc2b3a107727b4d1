"""Ministral 3: Llama, with queries that grow with each multiple of the trained context."""

from dataclasses import replace

from llmtop.engine.inference.architectures.layers import feed_forward, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import head_size, original_context, read_rope, rotary_size
from llmtop.engine.kernels.arrays import Floats


def forward(net: Network) -> Floats:
    rope = query_rope = read_rope(net, interleaved=True, tuned_yarn=True)
    if growth := net.file.get(".attention.temperature_scale", float, 0.0):
        net.require(rotary_size(net) == head_size(net), "rope turns only part of a head")
        query_rope = replace(rope, growth=growth, growth_period=original_context(net))
    x = net.embed()
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope, query_rope=query_rope))
        x = net.residual(x, feed_forward(net, net.norm("ffn_norm", x)))
    return net.head(x)
