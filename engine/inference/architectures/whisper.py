"""Whisper: an encoder turns 30 s of sound into keys and values, which each layer of the decoder attends to."""

from numpy.lib.stride_tricks import sliding_window_view

from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.kernels.arrays import Floats, aligned
from llmtop.engine.kernels.attention import attention
from llmtop.engine.kernels.elementwise import add_positions, apply, exact_gelu
from llmtop.engine.kernels.kv_cache import KVCache, fixed_cache, kv_store, store
from llmtop.engine.kernels.mel import FRAMES, log_mel

POSITIONS = FRAMES // 2  # of the encoder


def heads_of(net: Network, key: str) -> tuple[int, int]:
    """Give the number of heads under a key, and their size."""
    heads = net.file.size(key, most=net.width)
    net.require(net.width % heads == 0, f"{heads} heads cannot share a width of {net.width}")
    return heads, net.width // heads


def project(net: Network, x: Floats, *names: str) -> list[Floats]:
    return [net.linear(name, x, net.width) for name in names]


def mlp(net: Network, x: Floats) -> Floats:
    hidden = net.linear("ffn_up", net.layer_norm("ffn_norm", x))
    return net.residual(x, net.linear("ffn_down", apply(net.tape, "ffn_act", exact_gelu, hidden), net.width))


def convolve(net: Network, name: str, padded: Floats, stride: int, out: Floats) -> Floats:
    """Run a convolution over three frames as a matmul, and then GELU.

    `padded` has a row of zeros at each end. Three of its rows lie side by side, so a view serves as the input.
    """
    threes = sliding_window_view(padded.reshape(-1), 3 * padded.shape[1])[:: stride * padded.shape[1]]
    return apply(net.tape, "conv_act", exact_gelu, net.linear(name, threes, net.width), out=out)


def cross_cache(net: Network) -> KVCache:
    """Give the keys and values that `encode` leaves for this layer of the decoder."""
    return fixed_cache(net.tape, *heads_of(net, ".attention.head_count"), POSITIONS, kept=True)


def spectrogram(net: Network, samples: Floats) -> Floats:
    """Give the log-mel spectrogram, with a row of zeros at each end for the convolution."""
    net.tape.stack = "encoder"
    padded = aligned((FRAMES + 2, net.file.size(".encoder.mel_bins", most=512)))
    log_mel(net.tape, samples, padded[1:-1])
    return padded


def encode(net: Network, mel: Floats) -> None:
    """Run the encoder, and fill each decoder layer's cross-attention cache from its output."""
    tape = net.tape
    heads, size = heads_of(net, ".encoder.attention.head_count")
    tape.stack = "encoder"
    between = tape.buffer("conv1 padded", (FRAMES + 2, net.width))
    convolve(net, "conv1", mel, 1, between[1:-1])
    x = convolve(net, "conv2", between, 2, tape.buffer("x", (POSITIONS, net.width)))
    x = add_positions(tape, x, *net.floats("position_embd.weight", POSITIONS, net.width))
    for _ in net.layers(".encoder.block_count"):
        q, k, v = project(net, net.layer_norm("attn_norm", x), "attn_q", "attn_k", "attn_v")
        cache = store(tape, "kv_store", k, v, fixed_cache(tape, heads, size, POSITIONS, kept=False))
        mixed = attention(tape, q, cache, size**-0.5, length=POSITIONS)
        x = mlp(net, net.residual(x, net.linear("attn_output", mixed, net.width)))
    x = net.layer_norm("output_norm", x)
    tape.stack = "decoder"
    for _ in net.layers():
        k, v = project(net, x, "cross_k", "cross_v")
        store(tape, "cross_store", k, v, cross_cache(net))


def forward(net: Network) -> Floats:
    tape = net.tape
    heads, size = heads_of(net, ".attention.head_count")
    net.ignore(*net.file.encoder_tensors())
    x = add_positions(tape, net.embed(), *net.floats("position_embd.weight", None, net.width))
    for _ in net.layers():
        q, k, v = project(net, net.layer_norm("attn_norm", x), "attn_q", "attn_k", "attn_v")
        mixed = attention(tape, q, kv_store(tape, k, v, heads), size**-0.5)
        x = net.residual(x, net.linear("attn_output", mixed, net.width))
        q = net.linear("cross_q", net.layer_norm("cross_norm", x), net.width)
        mixed = attention(tape, q, cross_cache(net), size**-0.5, name="cross_core", length=POSITIONS)
        x = mlp(net, net.residual(x, net.linear("cross_output", mixed, net.width)))
    return net.unembed(net.layer_norm("output_norm", net.last_token("output_norm", x)))
