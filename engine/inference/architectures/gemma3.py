"""Gemma 3: norms on both sides of each block and on the heads, GELU, and five windowed layers in six.

The converter has already added the 1 to each norm's weights.
"""

from llmtop.engine.inference.architectures.layers import gated_mlp, head_counts, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import (
    DEFAULT_ROPE_BASE,
    plain_rope,
    read_rope,
    rotary_size,
    windows,
)
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import geglu

LAYERS_OF_27B = 62  # the one size that scales attention by width ÷ heads; no key says so


def forward(net: Network) -> Floats:
    global_rope = read_rope(net)
    local_rope = plain_rope(net, net.file.get(".rope.freq_base_swa", float, DEFAULT_ROPE_BASE), rotary_size(net))
    scale = (net.width // head_counts(net)[0]) ** -0.5 if net.file.layers == LAYERS_OF_27B else None
    net.file.get(".attn_logit_softcapping", float, 0.0)  # some files keep Gemma 2's key; Gemma 3 has no such cap
    window_of = windows(net, period=6)
    x = net.embed(scale=net.width**0.5)
    for layer in net.layers():
        window = window_of[layer]
        rope = local_rope if window else global_rope
        mixed = self_attention(net, net.norm("attn_norm", x), rope, norm_heads=True, window=window, scale=scale)
        x = net.residual(x, net.norm("post_attention_norm", mixed))
        x = net.residual(x, net.norm("post_ffw_norm", gated_mlp(net, net.norm("ffn_norm", x), geglu)))
    return net.capped(net.head(x))
