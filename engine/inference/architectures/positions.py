"""Reads how a model encodes positions: rope with its scalings, and sliding windows."""

import math

import numpy as np

from llmtop.engine.inference.architectures.network import Network
from llmtop.engine.inference.architectures.refusals import unsupported
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.rope import Rope

MAX_HEAD_SIZE = 4096
DEFAULT_ROPE_BASE = 10000.0


def head_size(net: Network) -> int:
    heads = max(net.file.per_layer(".attention.head_count"))
    return net.file.size(".attention.key_length", net.width // max(1, heads), most=MAX_HEAD_SIZE)


def rotary_size(net: Network) -> int:
    """Give the number of elements in a head that rope rotates."""
    return net.file.size(".rope.dimension_count", head_size(net), least=2, most=head_size(net))


def plain_rope(net: Network, base: float, size: int, *, interleaved: bool = False) -> Rope:
    """Make a rope without any scaling."""
    net.require(base > 1 and size % 2 == 0, f"rope has the base {base} and the size {size}")
    return Rope(base ** -(np.arange(0, size, 2) / size), interleaved)


def original_context(net: Network) -> int:
    """Give the context that the model was trained for before its rope was scaled."""
    return net.file.size(".rope.scaling.original_context_length", 0, least=0) or net.file.size(".context_length")


def frequency_divisors(net: Network, pairs: int) -> Floats:
    """Give what divides each pair's frequency: Llama 3's factors, longrope's for the configured context, or ones."""
    is_long = net.has("rope_factors_long.weight") and net.tape.plan.context > original_context(net)
    names = "rope_freqs.weight", f"rope_factors_{'long' if is_long else 'short'}.weight"
    net.ignore("rope_factors_long.weight", "rope_factors_short.weight")
    divisors = next((net.floats(name, pairs)[0] for name in names if net.has(name)), net.ones(pairs))
    net.require(bool((divisors > 0).all()), "a rope factor is not positive")
    return divisors


def yarn(net: Network, base: float, size: int, factor: float, tuned: bool) -> tuple[np.ndarray, float]:
    """Give YaRN's factor for each pair's frequency, and its magnitude.

    Pairs that turned often within the original context keep their frequency. Slow ones are divided by `factor`, and
    those between are blended. Only a `tuned` family may change YaRN's own settings.
    """

    def setting(name: str, default: float) -> float:
        value = net.file.get(f".rope.scaling.yarn_{name}", float, default)
        if value != default and not tuned:  # llama.cpp would ignore it, and the model's authors would not
            raise unsupported(net.file, f"the key rope.scaling.yarn_{name}")
        return value

    def pair_that_turns(times: float) -> float:
        net.require(times > 0, "a YaRN bound is not positive")
        return size * math.log(original_context(net) / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(0, math.floor(pair_that_turns(setting("beta_fast", 32.0))))
    high = min(size - 1, math.ceil(pair_that_turns(setting("beta_slow", 1.0))))
    slowed = np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1)
    growth = 0.1 * math.log(max(1, factor))
    magnitude = (1 + growth) / (1 + growth * abs(setting("log_multiplier", 0.0)))
    return 1 - slowed + slowed / factor, magnitude


def read_rope(net: Network, *, interleaved: bool = False, base: float = 0.0, tuned_yarn: bool = False) -> Rope:
    """Read the file's rope with its scaling. A `base` other than 0 replaces the file's."""
    file = net.file
    size = rotary_size(net)
    base = base or file.get(".rope.freq_base", float, DEFAULT_ROPE_BASE)
    frequencies = plain_rope(net, base, size).frequencies / frequency_divisors(net, size // 2)
    factor = file.get(".rope.scaling.factor", float, file.get(".rope.scale_linear", float, 0.0)) or 1.0
    net.require(factor > 0, f"rope is scaled by {factor}")
    magnitude = file.get(".rope.scaling.attn_factor", float, 1.0)
    match scaling := file.get(".rope.scaling.type", str, "linear"):
        case "none":
            return Rope(frequencies, interleaved, magnitude)
        case "linear" | "longrope":
            return Rope(frequencies / factor, interleaved, magnitude)
        case "yarn":
            kept, growth = yarn(net, base, size, factor, tuned_yarn)
            return Rope(frequencies * kept, interleaved, magnitude * growth)
    raise unsupported(file, f"the rope scaling '{scaling}'")


def window_size(net: Network) -> int | None:
    return net.file.size(".attention.sliding_window", 0, least=0, most=1 << 30) or None


def windows(net: Network, period: int) -> list[int | None]:
    """List each layer's sliding window. Unless the file says otherwise, every `period`th layer has none."""
    file = net.file
    key = ".attention.sliding_window_pattern"
    window = window_size(net)
    if isinstance(file.metadata.get(file.full_key(key)), np.ndarray):
        return [window if slides else None for slides in file.per_layer(key)]
    period = file.size(key, period, least=0)
    if period == 0:  # Every layer slides.
        return [window] * file.layers
    return [None if (layer + 1) % period == 0 else window for layer in range(file.layers)]
