"""gpt-oss: experts with biases and a clamped activation, attention sinks, and a window in every other layer."""

from llmtop.engine.inference.architectures.layers import expert_mlp, self_attention
from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.positions import read_rope, windows
from llmtop.engine.inference.architectures.refusals import unsupported
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.elementwise import clamped_swiglu


def forward(net: Network) -> Floats:
    if net.has("blk.0.ffn_gate_up_exps.weight"):  # Ollama's first files interleave the two row by row
        raise unsupported(net.file, "fused gate and up experts")
    global_rope = read_rope(net)
    local_rope = read_rope(net, base=net.file.get(".rope.freq_base_swa", float, 0.0))
    window_of = windows(net, period=2)
    x = net.embed()
    for layer in net.layers():
        window = window_of[layer]
        rope = local_rope if window else global_rope
        x = net.residual(x, self_attention(net, net.norm("attn_norm", x), rope, window=window, has_sinks=True))
        x = net.residual(x, expert_mlp(net, net.norm("post_attention_norm", x), clamped_swiglu))
    return net.head(x)
