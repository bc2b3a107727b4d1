"""Granite: Llama with constant factors on the embedding, attention, each residual and the logits."""

from engine.inference.architectures.layers import feed_forward, self_attention
from engine.inference.architectures.network import Network
from engine.inference.architectures.positions import read_rope
from engine.inference.kernels.arrays import Floats
from engine.inference.kernels.elementwise import apply, times


def forward(net: Network) -> Floats:
    embedding, attention, residual, logit = (
        net.file.get(key, float, 0.0)
        for key in (".embedding_scale", ".attention.scale", ".residual_scale", ".logit_scale")
    )
    rope = read_rope(net, interleaved=True) if net.file.get(".rope.scaling.finetuned", bool, True) else None
    x = net.embed(scale=embedding or 1.0)
    for _ in net.layers():
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope, scale=attention), residual)
        x = net.residual(x, feed_forward(net, net.norm("ffn_norm", x)), residual)
    return apply(net.tape, "output_scale", times, net.head(x), 1 / (logit or 1.0))
