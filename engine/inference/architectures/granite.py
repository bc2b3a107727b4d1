"""Granite: Llama with constant factors on the embedding, attention, each residual and the logits."""

from llmtop.engine.inference.architectures.layers import feed_forward, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import apply, times


def forward(net: Network) -> Floats:
    # A factor of 0 means that the file sets none.
    embedding = net.file.get(".embedding_scale", float, 0.0)
    attention = net.file.get(".attention.scale", float, 0.0)
    residual = net.file.get(".residual_scale", float, 0.0)
    logit = net.file.get(".logit_scale", float, 0.0)
    rope = read_rope(net, interleaved=True) if net.file.get(".rope.scaling.finetuned", bool, True) else None
    x = net.embed(scale=embedding or 1.0)
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope, scale=attention), residual)
        x = net.residual(x, feed_forward(net, net.norm("ffn_norm", x)), residual)
    return apply(net.tape, "output_scale", times, net.head(x), 1 / (logit or 1.0))
