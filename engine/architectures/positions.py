"""Reads how a model encodes positions: rope with its scalings, and sliding windows."""

import numpy as np

from engine.architectures.network import Network
from engine.errors import InputError
from engine.kernels.rope import Rope


def head_size(net: Network) -> int:
    heads = max(net.file.per_layer(".attention.head_count"))
    return net.file.size(".attention.key_length", net.width // max(1, heads), most=4096)


def turning_size(net: Network) -> int:
    return net.file.size(".rope.dimension_count", head_size(net), least=2, most=head_size(net))


def plain_rope(net: Network, base: float, size: int, *, interleaved: bool = False) -> Rope:
    net.require(base > 1 and size % 2 == 0, f"rope has the base {base} and the size {size}")
    return Rope(base ** -(np.arange(0, size, 2) / size), interleaved)


def read_rope(net: Network, *, interleaved: bool = False) -> Rope:
    file, size = net.file, turning_size(net)
    frequencies = plain_rope(net, file.get(".rope.freq_base", float, 10000.0), size).frequencies
    if net.has("rope_freqs.weight"):
        frequencies = frequencies / net.floats("rope_freqs.weight", size // 2)[0]
    scaling = file.get(".rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise InputError(f"{file.path} uses rope scaling '{scaling}', which the numpy engine lacks. Use another file.")
    factor = file.get(".rope.scaling.factor", float, file.get(".rope.scale_linear", float, 0.0))
    return Rope(frequencies / (factor if factor and scaling != "none" else 1), interleaved)


def windows(net: Network, period: int) -> list[int | None]:
    """Each layer's sliding window. Unless the file says otherwise, every `period`th layer sees everything."""
    file, key = net.file, ".attention.sliding_window_pattern"
    window = file.size(".attention.sliding_window", 0, least=0, most=1 << 30) or None
    if isinstance(file.metadata.get(file.full_key(key)), np.ndarray):
        return [window if slides else None for slides in file.per_layer(key)]
    period = file.size(key, period, least=0)
    return [window if not period or (layer + 1) % period else None for layer in range(file.layers)]
